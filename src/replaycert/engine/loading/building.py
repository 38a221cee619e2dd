"""Both precisions of a model, on the chosen kernels, from one loaded copy of it."""

import copy
import re
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from replaycert.certs.protocol import Precision
from replaycert.engine.anatomy import Anatomy
from replaycert.engine.forward import forward, use_attention
from replaycert.engine.hashing import hash_weights
from replaycert.engine.kernel_choice import Kernels
from replaycert.engine.loading.admission import find_blocks, measure_anatomy, stock_attention
from replaycert.engine.packed import pack
from replaycert.engine.passes import DTYPES, Network, Portability
from replaycert.engine.portable.rotary import fuse_rotary
from replaycert.engine.portable.survey import Survey, replace_operators
from replaycert.engine.portable.weights import install_matrices, matrices_of
from replaycert.errors import BadInput
from replaycert.kernels.known_answers import checked_library

ROTARY_BY_LENGTH = "dynamic", "longrope"
PLAIN_OUTPUTS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}

BUILDING = threading.RLock()
"""While it builds a model, transformers changes torch's default dtype for the whole process."""

Models = Mapping[Precision, PreTrainedModel]


class Built(NamedTuple):
    networks: dict[Precision, Network]
    contents: bytes
    """The digest of the weights, which no choice of kernels changes."""


def build(
    source: PreTrainedModel, kernels: Kernels, device: torch.device, *, is_ours: bool
) -> Built:
    """If `source` is ours, this uses it up. Otherwise it is only read."""
    models = {precision: _skeleton(source, dtype) for precision, dtype in DTYPES.items()}
    tensors = source.state_dict()
    _require_same_names(tensors, models["fp32"].state_dict())
    contents = hash_weights(models.values(), tensors)
    survey = Survey(checked_library()) if kernels == "portable" else None
    with torch.no_grad(), survey.library.standard_rounding() if survey else nullcontext():
        matrices = matrices_of(models["fp32"]) if survey else {}
        others = {name: tensor for name, tensor in tensors.items() if name not in matrices}
        for model in models.values():
            with survey or nullcontext():
                _derive_buffers(model)
            # Stock kernels read a file's own pages. For the others, a view would keep it mapped.
            _assign(model, others, copies=not is_ours or survey is not None)
        if survey:
            install_matrices(tensors, models, survey.library, gives_up=is_ours)
        else:
            for model in models.values():
                model.to(device)
        if kernels == "packed":
            pack(models["fp32"], models["bf16"])
        return Built(_admitted(models, survey), contents)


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
    use_attention(model, stock_attention(model))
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


def _derive_buffers(model: PreTrainedModel) -> None:
    """Compute what no file holds, such as `inv_freq`, as transformers does when it loads."""
    for module in model.modules():
        derived = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
        module._is_hf_initialized = not derived  # type: ignore[assignment]
        for name in derived:
            module._buffers[name] = torch.zeros_like(module.get_buffer(name), device="cpu")
    model.initialize_weights()
    for module in model.modules():
        # It rewrites its buffer at each pass, but within our limit on length, always the same.
        if getattr(module, "rope_type", None) == "longrope":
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


def _admitted(models: Models, survey: Survey | None) -> dict[Precision, Network]:
    wide = models["fp32"]
    portability = Portability(survey.library) if survey else None
    guess = Anatomy(find_blocks(wide), stock_attention(wide))
    anatomy = measure_anatomy(Network(wide, guess, portability))
    for model in models.values():
        use_attention(model, anatomy.attention)
    if survey:
        for model in models.values():
            _make_portable(Network(model, anatomy, portability), survey)
        inexact = {"attention" if "attention" in name else name for name in survey.inexact}
        if anatomy.attention != "portable":
            inexact.add("attention")
        rotary = getattr(wide.config.get_text_config(decoder=True), "rope_parameters", None)
        is_by_length = any(kind in str(rotary) for kind in ROTARY_BY_LENGTH)
        one_pass = not inexact and not is_by_length
        portability = Portability(survey.library, tuple(sorted(inexact)), one_pass)
    return {p: Network(model, anatomy, portability) for p, model in models.items()}


def _make_portable(network: Network, survey: Survey) -> None:
    run = partial(forward, network, [[0, 1]], past=forward(network, [[0]], keeps_past=True).past)
    with survey.watching(network.model):
        surveyed = run().logits
    fuse_rotary(network.model, survey.library)
    replace_operators(network.model, survey.replacing, survey.library)
    if not torch.equal(run().logits, surveyed):
        raise BadInput("our fused kernels change its bits. Try REPLAYCERT_MATMUL=stock")
