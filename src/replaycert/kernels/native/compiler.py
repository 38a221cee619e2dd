"""From IR to machine code, which is kept on disk so that only the first start pays for it."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3
from llvmlite import binding

from replaycert.kernels.native.target import Target

DIGEST_BYTES = 32


def load(target: Target, openmp: Mapping[str, int]) -> Any:
    """The engine that holds the kernels. `openmp` has the addresses of what they call."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    path = cache_folder() / f"kernels-{_cache_key(target)}.o"
    code = _read(path)
    if code is None:
        code = _compile(target)
        with suppress(OSError):  # with no cache, each start compiles
            _write(path, code)
    for name, address in openmp.items():
        binding.add_symbol(name, address)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "replaycert")  # noqa: PTH111 (`Path` raises for a user with no home)


def _compile(target: Target) -> bytes:
    from replaycert.kernels.native import (
        attention,
        attention_gradient,
        matmul,
        program,
        rotary,
        rows,
    )

    written = program.Program(target)
    program.define_flags(written)
    for kernels in (rows, matmul, rotary, attention, attention_gradient):
        kernels.define(written)
    machine = _machine(target)
    written.module.triple, written.module.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(written.module))
    module.verify()
    # The kernels are vectorised and unrolled as they are written.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _machine(target: Target) -> Any:
    family = binding.Target.from_triple(binding.get_process_triple())
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def _cache_key(target: Target) -> str:
    key = blake3(repr((target, binding.get_process_triple(), binding.llvm_version_info)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        key.update(source.read_bytes())
    return key.hexdigest()[:32]


def _read(path: Path) -> bytes | None:
    """None unless the file is whole, and only this user or root could have written it."""
    try:
        with path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    if status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022:
        return None
    digest, code = data[:DIGEST_BYTES], data[DIGEST_BYTES:]
    return code if blake3(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(mode=0o600)
        draft.write_bytes(blake3(code).digest() + code)
        draft.replace(path)
