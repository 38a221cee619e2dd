"""The errors that ReplayCert raises on purpose. A miss or an abstention is a value, not one."""


class ReplayCertError(Exception):
    """The base of every error below. Its message is written for the user."""


class BadInput(ReplayCertError, ValueError):
    """A request that was refused before it changed anything."""


class StoreError(ReplayCertError):
    """The store could not be read or written. Every acknowledged run is still in it."""


class EvidenceError(ReplayCertError):
    """Evidence failed a check. `check` is the name that records, messages and docs share."""

    def __init__(self, check: str, detail: str) -> None:
        super().__init__(check, detail)
        self.check = check
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.check}: {self.detail}"
