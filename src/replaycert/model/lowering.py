"""Torch's operators as a program's. Where each one rounds is part of the portable arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from replaycert.kernels.program import Attention, Builder, CacheSpec, Matrix, OpKind, Site, padded
from replaycert.model.proxy_tensors import ProxyTensor, Untraceable, Weight

Operand = Tensor | float
OFFSET_BITS = 32
"""A place is a value's number, above so many bits of an offset within it."""
LARGEST_WHOLE_POWER = 8
MOVES = frozenset(
    """
    _unsafe_view alias cat clone detach expand flip gather index index_select permute repeat roll
    select slice split split_with_sizes squeeze stack t transpose unbind unsqueeze view
    """.split()  # noqa: SIM905
)
"""These only move numbers, so they are applied to the places."""
FUNCTIONS = "abs cos erf exp floor log relu rsqrt sigmoid silu sin sqrt tanh".split()  # noqa: SIM905


class Lowering:
    def __init__(self) -> None:
        self.builder = Builder()
        self.program = self.builder.program
        self._products: dict[tuple[int, int], int] = {}
        """For a value and its width, the operator that multiplies it."""
        self._caches: dict[bytes, int] = {}
        self._lowerings: dict[str, Callable[..., Any]] = {
            **{name: partial(self._function, name) for name in FUNCTIONS},
            "_to_copy": self._convert,
            "add": partial(self._sum_of_two, "add"),
            "addmm": lambda bias, x, weight: self._linear(x, weight, bias),
            "bitwise_or": self._either,
            "clamp": self._clamp,
            "clamp_max": lambda x, most: self._clamp(x, None, most),
            "clamp_min": self._clamp,
            "copy": lambda target, x, *_: self._convert(x, target.dtype),
            "div": partial(self._binary, "div"),
            "embedding": self._embed,
            "eq": self._equal,
            "gelu": self._gelu,
            "index_put": self._put,
            "linalg_vector_norm": self._norm,
            "maximum": partial(self._binary, "max"),
            "mean": self._mean,
            "minimum": partial(self._binary, "min"),
            "mm": self._linear,
            "mul": partial(self._binary, "mul"),
            "native_layer_norm": self._layer_norm,
            "neg": partial(self._function, "negative"),
            "new_empty": self._new,
            "new_zeros": self._new,
            "pow": self._pow,
            "reciprocal": lambda x: self._binary("div", 1.0, x),
            "rsub": lambda x, other, alpha=1: self._sum_of_two("sub", other, x, alpha),
            "sub": partial(self._sum_of_two, "sub"),
            "sum": self._sum,
            "where": self._where,
        }

    def lower(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if name == "gather" and isinstance(arguments[2], ProxyTensor):
            return self._gather_row(*arguments)
        if name == "index" and len(arguments[1]) == 1 and isinstance(arguments[1][0], ProxyTensor):
            return self._row_of(arguments[0], arguments[1][0])
        if name in MOVES:
            return self._move(operator, arguments, keywords)
        lowering = self._lowerings.get(name.removesuffix("_"))
        if lowering is None:
            raise Untraceable(f"it calls {name}")
        result = lowering(*arguments, **keywords)
        if not name.endswith("_"):
            return result
        if not isinstance(arguments[0], ProxyTensor):
            raise Untraceable(f"it calls {name} on a constant")
        arguments[0].places.copy_(self._convert(result, arguments[0].dtype).places)
        return arguments[0]

    def given(self, kind: OpKind) -> ProxyTensor:
        """The row's token or position."""
        return self._traced(self.builder.add(kind, 1), (1, 1), torch.int64)

    def site(self, site: Site, hidden: Tensor) -> ProxyTensor:
        if site in self.program.sites:
            raise Untraceable(f"it runs block {site.block} twice")
        self.program.sites.append(site)
        return self._add(
            "site", hidden.shape, hidden.dtype, hidden, index=len(self.program.sites) - 1
        )

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, like: Attention
    ) -> ProxyTensor:
        """Each is [1, heads, 1, width]. Blocks that are given the same keys share one cache."""
        program, heads, width = self.program, queries.shape[1], values.shape[3]
        key = b"".join(self._places(each).numpy().tobytes() for each in (keys, values))
        kept = [self.value_of(keys), self.value_of(values)]
        if key not in self._caches:
            self._caches[key] = len(program.caches)
            program.caches.append(CacheSpec(keys.shape[1], keys.shape[3], width))
            self.builder.add("store", 0, *kept, index=self._caches[key])
        program.attentions.append(
            replace(like, cache=self._caches[key], group=heads // keys.shape[1])
        )
        out = self.builder.add(
            "attention",
            heads * width,
            self.value_of(queries),
            *kept,
            rounds=_is_bf16(queries.dtype),
            index=len(program.attentions) - 1,
        )
        return self._traced(out, (1, 1, heads, width), queries.dtype)

    def finish(self, result: Tensor) -> None:
        value = self.value_of(result)
        if self.program.sizes[value] != result.numel() or value in self.program.constants:
            value = self.builder.add("function", result.numel(), value, name="identity")
        self.program.result = value

    def value_of(self, x: Tensor, shape: Sequence[int] | None = None) -> int:
        """A value that begins with these numbers, broadcast to the shape."""
        shape = x.shape if shape is None else shape
        if not isinstance(x, ProxyTensor):
            return self.builder.constant(_constant(x).float().expand(tuple(shape)).numpy())
        places = x.places.expand(tuple(shape)).reshape(-1).numpy()
        return self.builder.gather(places >> OFFSET_BITS, places & (2**OFFSET_BITS - 1))

    def _places(self, x: Tensor) -> Tensor:
        if isinstance(x, ProxyTensor):
            return x.places
        return self._traced(self.value_of(x), x.shape, x.dtype).places

    def _traced(
        self, value: int, shape: Sequence[int], dtype: torch.dtype, start: int = 0
    ) -> ProxyTensor:
        first = (value << OFFSET_BITS) + start
        places = torch.arange(first, first + torch.Size(shape).numel())
        return ProxyTensor(places.view(tuple(shape)), dtype)

    def _add(
        self,
        kind: OpKind,
        shape: Sequence[int],
        dtype: torch.dtype,
        *operands: Tensor,
        **named: Any,
    ) -> ProxyTensor:
        values = [self.value_of(each, shape) for each in operands]
        size = torch.Size(shape).numel()
        out = self.builder.add(kind, size, *values, rounds=_is_bf16(dtype), **named)
        return self._traced(out, shape, dtype)

    def _move(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        moved, *rest = arguments
        if any(isinstance(each, ProxyTensor) for each in tree_leaves(rest)):
            raise Untraceable(f"it calls {operator} at places that depend on the row")
        dtype = reduce(torch.promote_types, (each.dtype for each in tree_leaves(moved)))
        places = operator(tree_map_only(Tensor, self._places, moved), *rest, **keywords)
        return tree_map_only(Tensor, lambda each: ProxyTensor(each, dtype), places)

    def _convert(self, x: Tensor, dtype: torch.dtype | None = None, **_: object) -> ProxyTensor:
        """Every number is held in FP32, so only a narrowing does anything."""
        dtype = dtype or x.dtype
        if x.is_floating_point() and not dtype.is_floating_point:
            raise Untraceable(f"it converts to {dtype}")
        if _is_bf16(dtype) and x.dtype != dtype:
            return self._add("function", x.shape, dtype, x, name="identity")
        return ProxyTensor(self._places(x).clone(), dtype)

    def _new(
        self, x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, **_: object
    ) -> ProxyTensor:
        """Zeros, which the model's code may go on to fill."""
        return self._convert(torch.zeros(tuple(shape), dtype=dtype or x.dtype))

    def _function(self, name: str, x: Tensor) -> ProxyTensor:
        dtype = x.dtype if x.is_floating_point() else torch.float32
        return self._add("function", x.shape, dtype, x, name=name)

    def _gelu(self, x: Tensor, approximate: str = "none") -> ProxyTensor:
        return self._function("gelu_tanh" if approximate == "tanh" else "gelu", x)

    def _sum_of_two(
        self, kind: OpKind, first: Operand, second: Operand, alpha: float = 1
    ) -> ProxyTensor:
        if alpha != 1:
            raise Untraceable("it scales what it adds, which some CPUs round only once")
        return self._binary(kind, first, second)

    def _binary(self, kind: OpKind, first: Operand, second: Operand) -> ProxyTensor:
        dtype = torch.result_type(_blank(first), _blank(second))
        if kind == "div" and not dtype.is_floating_point:
            dtype = torch.float32
        operands = [_tensor(first), _tensor(second)]
        # Torch keeps a scalar factor or divisor in FP32. Anything else is rounded first.
        stays_wide = kind in ("mul", "div") and operands[1].dim() == 0
        operands[0] = self._as(operands[0], dtype)
        operands[1] = operands[1] if stays_wide else self._as(operands[1], dtype)
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        return self._add(kind, shape, dtype, *operands)

    def _as(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._convert(x, dtype) if isinstance(x, ProxyTensor) else _constant(x).to(dtype)

    def _clamp(self, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:  # noqa: A002
        x = x if min is None else self._binary("max", x, min)
        return x if max is None else self._binary("min", x, max)

    def _equal(self, x: Tensor, other: Operand) -> ProxyTensor:
        """A truth is 1 or 0. Multimodal wrappers look for their placeholder tokens so."""
        difference = self._binary("sub", x, other)
        if difference.is_floating_point():
            raise Untraceable("it compares numbers that are not whole")
        truth = self._function("relu", self._binary("sub", 1, self._function("abs", difference)))
        return ProxyTensor(truth.places, torch.bool)

    def _either(self, first: Tensor, second: Tensor) -> ProxyTensor:
        if {first.dtype, second.dtype} != {torch.bool}:
            raise Untraceable("it calls bitwise_or")
        return self._binary("max", first, second)

    def _put(self, x: Tensor, indices: Sequence[Tensor], values: Tensor) -> ProxyTensor:
        [mask] = indices
        if mask.dtype != torch.bool or mask.shape != x.shape[: mask.dim()]:
            raise Untraceable("it calls index_put")
        return self._where(mask, self._as(values, x.dtype), x, x.shape)

    def _where(
        self, truth: Tensor, chosen: Tensor, other: Tensor, shape: Sequence[int] | None = None
    ) -> ProxyTensor:
        """It picks one row of a table of the two."""
        if self.program.sites or self._places(truth).unique().numel() != 1:
            raise Untraceable("it chooses between numbers by more than the row's token")
        shape = shape or np.broadcast_shapes(truth.shape, chosen.shape, other.shape)
        dtype = torch.result_type(_blank(chosen), _blank(other))
        rows = [self._places(self._as(each, dtype)).expand(shape) for each in (other, chosen)]
        operands = self.value_of(truth), self.value_of(ProxyTensor(torch.stack(rows), dtype))
        return self._traced(self.builder.add("row_of", rows[0].numel(), *operands), shape, dtype)

    def _pow(self, base: Operand, exponent: Operand) -> ProxyTensor:
        if isinstance(exponent, Tensor):
            bases = base if isinstance(base, Tensor) else torch.tensor(base, dtype=torch.float32)
            if (
                isinstance(bases, ProxyTensor)
                or isinstance(exponent, ProxyTensor)
                or not (bases > 0).all()
            ):
                raise Untraceable("it calls pow")
            dtype = torch.result_type(base, exponent)
            shape = np.broadcast_shapes(bases.shape, exponent.shape)
            return self._add("pow", shape, dtype, bases, exponent)
        base = _tensor(base)
        if exponent in (0.5, -0.5):
            return self._function("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent not in range(2, LARGEST_WHOLE_POWER + 1):
            raise Untraceable(f"it calls pow with {exponent}")
        product = factor = self._convert(base, torch.float32)
        for _ in range(int(exponent) - 1):
            product = self._binary("mul", product, factor)
        return self._convert(product, base.dtype)

    def _row_sums(self, x: Tensor, dimensions: Sequence[int] | None, keepdim: bool) -> ProxyTensor:
        if not dimensions or len(dimensions) > 1 or not x.dim():
            raise Untraceable("it sums over several dimensions")
        [dimension] = dimensions
        rows = ProxyTensor(self._places(x).movedim(dimension, -1), x.dtype)
        width = rows.shape[-1]
        out = self.builder.add("sum", x.numel() // width, self.value_of(rows), index=width)
        sums = self._traced(out, (*rows.shape[:-1], 1), torch.float32).places.movedim(-1, dimension)
        return ProxyTensor(sums if keepdim else sums.squeeze(dimension), torch.float32)

    def _sum(
        self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> ProxyTensor:
        return self._convert(self._row_sums(x, dim, keepdim), dtype or x.dtype)

    def _mean(
        self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> ProxyTensor:
        sums = self._row_sums(x, dim, keepdim)
        mean = self._binary("div", sums, x.numel() // sums.numel())
        return self._convert(mean, dtype or x.dtype)

    def _norm(
        self,
        x: Tensor,
        order: float = 2,
        dim: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: Any = None,
    ) -> ProxyTensor:
        if order != 2:
            raise Untraceable(f"it takes a norm of the order {order}")
        wide = self._convert(x, torch.float32)
        squares = self._row_sums(self._binary("mul", wide, wide), dim, keepdim)
        return self._convert(self._function("sqrt", squares), dtype or x.dtype)

    def _layer_norm(
        self,
        x: Tensor,
        shape: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
    ) -> tuple[ProxyTensor, ...]:
        last, wide = range(-len(shape), 0), self._convert(x, torch.float32)
        mean = self._mean(wide, last, keepdim=True)
        centred = self._binary("sub", wide, mean)
        variance = self._mean(self._binary("mul", centred, centred), last, keepdim=True)
        factor = self._function("rsqrt", self._binary("add", variance, epsilon))
        result = self._binary("mul", centred, factor)
        result = result if weight is None else self._binary("mul", result, weight)
        result = result if bias is None else self._binary("add", result, bias)
        return self._convert(result, x.dtype), mean, factor

    def _embed(self, table: Tensor, index: Tensor, *_: object) -> ProxyTensor:
        if not isinstance(table, Weight):
            return self._row_of(table, index)
        if index.numel() != 1 or table.is_transposed:
            raise Untraceable("it looks up several embeddings for one token")
        (outputs, inputs), matrices = table.shape, self.program.matrices
        matrices.append(Matrix(((table.weight_name, False),), inputs, outputs))
        out = self.builder.add("embed", inputs, self.value_of(index), index=len(matrices) - 1)
        return self._traced(out, (*index.shape, inputs), table.dtype)

    def _gather_row(self, table: Tensor, dimension: int, index: ProxyTensor) -> ProxyTensor:
        is_one_row = index.places.unique().numel() == 1 and index.numel() == table.shape[-1]
        if not is_one_row or dimension % table.dim() != table.dim() - 2:
            raise Untraceable("it gathers at places that depend on the row")
        return self._row_of(table, ProxyTensor(index.places[..., 0], index.dtype))

    def _row_of(self, table: Tensor, index: Tensor) -> ProxyTensor:
        if isinstance(table, ProxyTensor) or index.numel() != 1:
            raise Untraceable("it looks up rows of what depends on the row")
        operands, width = (self.value_of(index), self.value_of(table)), table.shape[-1]
        out = self.builder.add("row_of", width, *operands)
        return self._traced(out, (*index.shape, width), table.dtype)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> ProxyTensor:
        """[1, inputs] times [inputs, outputs]. It joins any earlier product of the same input."""
        if not isinstance(weight, Weight) or x.shape[0] != 1 or x.dtype != weight.dtype:
            raise Untraceable("it multiplies matrices other than its weights")
        program, (inputs, outputs), value = self.program, weight.shape, self.value_of(x)
        if (value, inputs) not in self._products:
            program.matrices.append(Matrix((), inputs, 0))
            self.builder.add("linear", 0, value, index=len(program.matrices) - 1)
            self._products[value, inputs] = len(program.ops) - 1
        op = program.ops[self._products[value, inputs]]
        matrix = program.matrices[op.index]
        start, own = padded(matrix.outputs), (weight.weight_name, not weight.is_transposed)
        program.matrices[op.index] = Matrix((*matrix.weights, own), inputs, start + outputs)
        program.sizes[op.out] = start + outputs
        product = self._traced(op.out, (1, outputs), torch.float32, start)
        if bias is None:
            return self._convert(product, x.dtype)
        return self._add("add", product.shape, x.dtype, product, bias)


def _is_bf16(dtype: torch.dtype) -> bool:
    """It refuses any type that FP32 does not stand for."""
    if dtype not in (torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.bool):
        raise Untraceable(f"it computes in {dtype}")
    return dtype == torch.bfloat16


def _tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(x)


def _constant(x: Tensor) -> Tensor:
    if isinstance(x, Weight):
        raise Untraceable(f"its code reads the numbers of {x.weight_name}")
    return x.detach()


def _blank(x: Operand) -> Operand:
    """As much of an operand as decides the type of a result."""
    return torch.zeros([1] * min(x.dim(), 1), dtype=x.dtype) if isinstance(x, Tensor) else x
