"""A model that has been found. Requests are checked against its config and tokenizer."""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import torch
import transformers
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import PRECISIONS, Precision, Protocol
from replaycert.certs.revision import Revision
from replaycert.certs.terms import ModelIdentity
from replaycert.errors import BadInput
from replaycert.kernels import disk_cache
from replaycert.kernels.gpu import driver
from replaycert.model import checkpoint, memory
from replaycert.model.building import BUILDING
from replaycert.model.files import Files, hash_files, refusing
from replaycert.model.kernel_choice import Kernels, choose_kernels
from replaycert.model.patches import is_patched
from replaycert.model.tokenizer import (
    TOKENIZER_FILES,
    V1_TOKENIZER_FILES,
    hash_tokenizer,
    read_tokenizer,
    stated_eos_ids,
)
from replaycert.model.tokens import Tokens
from replaycert.wire.encoding import hasher

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

CONFIG, GENERATION = "config.json", "generation_config.json"
SMALL_FILES = (CONFIG, GENERATION, checkpoint.ADAPTER_CONFIG, *TOKENIZER_FILES)
WINDOW_NAMES = "max_position_embeddings", "max_seq_len", "seq_length"
UNSTATED_WINDOW = 2048
OTHER_WEIGHTS = re.compile(r"(pytorch_model|consolidated).*\.(bin|pth|safetensors)|.*\.gguf")


class BaseSource:
    """What a model in files and a model in memory have in common."""

    is_remote = False
    is_ours = True

    def __init__(
        self,
        name: str,
        revision: str | None,
        device: torch.device,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        generation: GenerationConfig,
    ) -> None:
        self.name = name
        self.revision = revision
        self.device = device
        self._whole_config, self._generation = config, generation
        self.config = config.get_text_config(decoder=True)
        """The text model's."""
        eos_ids = stated_eos_ids(tokenizer, generation, self.config.vocab_size)
        self.tokens = Tokens(tokenizer, self.config.vocab_size, _window(self.config), eos_ids)

    def on(self, device: torch.device) -> Self:
        """The same model, to be loaded on that device."""
        if (device.type, device.index or 0) == (self.device.type, self.device.index or 0):
            return self
        moved = copy.copy(self)
        moved.device = device
        vars(moved).pop("most_spare_bytes", None)
        return moved

    def abi(self, protocol: Protocol, for_rule: bool = False) -> Abi:
        """Where a protocol writes to this model. Refused if its ports do not fit."""
        depth = self.config.num_hidden_layers
        abi = protocol.abi(depth, self.config.hidden_size, for_rule)
        abi.require_fit(depth)
        return abi

    def fetch(self) -> None:
        """Bring its weights to this machine."""

    def read(self) -> PreTrainedModel:
        """Its weights as transformers holds them. If `is_ours`, the caller may use them up."""
        raise NotImplementedError

    @property
    def is_as_stored(self) -> bool:
        """Whether its digest says all that it computes, so that its program can be kept on disk."""
        return self.is_ours and not is_patched(self._whole_config)

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        """Those of its files, if they alone are its weights."""
        return {}

    def settings(self) -> object:
        """All that decides what its stored tensors are loaded as."""
        return self._config_file()

    def identity(self, contents: bytes) -> ModelIdentity:
        """`contents` is the digest of its weights."""
        weights = hasher("weights").update(hash_files({CONFIG: self._config_file()}))
        return ModelIdentity(
            name=self.name,
            revision=self.revision,
            weights=weights.update(contents).digest(),
            tokenizer=hash_tokenizer(self.tokens.tokenizer, self._generation),
            depth=self.config.num_hidden_layers,
            hidden=self.config.hidden_size,
        )

    def require_as_built(self, built: PreTrainedModel) -> None:
        """Refuse it if its code, built again from its config, is not the model that was given."""

    def weight_bytes(self, kernels: Kernels, precisions: Sequence[Precision] = PRECISIONS) -> int:
        return memory.needed_bytes(self._sizes, kernels, self._is_bf16(), precisions)

    def check_memory(self, kernels: Kernels, precisions: Sequence[Precision] = PRECISIONS) -> None:
        needed = self.weight_bytes(kernels, precisions)
        free = memory.free_bytes(self.device)
        if needed > free:
            named = " and ".join(map(str.upper, precisions))
            raise BadInput(
                f"it is too large: its weights in {named} need {needed / 1e9:.1f} GB, "
                f"and {self.device} has {free / 1e9:.1f} GB free"
            )

    @cached_property
    def most_spare_bytes(self) -> float:
        """Beside the weights, if nothing else were running."""
        if self.is_remote:
            return math.inf
        weights = self.weight_bytes(choose_kernels())
        return memory.most_bytes(self.device) - weights

    def _config_file(self) -> bytes:
        raise NotImplementedError

    def _is_bf16(self) -> bool:
        raise NotImplementedError

    @cached_property
    def _sizes(self) -> memory.Sizes:
        """They are kept on disk, since counting them needs the model's code."""
        sources = disk_cache.sources_in(Path(__file__).parent)
        key = self._config_file(), transformers.__version__, sources
        kept = disk_cache.made(
            "sizes", key, lambda: msgspec.msgpack.encode(memory.sizes_of(self._skeleton))
        )
        return msgspec.msgpack.decode(kept, type=memory.Sizes)

    @cached_property
    def _skeleton(self) -> torch.nn.Module:
        config = self._whole_config
        with BUILDING, torch.device("meta"):
            own = copy.deepcopy(checkpoint.own_config(config))
            kind = checkpoint.model_class(config)
            skeleton: torch.nn.Module = kind._from_config(own, attn_implementation="eager")
        return skeleton


