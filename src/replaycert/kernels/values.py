"""Arithmetic on LLVM values, written with Python's operators.

No instruction gets a fast-math flag, so LLVM may neither reorder nor fuse what is written here.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from llvmlite import ir

I16, I32, I64 = (ir.IntType(bits) for bits in (16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

Element = Literal["fp32", "bf16", "int16", "int32", "int64"]
STORED_AS = {"fp32": F32, "bf16": I16, "int16": I16, "int32": I32, "int64": I64}
SIZES = {"fp32": 4, "bf16": 2, "int16": 2, "int32": 4, "int64": 8}


def vector_of(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def declared(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """An intrinsic, or a function of the process."""
    if name in builder.module.globals:
        return builder.module.globals[name]
    return ir.Function(builder.module, ir.FunctionType(result, arguments), name)


class IrValue:
    """A number, or a vector of them. A Python number or a scalar beside it goes to every lane."""

    def __init__(self, builder: Any, llvm: Any) -> None:
        self.builder = builder
        self.llvm = llvm
        is_vector = isinstance(llvm.type, ir.VectorType)
        self.lanes: int | None = llvm.type.count if is_vector else None
        self.element = llvm.type.element if is_vector else llvm.type
        self.is_float = not isinstance(self.element, ir.IntType)

    def like(self, other: "IrOperand") -> "IrValue":
        if not isinstance(other, IrValue):
            plain = other if self.is_float else int(other)
            constant = plain if self.lanes is None else [plain] * self.lanes
            return self._new(ir.Constant(self.llvm.type, constant))
        if self.lanes and other.lanes is None:
            return other.broadcast(self.lanes)
        return other

    def broadcast(self, lanes: int) -> "IrValue":
        empty = ir.Constant(vector_of(self.element, lanes), ir.Undefined)
        first = self._new(self.builder.insert_element(empty, self.llvm, I32(0)))
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: "IrValue | None" = None) -> "IrValue":
        """Picks count through this vector's lanes, and on through the other's."""
        mask = ir.Constant(vector_of(I32, len(picks)), list(picks))
        return self._new(self.builder.shuffle_vector(self.llvm, (other or self).llvm, mask))

    def __getitem__(self, lane: int) -> "IrValue":
        return self._new(self.builder.extract_element(self.llvm, I32(lane)))

    def folded(self, join: "Callable[[IrValue, IrValue], IrValue]") -> "IrValue":
        """Join the vector's halves, and then the halves of that, down to one number."""
        vector, half = self, (self.lanes or 1) // 2
        while half:
            vector = join(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
            half //= 2
        return vector[0]

    def cast(self, instruction: str, element: Any) -> "IrValue":
        convert = getattr(self.builder, instruction)
        return self._new(convert(self.llvm, vector_of(element, self.lanes)))

    def bits(self) -> "IrValue":
        return self.cast("bitcast", I32 if self.element == F32 else I64)

    def from_bits(self) -> "IrValue":
        return self.cast("bitcast", F32 if self.element == I32 else F64)

    def choose(self, if_true: "IrValue", if_false: "IrOperand") -> "IrValue":
        return self._new(self.builder.select(self.llvm, if_true.llvm, if_true.like(if_false).llvm))

    def at_most(self, limit: "IrOperand") -> "IrValue":
        """NaN stays NaN."""
        return (self > limit).choose(self.like(limit), self)

    def at_least(self, limit: "IrOperand") -> "IrValue":
        return (self < limit).choose(self.like(limit), self)

    def fma(self, factor: "IrValue", addend: "IrValue") -> "IrValue":
        """`self * factor + addend`, rounded once."""
        return self._intrinsic("fma", factor, addend)

    def sqrt(self) -> "IrValue":
        return self._intrinsic("sqrt")

    def floor(self) -> "IrValue":
        return self._intrinsic("floor")

    def with_sign_of(self, other: "IrValue") -> "IrValue":
        return self._intrinsic("copysign", other)

    def __abs__(self) -> "IrValue":
        return self._intrinsic("fabs")

    def __neg__(self) -> "IrValue":
        return self._new(self.builder.fneg(self.llvm))

    def __add__(self, other: "IrOperand") -> "IrValue":
        return self._binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: "IrOperand") -> "IrValue":
        return self._binary("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> "IrValue":
        return self.like(other) - self

    def __mul__(self, other: "IrOperand") -> "IrValue":
        return self._binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: "IrOperand") -> "IrValue":
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> "IrValue":
        return self.like(other) / self

    def __floordiv__(self, other: "IrOperand") -> "IrValue":
        return self._binary("udiv", other)

    def __mod__(self, other: "IrOperand") -> "IrValue":
        return self._binary("urem", other)

    def __and__(self, other: "IrOperand") -> "IrValue":
        return self._binary("and_", other)

    def __or__(self, other: "IrOperand") -> "IrValue":
        return self._binary("or_", other)

    def __xor__(self, other: "IrOperand") -> "IrValue":
        return self._binary("xor", other)

    def __lshift__(self, other: "IrOperand") -> "IrValue":
        return self._binary("shl", other)

    def __rshift__(self, other: "IrOperand") -> "IrValue":
        return self._binary("lshr", other)

    def __lt__(self, other: "IrOperand") -> "IrValue":
        return self._compare("<", other)

    def __gt__(self, other: "IrOperand") -> "IrValue":
        return self._compare(">", other)

    def equals(self, other: "IrOperand") -> "IrValue":
        return self._compare("==", other)

    def parts(self, size: "IrOperand") -> "IrValue":
        """How many parts of this size it takes to hold so many."""
        return (self + size - 1) // size

    def _compare(self, relation: str, other: "IrOperand") -> "IrValue":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._new(compare(relation, self.llvm, self.like(other).llvm))

    def _binary(self, instruction: str, other: "IrOperand") -> "IrValue":
        return self._new(getattr(self.builder, instruction)(self.llvm, self.like(other).llvm))

    def _intrinsic(self, name: str, *others: "IrValue") -> "IrValue":
        operands = [self.llvm, *(self.like(other).llvm for other in others)]
        suffix = (f"v{self.lanes}" if self.lanes else "") + self.element.intrinsic_name
        types = [self.llvm.type] * (len(operands) + 1)
        function = declared(self.builder, f"llvm.{name}.{suffix}", *types)
        return self._new(self.builder.call(function, operands))

    def _new(self, llvm: Any) -> "IrValue":
        return IrValue(self.builder, llvm)


