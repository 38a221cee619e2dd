"""Our side's arm, which also counts its matmuls. The floor is computed from those.

Only this reaches past the public API. It adds about a microsecond to each matmul that is timed.
"""

from collections import Counter

from replaycert.kernels import matrix
from side_by_side.product import Product


class CountedProduct(Product):
    def __init__(self, source, model, folder):
        super().__init__(source, model, folder)
        self._matmuls = Counter()
        matrix.linear = self._counting(matrix.linear)
        matrix.pull_back = self._counting(matrix.pull_back)

    def take_matmuls(self):
        """The operations, the bytes of weights and the count of each kind, since last asked."""
        taken = [(2 * adds, size, count) for (adds, size), count in self._matmuls.items()]
        self._matmuls.clear()
        return taken

    def _counting(self, multiply):
        def counted(library, rows, panels, result_width, *rest):
            self._matmuls[rows.numel() * result_width, panels.nbytes] += 1
            return multiply(library, rows, panels, result_width, *rest)

        return counted