class ModelSource(BaseSource):
    """A model in a folder or on the hub. Its weights are fetched when they are first needed."""

    def __init__(
        self, name: str, revision: str | None = None, device: str = "cpu", is_remote: bool = False
    ) -> None:
        """With `is_remote`, other machines will load it, so this one's means do not matter."""
        usable = usable_device(device, is_remote)
        self.is_remote = is_remote
        wanted = Revision.parse(revision)
        self._files = self._base = files = Files(name, wanted.own, *SMALL_FILES)
        with refusing(f"cannot load the model {files.name!r}"):
            self._adapter = checkpoint.adapter_settings(files.folder)
            checkpoint.require_unchanged_base(self._adapter or {})
            if self._adapter is not None and not _has_own_weights(files):
                self._base = _base_of(self._adapter, wanted.base)
                _require_only_an_adapter(files, self._base)
            found = Revision(files.revision, None if self._base is files else self._base.revision)
            if wanted.base and not found.base:
                raise BadInput(f"the revision {revision} names a base, and it has none on the hub")
            self._config_bytes = (self._base.folder / CONFIG).read_bytes()
            config = _read_config(self._base.folder)
            self._tokenizer_files = files if files.has(*TOKENIZER_FILES) else self._base
            tokenizer = read_tokenizer(self._tokenizer_files.folder, config)
            generation = _read_generation(files if files.has(GENERATION) else self._base, config)
            super().__init__(files.name, found.text, usable, config, tokenizer, generation)
            if not is_remote:
                self.check_memory(choose_kernels())

    def fetch(self) -> None:
        self._base.fetch(*checkpoint.WEIGHT_FILES)

    def read(self) -> PreTrainedModel:
        folder, merges = self._base.fetch(*checkpoint.WEIGHT_FILES), self._adapter is not None
        model = checkpoint.read_model(folder, copy.deepcopy(self._whole_config), in_fp32=merges)
        if merges:
            model = checkpoint.with_adapter(model, self._files.fetch(checkpoint.ADAPTER_WEIGHTS))
        return model

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        return checkpoint.stored_tensors(self._base.folder) if self._adapter is None else {}

    def settings(self) -> object:
        return self._config_bytes, self._base.contents(checkpoint.WEIGHT_FILES[1])

    def _config_file(self) -> bytes:
        """As it was when the model was found, since that is the config that runs."""
        return self._config_bytes

    def _is_bf16(self) -> bool:
        """A config may misstate it, but speaks for the weights until they are fetched."""
        stated = self._whole_config.dtype or self.config.dtype
        stored = checkpoint.stored_type(self._base.folder)
        return self._adapter is None and (stored or stated) == torch.bfloat16

    def tokenizer_in_version_1(self) -> bytes:
        """Format version 1 knows a tokenizer by the digest of its files."""
        return hash_files(self._files.contents(GENERATION, *V1_TOKENIZER_FILES))