IrOperand = IrValue | float


def round_to_bf16(number: IrValue) -> IrValue:
    """To the nearest, and a tie to the even one. The result is still FP32."""
    bits = number.bits()
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return number.equals(number).choose(rounded, 0x7FC00000).from_bits()


class MemoryArray(NamedTuple):
    """Numbers in memory. BF16 is widened to FP32 as it is loaded, and rounded as it is stored."""

    address: IrValue
    element: Element
    is_shared: bool = False
    """Whether it lies in the shared memory of a GPU's block, which has addresses of its own."""

    def at(self, index: IrOperand) -> "MemoryArray":
        return self._replace(address=self.address + index * SIZES[self.element])

    def viewed(self, element: Element) -> "MemoryArray":
        return self._replace(element=element)

    def load(self, index: IrOperand = 0, lanes: int | None = None) -> IrValue:
        builder, stored = self.address.builder, vector_of(STORED_AS[self.element], lanes)
        pointer, align = builder.access(self, index, lanes)
        value = IrValue(builder, builder.load(pointer, typ=stored, align=align))
        if self.element == "bf16":
            return (value.cast("zext", I32) << 16).from_bits()
        return value

    def whole(self, index: IrOperand) -> IrValue:
        """A narrower whole number, as 64 bits."""
        return self.load(index).cast("sext", I64)

    def store(self, index: IrOperand, value: IrValue) -> None:
        if self.element == "bf16":
            value = (round_to_bf16(value).bits() >> 16).cast("trunc", I16)
        pointer, align = self.address.builder.access(self, index, value.lanes)
        self.address.builder.store(value.llvm, pointer, align=align)

    def prefetch(self, index: IrOperand, nearest: bool = True) -> None:
        """A hint, which may point past the array's end."""
        builder = self.address.builder
        hint = declared(builder, "llvm.prefetch.p0", VOID, POINTER, I32, I32, I32)
        for_reading, level, is_data = I32(0), I32(3 if nearest else 2), I32(1)
        builder.call(hint, [self.pointer(index), for_reading, level, is_data])

    def pointer(self, index: IrOperand, space: int = 0) -> Any:
        builder = self.address.builder
        start = builder.inttoptr(self.address.llvm, ir.PointerType(addrspace=space))
        offset = self.address.like(index).llvm
        return builder.gep(start, [offset], source_etype=STORED_AS[self.element])


class Emitter(ir.IRBuilder):  # type: ignore[misc]
    """Writes instructions. This one reaches memory as a CPU does, at any alignment."""

    def access(self, array: MemoryArray, index: IrOperand, lanes: int | None) -> tuple[Any, int]:
        """The pointer for a load or a store, and the alignment that it is promised."""
        return array.pointer(index), 1
