"""How far what is shown was verified, in words."""

from replaycert.reading.evidence import Evidence
from replaycert.verify.verifier import NOT_CHECKED, not_checked_of_period
from replaycert.wire.encoding import Record

SIGNED = "the log's signature, and that it covers every entry that is shown"
AUDITED = "that each run shown has the verdict, and the text, that its evidence gives"
AGREES = "that each run shown has a verdict that agrees with what is public of it"
RECOMPUTED = "that each study marked as recomputed has the verdict that its evidence gives"
INDEX = "the store's unsigned index, which found the entries and gave any totals (`verify`)"
UNSHOWN = "the verdicts of runs that are counted and not shown, which are as signed (`verify`)"
STUDIES = "the verdicts of studies not marked as recomputed, which are as signed (`log show`)"
ACROSS = "what holds between one study and the rest of the log (`verify`)"
WITHHELD = (
    "the text that was withheld, and so that those replies keep their rules and limits; nor the "
    "gates of a run whose numbers are withheld too, and whose energy is rounded up to one digit"
)
UNERASED = f"{AUDITED}, unless it was erased"
ERASED = (
    "the text and the gates of erased runs. Their verdicts agree with what is public of them, "
    "and erasing could hide a false run"
)
CONDITIONS = (
    "the conditions of a user's own Utility, and what rests on them, which are as the writer "
    "states them (`verify --utility`)"
)
MODEL = "that the model gives the recorded numbers and tokens (`verify --replay`)"
HISTORY = "that the key holder has not rewritten or truncated the log (`verify --since`)"


class Assurance(Record, frozen=True):
    origin: str
    size: int
    """How many entries the checkpoint covers."""
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]


def assurance_of(
    evidence: Evidence,
    *,
    runs: int = 0,
    counted: int | None = None,
    is_withheld: bool = False,
    erased: int = 0,
    studies: int = 0,
    recomputed: int = 0,
) -> Assurance:
    """So many `runs`, `erased` among them, and `studies` are shown. Totals are of `counted`."""
    log = evidence.log
    coverage = log.coverage
    complete = coverage.complete if coverage else None
    checked = {
        SIGNED: True,
        f"that the export holds every run that started {log.period}": complete == "proved",
        AGREES: is_withheld and runs > 0,
        UNERASED if erased else AUDITED: not is_withheld and runs > erased,
        RECOMPUTED: recomputed > 0,
    }
    not_checked = {
        NOT_CHECKED["key"]: not evidence.has_given_key,
        NOT_CHECKED["one run"]: log.extent == "one run",
        **dict.fromkeys(not_checked_of_period(coverage), True),
        INDEX: evidence.is_indexed,
        UNSHOWN: counted is not None and counted > runs,
        STUDIES: studies > recomputed,
        ACROSS: recomputed > 0,
        WITHHELD: is_withheld,
        ERASED: erased > 0,
        CONDITIONS: bool(evidence.utilities.found),
        MODEL: True,
        HISTORY: True,
    }
    return Assurance(
        log.checkpoint.origin,
        log.checkpoint.size,
        tuple(what for what, applies in checked.items() if applies),
        tuple(what for what, applies in not_checked.items() if applies),
    )
