"""Why a run is to go no further."""

import math
import time


class Stop:
    """Any thread may use it."""

    def __init__(self, deadline: float | None = None) -> None:
        """`deadline` is in seconds from now."""
        self.reason: str | None = None
        self._expires = math.inf if deadline is None else time.monotonic() + deadline

    def cancel(self) -> None:
        self.reason = self.reason or "cancelled"

    def postpone(self, deadline: float) -> None:
        """To so many seconds from now. A run that is stopping still stops."""
        self._expires = time.monotonic() + deadline

    def is_due(self) -> bool:
        if time.monotonic() >= self._expires:
            self.reason = self.reason or "deadline"
        return self.reason is not None
