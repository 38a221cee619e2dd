"""From a kernel's IR to PTX, which is kept on disk. The driver makes machine code of that."""

from typing import Any

from llvmlite import binding, ir

from replaycert.kernels import disk_cache
from replaycert.kernels.cpu.compiler import optimized
from replaycert.kernels.gpu.code import GpuCode, alignment_of
from replaycert.kernels.gpu.device import Kernel
from replaycert.kernels.values import (
    I32,
    I64,
    VOID,
    Emitter,
    IrOperand,
    IrValue,
    MemoryArray,
    declared,
)

ARCHITECTURE = "sm_80"
"""Later cards run its PTX too."""
GLOBAL, SHARED = 1, 3
"""Address spaces."""
EVERY_LANE = I32(-1)


def ptx_of(kernel: Kernel) -> str:
    """Its one entry has the kernel's name."""
    module = ir.Module()
    signature = ir.FunctionType(VOID, [I64] * kernel.argument_count)
    function = ir.Function(module, signature, kernel.name)
    function.calling_convention = "ptx_kernel"
    # So that a block's registers are sure to fit. `add` refuses what llvmlite has not heard of.
    function.attributes.update(["convergent", f'"nvvm.maxntid"="{kernel.threads}"'])
    # Or else the assembler spills registers, to make room for more blocks at once.
    function.attributes.update(['"nvvm.minctasm"="1"'])
    code = _PtxCode(function, kernel)
    kernel.body(code, *(IrValue(code.builder, each) for each in function.args))
    code.builder.ret_void()
    key = str(module), ARCHITECTURE, binding.llvm_version_info
    return disk_cache.made("ptx", key, lambda: _compile(module)).decode()


def _compile(module: Any) -> bytes:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    family = binding.Target.from_triple("nvptx64-nvidia-cuda")
    machine = family.create_target_machine(ARCHITECTURE, opt=2)
    return str(machine.emit_assembly(optimized(module, machine))).encode()


class _PtxEmitter(Emitter):
    def access(self, array: MemoryArray, index: IrOperand, lanes: int | None) -> tuple[Any, int]:
        space = SHARED if array.is_shared else GLOBAL
        return array.pointer(index, space), alignment_of(array, lanes)


class _PtxCode(GpuCode):
    def __init__(self, function: Any, kernel: Kernel) -> None:
        super().__init__(_PtxEmitter(function.append_basic_block()))
        self.kernel = kernel
        memory = ir.GlobalVariable(function.module, ir.ArrayType(I32, 0), "shared_memory", SHARED)
        memory.align = 16
        self._shared = IrValue(self.builder, self.builder.ptrtoint(memory, I64))
        self.thread, self.x, self.y = (
            self._intrinsic(f"read.ptx.sreg.{name}", I32).cast("zext", I64)
            for name in ("tid.x", "ctaid.x", "ctaid.y")
        )

    def barrier(self) -> None:
        self._intrinsic("barrier0", VOID)

    def copy_async(self, source: MemoryArray, destination: MemoryArray, size: int = 16) -> None:
        cached = "cg" if size == 16 else "ca"  # only the widest copy can pass the first level by
        pointers = destination.pointer(0, SHARED), source.pointer(0, GLOBAL)
        self._intrinsic(f"cp.async.{cached}.shared.global.{size}", VOID, *pointers)

    def commit_copies(self) -> None:
        self._intrinsic("cp.async.commit.group", VOID)

    def wait_for_copies(self, pending: int = 0) -> None:
        self._intrinsic("cp.async.wait.group", VOID, I32(pending))

    def _shuffle(self, bits: IrValue, lane: IrValue) -> IrValue:
        return self._intrinsic("shfl.sync.idx.i32", I32, EVERY_LANE, bits.llvm, lane.llvm, I32(31))

    def _intrinsic(self, name: str, result: Any, *arguments: Any) -> IrValue:
        types = (each.type for each in arguments)
        function = declared(self.builder, f"llvm.nvvm.{name}", result, *types)
        return IrValue(self.builder, self.builder.call(function, arguments))
