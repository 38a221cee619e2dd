"""The errors that ReplayCert raises on purpose. A miss or an abstention is a value, not one."""


class ReplayCertError(Exception):
    """The base of every error below. Its message is written for the user."""


class BadInput(ReplayCertError, ValueError):
    """A request that was refused before it changed anything."""


class BadRows(BadInput):
    """Rows of a file that cannot be used, with a line for each."""

    def __init__(self, headline: str, lines: list[str]) -> None:
        super().__init__(headline, lines)
        self.lines = [headline, *lines]

    def __str__(self) -> str:
        return "\n".join(self.lines)


class PromptTooLong(BadInput):
    """A prompt that leaves no room in the model's context window for what must follow it."""


class NoSuchRun(BadInput):
    """A run id that the store does not hold."""


class RunErased(NoSuchRun):
    """A run whose text and evidence were erased. Only its entries are left."""

    def __str__(self) -> str:
        return (
            f"the run {self.args[0]} was erased, so it has no outcome or receipt, and cannot be "
            "committed. To ask afresh, make a new request, with a new key if it had one"
        )


class MissingUtility(BadInput):
    """Work under a user's own Utility, whose class was not given."""

    def __str__(self) -> str:
        return (
            f"the Utility {self.args[0]} is a user's own, and no log or file holds its code. From "
            "Python, give it with the same parameters: `protocol.extend(utility=TheClass)` as the "
            "`protocol` of the Runtime or the study"
        )


class NewerFormat(BadInput):
    """Signed evidence that a later release wrote. It is not damaged, and cannot be judged here."""

    def __str__(self) -> str:
        return f"this release cannot read {self.args[0]}. Install a newer release of ReplayCert"


class Unavailable(ReplayCertError):
    """The work cannot be done now, as when a daemon is busy. It may succeed later."""


class StoreError(ReplayCertError):
    """The store could not be read or written. Every acknowledged run is still in it."""


class StoreBusy(StoreError):
    """Another process has held the store for longer than this one would wait."""


class RolledBack(StoreError):
    """A store no longer holds all that was signed in its log."""


class KeyRotated(StoreError):
    """The log has a new signing key, which this process cannot find."""


class OutOfMemory(Unavailable):
    """Work that has no outcome of its own ran out of memory. Nothing was committed."""


class EvidenceError(ReplayCertError):
    """Evidence failed a check. `check` is the name that records, messages and docs share."""

    def __init__(self, check: str, detail: str, entry: int | None = None) -> None:
        super().__init__(check, detail, entry)
        self.check = check
        self.detail = detail
        self.entry = entry

    def at(self, entry: int) -> "EvidenceError":
        """The same failure, naming the log entry where it was found."""
        return EvidenceError(self.check, self.detail, entry)

    def __str__(self) -> str:
        where = "" if self.entry is None else f"entry {self.entry} fails "
        return f"{where}`{self.check}`: {self.detail}"
