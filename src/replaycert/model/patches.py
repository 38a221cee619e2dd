"""Whether this process has patched a family's code, as libraries of fused kernels do."""

import sys
from types import FunctionType

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

STOCK_PACKAGES = {"accelerate", "huggingface_hub", "kernels", "torch", "transformers"}
TABLES = "ACT2FN", "ROPE_INIT_FUNCTIONS"
"""A family's code looks these parts of itself up by name."""


def is_patched(config: PreTrainedConfig) -> bool:
    """It imports nothing, since code that has not been imported has not been patched."""
    members: list[object] = [getattr(each, "forward", None) for each in vars(nn).values()]
    for part in (config, config.get_text_config(decoder=True)):
        module = sys.modules.get(type(part).__module__.replace(".configuration_", ".modeling_"))
        names = vars(module) if module else {}
        members += names.values()
        members += (each for table in TABLES for each in dict.values(names.get(table, {})))
    methods = [each for kind in members if isinstance(kind, type) for each in vars(kind).values()]
    functions = (each for each in (*members, *methods) if isinstance(each, FunctionType))
    modules = {each.__globals__.get("__name__", "") for each in functions}
    stock = STOCK_PACKAGES | sys.stdlib_module_names
    return count_global_hooks() > 0 or any(name.partition(".")[0] not in stock for name in modules)


def count_global_hooks() -> int:
    """Those that torch runs on every module."""
    return len(torch_module._global_forward_hooks) + len(torch_module._global_forward_pre_hooks)