def _has_own_weights(files: Files) -> bool:
    if not files.has(CONFIG):
        return False
    return any(files.fetch(*checkpoint.WEIGHT_FILES).glob(checkpoint.WEIGHT_FILES[0]))


def _require_only_an_adapter(files: Files, base: Files) -> None:
    """It is about to be put on the base that it names, so nothing here may mean another."""
    for path in sorted(files.folder.iterdir()):
        if OTHER_WEIGHTS.fullmatch(path.name):
            raise BadInput(
                f"its adapter lies beside {path.name}, which we do not read. "
                "Save those weights as model.safetensors, or move the adapter away from them"
            )
    if files.has(CONFIG):
        own = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        if checkpoint.settings_of(own) != checkpoint.settings_of(_read_config(base.folder)):
            raise BadInput(
                f"its config.json is not that of its base {base.name!r}. "
                "Put the base's weights beside it, or take that file away"
            )


def _base_of(adapter: dict[str, Any], commit: str | None) -> Files:
    name = adapter.get("base_model_name_or_path")
    if not name:
        raise BadInput(f"it is an adapter, and its {checkpoint.ADAPTER_CONFIG} names no base")
    revision = None if Path(name).is_dir() else commit or adapter.get("revision")
    base = Files(name, revision, *SMALL_FILES)
    if base.has(checkpoint.ADAPTER_CONFIG):
        raise BadInput(f"it is an adapter, and its base {base.name!r} has an adapter too")
    return base


def _read_config(folder: Path) -> PreTrainedConfig:
    settings = json.loads((folder / CONFIG).read_bytes())
    kind = settings.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise BadInput(
            f"the family {kind!r} is unsupported: transformers {transformers.__version__} "
            "has no code for it, and a model's own code is never run"
        )
    config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    require_runnable(config)
    return config


def _read_generation(files: Files, config: PreTrainedConfig) -> GenerationConfig:
    """Only its end tokens are used."""
    settings = files.contents(GENERATION).get(GENERATION)
    stated = json.loads(settings).get("eos_token_id") if settings else None
    text = config.get_text_config(decoder=True)
    return GenerationConfig(
        eos_token_id=stated if settings else getattr(text, "eos_token_id", None)
    )


def require_runnable(config: PreTrainedConfig) -> None:
    for part in (config, config.get_text_config(decoder=True)):
        quantisation = getattr(part, "quantization_config", None)
        if quantisation:
            method = dict(quantisation).get("quant_method", "unnamed")
            raise BadInput(f"it is quantised ({method}), and replay needs FP32 and BF16")
    checkpoint.classes_of(config)


def _window(config: PreTrainedConfig) -> int:
    """How many positions we use. Past its first length, longrope changes the whole model."""
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":
        return int(rotary["original_max_position_embeddings"])
    stated = [getattr(config, name, None) for name in WINDOW_NAMES]
    return next((size for size in stated if size and size > 0), UNSTATED_WINDOW)


def usable_device(name: str, is_remote: bool = False) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise BadInput(f"the device {name!r} is not cpu, cuda or cuda:N")
    if str(device) != str(name):  # torch keeps the number in a byte, so cuda:256 is its cuda:0
        raise BadInput(f"the device {name!r} is not available: its number is above 127")
    if not is_remote and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        if choose_kernels() == "stock":
            require_torch_on(device)
        driver.open_device(device.index or 0)  # the portable kernels need no CUDA build of torch
    return device


def require_torch_on(device: torch.device) -> None:
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BadInput(
            f"stock kernels need the device {device}, which is not available to torch "
            f"{torch.__version__}. It sees {torch.cuda.device_count()} GPU(s), and needs a CUDA "
            "build and NVIDIA's driver to see any"
        )


def silence_loading() -> None:
    """Turn off transformers' own progress bars and notices, for a program that draws its own."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
