"""Reading a folder's weights into one stock model, and refusing any that are not as meant."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import PreTrainedConfig

from replaycert.errors import BadInput
from replaycert.kernels.cpu.library import library
from replaycert.model.building import BUILDING
from replaycert.model.constants import PortableConstants

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PLAIN_INITIALISATIONS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
"""Those of peft's `init_lora_weights` that leave the base's weights as they are."""
SET_BY_LOADING = (
    "_name_or_path",
    "dtype",
    "quantization_config",
    "transformers_version",
    "use_cache",
)
STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
WRAPPERS = {"_orig_mod.": "torch.compile", "module.": "DataParallel", "base_model.model.": "peft"}
OTHER_SENSES = re.compile(r"vision|visual|audio|projector")


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that predicts the next token, which for a multimodal model may wrap the text's."""
    found: type[PreTrainedModel] = classes_of(config)[type(config)]
    return found


def classes_of(config: PreTrainedConfig) -> Any:
    """The lazy mapping of transformers that has its family. Nothing is imported yet."""
    if not config.is_encoder_decoder:
        for classes in (
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        ):
            if type(config) in classes:
                return classes
    raise BadInput(
        f"the family {config.model_type!r} is unsupported: it is no causal language model"
    )


def own_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """What `model_class` is built from: the text's part alone, if it is the text model."""
    text = config.get_text_config(decoder=True)
    return text if model_class(config).config_class is type(text) else config


def settings_of(config: PreTrainedConfig) -> object:
    """What it says of the model, whoever saved or loaded it."""

    def cleaned(value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {name: cleaned(part) for name, part in value.items() if name not in SET_BY_LOADING}

    return cleaned(config.to_dict())


def read_model(folder: Path, config: PreTrainedConfig, *, in_fp32: bool = False) -> PreTrainedModel:
    dtype = torch.float32 if in_fp32 else stored_type(folder) or torch.float32
    with BUILDING, _without_adapter(folder) as plain_folder:
        loaded: Any = model_class(config).from_pretrained(
            plain_folder,
            config=own_config(config),
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    _require_whole(loaded[1], list(_stored_types(folder)))
    unused = sorted(loaded[1]["unexpected_keys"])
    if own_config(config) is not config:
        unused = [name for name in unused if not OTHER_SENSES.search(name)]
    if unused:
        saved_as = (config.architectures or [type(model).__name__])[0]
        cause = "its config does not describe its files"
        if saved_as != type(model).__name__:
            cause = f"it was saved as {saved_as}, and we run {type(model).__name__}"
        raise BadInput(f"{len(unused)} tensor(s) would go unused, first {unused[0]}: {cause}")
    return model


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """By file and name, mapped and not yet read."""
    files = {path.name: load_file(path) for path in folder.glob(WEIGHT_FILES[0])}
    return {f"{file}/{name}": each for file, own in files.items() for name, each in own.items()}


def stored_type(folder: Path) -> torch.dtype | None:
    """The narrowest type that holds the numbers of such files as are here."""
    floats = {kind for kind in _stored_types(folder).values() if kind.startswith(("F", "BF"))}
    if len(floats) > 1:
        return torch.float32
    return STORED_TYPES.get(floats.pop(), torch.float32) if floats else None


def adapter_settings(folder: Path) -> dict[str, Any] | None:
    path = folder / ADAPTER_CONFIG
    return dict(json.loads(path.read_bytes())) if path.exists() else None


def require_unchanged_base(adapter: dict[str, Any]) -> None:
    """peft would rewrite the base again as it loads, and not always as it did for training."""
    initialisation = adapter.get("init_lora_weights", True)
    merge = "merge it where it was trained, with `merge_and_unload()`"
    if adapter.get("kasa_config") is not None:
        raise BadInput(f"its adapter is KaSA, which rewrites the base's weights, so {merge}")
    if initialisation not in PLAIN_INITIALISATIONS:
        raise BadInput(
            f"its adapter's `init_lora_weights` is {initialisation!r}, which may rewrite the "
            "base's weights as it loads. Convert it to plain LoRA, with peft's "
            f"`save_pretrained(..., path_initial_model_for_weight_conversion=...)`, or {merge}"
        )


def with_adapter(base: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """The base, in FP32, with a LoRA adapter merged into its weights."""
    kind = (adapter_settings(folder) or {}).get("peft_type")
    if kind != "LORA":
        raise BadInput(f"its adapter is of the kind {kind!r}, and only LoRA is merged")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise BadInput(f"its adapter has no {ADAPTER_WEIGHTS}, and pickled weights are never read")
    try:
        import peft
    except ModuleNotFoundError as error:
        raise BadInput(
            "it has a LoRA adapter, which needs `pip install replaycert[lora]`"
        ) from error
    settings = peft.PeftConfig.from_pretrained(str(folder))
    settings.inference_mode = True
    _untie(base)
    with BUILDING, torch.random.fork_rng(devices=[]):  # peft draws weights that it then replaces
        adapted = peft.PeftModel(base, settings)
        report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    odd = [*report.missing_keys, *report.unexpected_keys]
    if odd:
        raise BadInput(f"its adapter does not fit the base: {len(odd)} tensor(s), first {odd[0]}")
    with _in_fixed_order():
        merged: PreTrainedModel = adapted.merge_and_unload(safe_merge=True)
    _tie_if_equal(merged)
    return merged


def _untie(model: Any) -> None:
    """A merge works in place, so a change to a tied head would reach the embedding too."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _tie_if_equal(model: Any) -> None:
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight


@contextmanager
def _in_fixed_order() -> Iterator[None]:
    """The merged weights are in the model's digest, so they must be the same on every CPU."""
    kernels = library()
    with kernels.standard_rounding(), PortableConstants(kernels):
        yield


def _stored_types(folder: Path) -> dict[str, str]:
    types: dict[str, str] = {}
    for path in folder.glob(WEIGHT_FILES[0]):
        with safe_open(path, "pt") as file:
            types |= {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return types


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Where peft is installed, transformers would attach an adapter that it found, unmerged."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


def _require_whole(report: dict[str, Any], stored: list[str]) -> None:
    if report["mismatched_keys"]:
        name, in_file, in_config = min(report["mismatched_keys"])
        raise BadInput(
            f"{name} is {list(in_file)} in its files, and its config.json says {list(in_config)}. "
            "Use the config that was saved with these weights"
        )
    missing = sorted(report["missing_keys"])
    if not missing:
        return
    for prefix, wrapper in WRAPPERS.items():
        if any(prefix in name for name in stored):
            raise BadInput(
                f"its tensors' names hold {prefix!r}, since it was saved inside {wrapper}'s "
                "wrapper. Save the model that is inside, or take that out of the names"
            )
    raise BadInput(f"its files lack {len(missing)} tensor(s), first {missing[0]}")
