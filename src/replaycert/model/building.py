"""A model's own code in each precision, around one loaded copy of its weights."""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from replaycert.certs.protocol import Precision
from replaycert.errors import BadInput
from replaycert.model.proxy_tensors import Weight

if TYPE_CHECKING:  # importing it takes a second
    from transformers import PreTrainedModel

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
ROTARY_BY_LENGTH = "dynamic", "longrope"
PLAIN_OUTPUTS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}

BUILDING = threading.RLock()
"""While it builds a model, transformers changes torch's default dtype for the whole process."""

Models = Mapping[Precision, "PreTrainedModel"]


def skeletons(source: PreTrainedModel) -> Models:
    """They have no numbers yet."""
    models = {precision: _skeleton(source, dtype) for precision, dtype in DTYPES.items()}
    _require_same_names(source.state_dict(), models["fp32"].state_dict())
    return models


def fill(model: PreTrainedModel, tensors: Mapping[str, Tensor], copies: bool) -> None:
    """Unless it `copies`, a tensor of the right type is shared, as a file's own pages can be."""
    derive_buffers(model)
    _assign(model, tensors, copies)


def fill_with_proxies(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    """Its buffers are derived. Its matrices get proxies, and a tied one has its first name."""
    matrices = matrices_of(model)
    _assign(model, {name: each for name, each in tensors.items() if name not in matrices}, False)
    names: dict[tuple[int, torch.Size], str] = {}
    for name in matrices:
        stored, module = tensors[name], model.get_submodule(name.removesuffix(".weight"))
        first = names.setdefault((stored.data_ptr(), stored.shape), name)
        weight = Weight(first, stored, module.get_parameter("weight").dtype)
        module.weight = nn.Parameter(weight, requires_grad=False)


def matrices_of(model: nn.Module) -> list[str]:
    """The names of the weights that are packed."""
    return [
        f"{name}.weight"
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding)
    ]


def stock_attention(model: PreTrainedModel) -> str:
    text = model.config.get_text_config(decoder=True)
    has_soft_cap = getattr(text, "attn_logit_softcapping", None)  # which SDPA lacks
    is_eager = model.config._attn_implementation != "sdpa" or text.model_type == "gemma2"
    return "eager" if has_soft_cap or is_eager else "sdpa"


def _skeleton(source: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """The model as this precision builds it, which is no cast: that would round rotary buffers."""
    config = copy.deepcopy(source.config)
    for part in (config, config.get_text_config(decoder=True)):
        part.update({name: value for name, value in PLAIN_OUTPUTS.items() if hasattr(part, name)})
    with BUILDING, torch.device("meta"):
        model: PreTrainedModel = type(source)._from_config(
            config, dtype=dtype, attn_implementation=None, experts_implementation="eager"
        )
    kept_wide = "|".join(model._keep_in_fp32_modules_strict or ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if kept_wide and re.search(kept_wide, name) and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    model.generation_config = copy.deepcopy(source.generation_config)
    model.config._attn_implementation = stock_attention(model)
    model.eval().requires_grad_(False)
    return model


def _require_same_names(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    odd = tensors.keys() ^ wanted.keys()
    odd = odd or {name for name in wanted if tensors[name].shape != wanted[name].shape}
    if odd:
        raise BadInput(
            f"its tensors are not those that its config describes, first {min(odd)}. "
            "If it carries an adapter, merge that first"
        )


def derive_buffers(model: PreTrainedModel) -> None:
    """Compute what no file holds, such as `inv_freq`, as transformers does when it loads."""
    for module in model.modules():
        derived = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
        module._is_hf_initialized = not derived  # type: ignore[assignment]
        for name in derived:
            module._buffers[name] = torch.zeros_like(module.get_buffer(name), device="cpu")
    model.initialize_weights()
    for module in model.modules():
        # It rewrites its buffer at each pass, but within our limit on length, always the same.
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, dict):  # by type of layer
            kind = {name: "default" if v in ROTARY_BY_LENGTH else v for name, v in kind.items()}
            module.rope_type = kind  # type: ignore[assignment]
        elif kind in ROTARY_BY_LENGTH:
            module.rope_type = "default"  # type: ignore[assignment]


def _assign(model: nn.Module, tensors: Mapping[str, Tensor], copies: bool) -> None:
    made: dict[tuple[int, torch.Size], Tensor] = {}  # so that tied tensors stay tied
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        module, key = model.get_submodule(path), (tensor.data_ptr(), tensor.shape)
        blank = getattr(module, attribute)
        if key not in made:
            made[key] = tensor.to("cpu", blank.dtype, copy=copies).contiguous()
            if isinstance(blank, nn.Parameter):
                made[key] = nn.Parameter(made[key], requires_grad=False)
        setattr(module, attribute, made[key])
