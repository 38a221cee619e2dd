"""How many rows a second the engine runs when it has plenty to do."""

from math import exp

REMEMBERED_ROWS = 4_000


class Throughput:
    """Each pass counts by its size, since a small one mostly measures reading the weights."""

    def __init__(self) -> None:
        self.rows_a_second: float | None = None
        self._rows = self._seconds = 0.0

    def note(self, rows: int, seconds: float) -> None:
        if rows and seconds > 0:
            kept = exp(-rows / REMEMBERED_ROWS)
            self._rows = kept * self._rows + rows * rows
            self._seconds = kept * self._seconds + rows * seconds
            self.rows_a_second = self._rows / self._seconds
