"""Finding a model, refusing one that cannot be certified, and loading it in both precisions."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.terms import ModelIdentity
from replaycert.defaults import model_name
from replaycert.engine import memory
from replaycert.engine.families import FAMILIES
from replaycert.engine.forward import DTYPES, Network
from replaycert.engine.hashing import hash_weights
from replaycert.engine.kernel_choice import Kernels, choose_kernels
from replaycert.engine.model_pair import ModelPair
from replaycert.engine.packed import pack
from replaycert.engine.portable.building import build, skeletons_of
from replaycert.engine.tokens import Tokens
from replaycert.errors import BadInput
from replaycert.kernels.known_answers import checked_library
from replaycert.wire.encoding import hasher

TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
CONFIG_FILES = ("config.json", "generation_config.json")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}

# While it builds a model, transformers changes torch's default dtype for the whole process.
_BUILDING = threading.Lock()


class ModelSource:
    """A model's config and tokenizer. Requests are checked against these before weights load."""

    def __init__(
        self, name: str, revision: str | None = None, device: str = "cpu", is_remote: bool = False
    ) -> None:
        """With `is_remote`, other machines will load it, so this one's means do not matter."""
        self.device = usable_device(device, is_remote)
        self._is_local = Path(name).is_dir()
        self.name = model_name(name)
        self.folder = self._fetch(revision, *CONFIG_FILES, *TOKENIZER_FILES)
        self.revision = None if self._is_local else self.folder.name
        with _refusing(f"cannot load the model {self.name!r}"):
            settings = json.loads((self.folder / "config.json").read_bytes())
            kind = settings.get("model_type")
            if kind not in FAMILIES:
                supported = ", ".join(family.name for family in FAMILIES.values())
                raise BadInput(f"the family {kind!r} is unsupported. Supported: {supported}")
            quantisation = settings.get("quantization_config")
            if quantisation:
                method = quantisation.get("quant_method", "unnamed")
                raise BadInput(f"it is quantised ({method}), and replay needs FP32 and BF16")
            self.family = FAMILIES[kind]
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            if (getattr(self.config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
                raise BadInput("longrope is unsupported: it changes the model as a prompt grows")
            if not is_remote:
                self._check_memory(choose_kernels(self.device))
            if not any((self.folder / file).exists() for file in TOKENIZER_FILES):
                raise BadInput("it has no tokenizer files")
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        self.tokens = Tokens(tokenizer, self.config.vocab_size, self.config.max_position_embeddings)

    def abi(self, protocol: Protocol) -> Abi:
        """Where a protocol writes to this model. Refused if its ports do not fit."""
        depth = self.config.num_hidden_layers
        abi = protocol.abi(depth, self.config.hidden_size)
        abi.require_fit(depth)
        return abi

    def load(self, kernels: Kernels | None = None) -> ModelPair:
        """On these kernels, or else on the default ones, unless `REPLAYCERT_MATMUL` is set."""
        return self.load_on(choose_kernels(self.device, kernels))

    def load_on(self, kernels: Kernels) -> ModelPair:
        self._fetch(self.revision, *WEIGHT_FILES)
        # A tensor made in inference mode has no version, so a write to it would go unseen.
        refusing = _refusing(f"cannot load the model {self.name!r}")
        with torch.inference_mode(False), refusing:
            self._check_memory(kernels)
            if kernels == "portable":
                networks, contents = self._load_portable()
            else:
                networks, contents = self._load_twice(packs=kernels == "packed")
        weights = hasher("weights").update(self._hash_files("config.json"))
        identity = ModelIdentity(
            name=self.name,
            revision=self.revision,
            weights=weights.update(contents).digest(),
            tokenizer=self._hash_files("generation_config.json", *TOKENIZER_FILES),
            depth=self.config.num_hidden_layers,
            hidden=self.config.hidden_size,
        )
        return ModelPair(networks, identity, self.tokens, kernels)

    def _load_portable(self) -> tuple[dict[Precision, Network], bytes]:
        library = checked_library()
        with _BUILDING:
            source = self._load(self._stored_type())
            skeletons = skeletons_of(source)
        contents = hash_weights(skeletons.values(), source.state_dict())
        return build(source, skeletons, self.family, library), contents

    def _load_twice(self, packs: bool) -> tuple[dict[Precision, Network], bytes]:
        # Each precision is loaded, never cast: casting would round the rotary buffers.
        with _BUILDING:
            models = {precision: self._load(dtype) for precision, dtype in DTYPES.items()}
        contents = hash_weights(models.values())  # before packing, whose layout varies by CPU
        if packs:
            pack(models["fp32"], models["bf16"])
        return {precision: Network(m, self.family) for precision, m in models.items()}, contents

    def _stored_type(self) -> torch.dtype:
        """The narrowest type that holds the files' numbers. A config may misstate it."""
        found = set()
        for path in self.folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        floats = [name for name in found if name.startswith(("F", "BF"))]
        return STORED_TYPES.get(floats[0], torch.float32) if len(floats) == 1 else torch.float32

    def _load(self, dtype: torch.dtype) -> PreTrainedModel:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self.folder,
            dtype=dtype,
            attn_implementation=self.family.kernel,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        missing = sorted(report["missing_keys"])
        if missing:
            raise BadInput(f"its files lack {len(missing)} tensor(s), first {missing[0]}")
        ready: PreTrainedModel = model.to(self.device).eval().requires_grad_(False)
        return ready

    def _fetch(self, revision: str | None, *patterns: str) -> Path:
        if self._is_local:
            return Path(self.name)
        with _refusing(f"cannot find the model {self.name!r} as a folder or on the hub"):
            folder = snapshot_download(self.name, revision=revision, allow_patterns=list(patterns))
        return Path(folder)

    def _check_memory(self, kernels: Kernels) -> None:
        needed = memory.needed_bytes(self._skeleton, kernels, self.config.dtype == torch.bfloat16)
        free = memory.free_bytes(self.device)
        if needed > free:
            raise BadInput(
                f"it is too large: FP32 and BF16 together need {needed / 1e9:.1f} GB, "
                f"and {self.device} has {free / 1e9:.1f} GB free"
            )

    @cached_property
    def _skeleton(self) -> torch.nn.Module:
        with _BUILDING, torch.device("meta"):
            skeleton: torch.nn.Module = AutoModelForCausalLM.from_config(self.config)
        return skeleton

    def _hash_files(self, *names: str) -> bytes:
        files = hasher("files")
        for path in filter(Path.exists, map(self.folder.joinpath, names)):
            content = path.read_bytes()
            files.update(f"{path.name} {len(content)}\n".encode() + content)
        return files.digest()


def usable_device(name: str, is_remote: bool = False) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise BadInput(f"the device {name!r} is not cpu, cuda or cuda:N")
    if not is_remote and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BadInput(f"the device {name!r} is not available to torch {torch.__version__}")
    return device


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """The hub and transformers raise many unrelated types for one cause: files they cannot use."""
    try:
        yield
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise BadInput(f"{what}: {lines[0] if lines else type(error).__name__}") from error


def silence_loading() -> None:
    """Turn off transformers' own progress bars and notices, for a program that draws its own."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
