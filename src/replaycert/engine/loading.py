"""RunFacts a model, refusing one that cannot be certified, and loading it in both precisions."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from replaycert.abi.abi import Abi
from replaycert.certs.protocol import Precision, Protocol
from replaycert.certs.terms import ModelIdentity
from replaycert.defaults import model_name
from replaycert.engine.families import FAMILIES
from replaycert.engine.forward import Network
from replaycert.engine.kernels import pack
from replaycert.engine.model_pair import ModelPair, hash_weights
from replaycert.engine.tokens import Tokens
from replaycert.errors import BadInput
from replaycert.wire.encoding import hasher

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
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
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

# While it builds a model, transformers changes torch's default dtype for the whole process.
_BUILDING = threading.Lock()


class ModelSource:
    """A model's config and tokenizer. Requests are checked against these before weights load."""

    def __init__(
        self, name: str, revision: str | None = None, device: str = "cpu", is_remote: bool = False
    ) -> None:
        """With `is_remote`, other machines will load it, so this one's means do not matter."""
        self.device = _usable_device(device, is_remote)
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
                self._check_memory()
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

    def load(self) -> ModelPair:
        self._fetch(self.revision, *WEIGHT_FILES)
        # A tensor made in inference mode has no version, so a write to it would go unseen.
        refusing = _refusing(f"cannot load the model {self.name!r}")
        with _BUILDING, torch.inference_mode(False), refusing:
            networks = {precision: self._load(dtype) for precision, dtype in DTYPES.items()}
            contents = hash_weights(networks)  # before packing, whose layout varies by CPU
            pack(networks["fp32"].model, networks["bf16"].model, self.device)
        weights = hasher("weights").update(self._hash_files("config.json"))
        identity = ModelIdentity(
            name=self.name,
            revision=self.revision,
            weights=weights.update(contents).digest(),
            tokenizer=self._hash_files("generation_config.json", *TOKENIZER_FILES),
            depth=self.config.num_hidden_layers,
            hidden=self.config.hidden_size,
        )
        return ModelPair(networks, identity, self.tokens)

    def _load(self, dtype: torch.dtype) -> Network:
        # Each precision is loaded, never cast: casting would round the rotary buffers.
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
        return Network(model.to(self.device).eval().requires_grad_(False), self.family)

    def _fetch(self, revision: str | None, *patterns: str) -> Path:
        if self._is_local:
            return Path(self.name)
        with _refusing(f"cannot find the model {self.name!r} as a folder or on the hub"):
            folder = snapshot_download(self.name, revision=revision, allow_patterns=list(patterns))
        return Path(folder)

    def _check_memory(self) -> None:
        with _BUILDING, torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(self.config)
        needed = skeleton.num_parameters() * sum(dtype.itemsize for dtype in DTYPES.values())
        free = _free_memory(self.device)
        if needed > free:
            raise BadInput(
                f"it is too large: FP32 and BF16 together need {needed / 1e9:.1f} GB, "
                f"and {self.device} has {free / 1e9:.1f} GB free"
            )

    def _hash_files(self, *names: str) -> bytes:
        files = hasher("files")
        for path in filter(Path.exists, map(self.folder.joinpath, names)):
            content = path.read_bytes()
            files.update(f"{path.name} {len(content)}\n".encode() + content)
        return files.digest()


def _usable_device(name: str, is_remote: bool) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise BadInput(f"the device {name!r} is not cpu, cuda or cuda:N")
    if not is_remote and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BadInput(f"the device {name!r} is not available to torch {torch.__version__}")
    return device


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    allowed = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    return min(free, int(allowed)) if allowed.isdigit() else free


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
