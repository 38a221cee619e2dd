"""From IR to machine code, which is kept on disk so that only the first start pays for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llvmlite import binding

from replaycert.kernels import disk_cache
from replaycert.kernels.cpu.target import Target


def load(target: Target, symbols: Mapping[str, int]) -> Any:
    """The engine that holds the kernels. `symbols` has the addresses of what they call."""
    sources = disk_cache.sources_in(Path(__file__).parents[1])
    key = target, binding.get_process_triple(), binding.llvm_version_info, sources
    code = disk_cache.made("kernels", key, lambda: _compile(target))
    for name, address in symbols.items():
        binding.add_symbol(name, address)
    return linked(code, target)


def linked(code: bytes, target: Target) -> Any:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine_for(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def machine_for(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    family = binding.Target.from_triple(binding.get_process_triple())
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def optimized(written: Any, machine: Any) -> Any:
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(written))
    module.verify()
    # The kernels are vectorised and unrolled as they are written.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _compile(target: Target) -> bytes:
    from replaycert.kernels.cpu import interpreter
    from replaycert.kernels.cpu.code import Module

    written, machine = Module(target), machine_for(target)
    interpreter.define(written)
    return bytes(machine.emit_object(optimized(written.module, machine)))
