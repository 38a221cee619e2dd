"""Both precisions of a model on the portable kernels, from one loaded copy of it."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from replaycert.certs.protocol import Precision
from replaycert.engine.families import Family
from replaycert.engine.forward import DTYPES, Network, Portability, forward
from replaycert.engine.portable import attention
from replaycert.engine.portable.survey import Survey, replace_operators
from replaycert.engine.portable.weights import move_weights
from replaycert.kernels.library import Library

ROTARY_BY_LENGTH = "dynamic", "longrope"


def skeletons_of(source: PreTrainedModel) -> dict[Precision, PreTrainedModel]:
    """The model as each precision would build it, with no memory behind its tensors."""
    attention.register()
    skeletons: dict[Precision, Any] = {}
    for precision, dtype in DTYPES.items():
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(
                copy.deepcopy(source.config), dtype=dtype, attn_implementation=attention.NAME
            )
        skeleton.generation_config = source.generation_config
        skeletons[precision] = skeleton.eval().requires_grad_(False)
    return skeletons


def build(
    source: PreTrainedModel,
    skeletons: dict[Precision, PreTrainedModel],
    family: Family,
    library: Library,
) -> dict[Precision, Network]:
    """This uses `source` up."""
    survey = Survey(library)
    with library.standard_rounding(), torch.no_grad():
        for skeleton in skeletons.values():
            _derive_buffers(skeleton, survey)
        move_weights(source, {**skeletons}, library)
        for model in skeletons.values():
            with survey.watching(model):
                forward(Network(model, family, Portability(library)), [[0, 1]], last_only=True)
            replace_operators(model, survey.replacing, library)
    rotary = getattr(source.config, "rope_parameters", None) or {}
    one_pass = not survey.inexact and rotary.get("rope_type") not in ROTARY_BY_LENGTH
    portability = Portability(library, tuple(sorted(survey.inexact)), one_pass)
    return {precision: Network(m, family, portability) for precision, m in skeletons.items()}


def _derive_buffers(skeleton: PreTrainedModel, survey: Survey) -> None:
    """Compute what no file holds, such as `inv_freq`, as transformers does when it loads."""
    for module in skeleton.modules():
        derived = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
        module._is_hf_initialized = not derived  # type: ignore[assignment]
        for name in derived:
            module._buffers[name] = torch.empty_like(module.get_buffer(name), device="cpu")
    with survey:
        skeleton.initialize_weights()
