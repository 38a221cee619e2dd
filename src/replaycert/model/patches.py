"""Whether this process has patched a family's code, as libraries of fused kernels do."""

import sys
from types import FunctionType

from transformers import PreTrainedConfig

STOCK_PACKAGES = {"accelerate", "huggingface_hub", "kernels", "torch", "transformers"}


def is_patched(config: PreTrainedConfig) -> bool:
    """It imports nothing, since code that has not been imported has not been patched."""
    members: list[object] = []
    for part in (config, config.get_text_config(decoder=True)):
        module = sys.modules.get(type(part).__module__.replace(".configuration_", ".modeling_"))
        members += vars(module).values() if module else ()
    methods = [each for kind in members if isinstance(kind, type) for each in vars(kind).values()]
    functions = (each for each in (*members, *methods) if isinstance(each, FunctionType))
    modules = {each.__globals__.get("__name__", "") for each in functions}
    stock = STOCK_PACKAGES | sys.stdlib_module_names
    return any(name.partition(".")[0] not in stock for name in modules)
