"""What a model computes from its weights and its config alone, to the same bits on any CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from replaycert.kernels.cpu.library import CpuLibrary
from replaycert.kernels.cpu.panels import Arena, to_panels
from replaycert.kernels.program import Builder, Matrix
from replaycert.kernels.tape import Weights
from replaycert.model.lowering import MOVES, Lowering
from replaycert.model.proxy_tensors import Untraceable

# These move, compare or convert numbers, or round one arithmetic operation as IEEE 754 says.
EXACT = MOVES | frozenset(
    """
    _local_scalar_dense _to_copy abs all amax any argmax as_strided clamp clamp_max clamp_min
    constant_pad_nd copy_ div div_ embedding empty empty_like eq fill_ floor full full_like ge gt
    index_copy isfinite le lift_fresh lt masked_fill masked_fill_ max maximum min minimum mul mul_
    ne neg new_empty new_full new_ones new_zeros ones ones_like reciprocal relu scalar_tensor tril
    triu where zeros zeros_like
    """.split()  # noqa: SIM905
)


class PortableConstants(TorchDispatchMode):
    """While this is entered, our kernels answer for the torch operators that vary by CPU."""

    def __init__(self, library: CpuLibrary) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.library = library

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would import it, which takes seconds

    def __torch_dispatch__(
        self, operator: Any, _: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if operator is torch.ops.aten.mm.default:
            return self._product(*arguments)
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        if _is_exact(operator.overloadpacket.__name__, arguments, keywords, result):
            return result
        lowering = Lowering()
        traced = lowering.lower(operator, arguments, keywords)
        if not isinstance(traced, Tensor):
            raise Untraceable(f"it calls {operator} on a constant")
        lowering.finish(traced)
        numbers = torch.from_numpy(self.library.apply(lowering.program))
        return numbers.reshape(traced.shape).to(traced.dtype)

    def _product(self, rows: Tensor, other: Tensor) -> Tensor:
        panels = to_panels(self.library, [other.T], torch.float32, Arena())
        builder, (inputs, outputs) = Builder(), other.shape
        given = builder.value(inputs)
        builder.program.matrices.append(Matrix((), inputs, outputs))
        builder.program.result = builder.add("linear", outputs, given)
        weights, numbers = [Weights(panels.data_ptr(), False)], rows.detach().float().numpy()
        product = self.library.apply(builder.program, weights, (given, numbers))
        return torch.from_numpy(np.ascontiguousarray(product)).to(rows.dtype)


def _is_exact(name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> bool:
    tensors = [each for each in tree_leaves((arguments, result)) if isinstance(each, Tensor)]
    if not any(each.is_floating_point() or each.is_complex() for each in tensors):
        return True
    if isinstance(result, Tensor) and (result.is_meta or not result.numel()):  # it has no numbers
        return True
    if any(each.is_complex() for each in tensors):
        return False
    if name == "arange":
        return all(float(each).is_integer() for each in arguments)
    if name == "index_put_":  # threads that accumulate do so in any order
        return not any(arguments[3:])
    if name in ("add", "add_", "rsub", "sub"):  # some CPUs fuse `a + alpha * b`
        return all(alpha == 1 for alpha in (*arguments[2:], keywords.get("alpha", 1)))
    return name in EXACT
