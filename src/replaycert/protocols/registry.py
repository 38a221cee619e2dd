"""The studies. Adding one takes a package beside this file, and its command here.

A package is named as its plan is tagged. Its `judge` module holds `KIND`, for the verifier. A study
of steps also holds `MEASURER`, in its `measure` module.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from replaycert.verify.study_kind import StudyKind


class Listing(NamedTuple):
    home: str
    """A declared function, or else a click command."""
    summary: str

    def load(self) -> Any:
        return _load(self.home)


COMMANDS = {
    "check": Listing("check.study.check", "Judge an action or a static vector on many prompts."),
    "fit": Listing("check.study.fit", "Fit one to many prompts, and judge it on others."),
    "generate": Listing("check.generate_command.generate", "Print replies under a static vector."),
    "cohort": Listing("cohort.command.cohort", "Run a file of cells, and judge them as a whole."),
    "explain": Listing("explain.study.explain", "Take a certified action apart."),
    "study flip": Listing("flip.study.study_flip", "Find the least energy that flips an answer."),
    "study offset": Listing("offset.study.study_offset", "Test what a prefix's mean offset does."),
    "study p3c": Listing("p3c.command.p3c", "Test whether an operation transfers between domains."),
}
STUDIES = sorted({listing.home.partition(".")[0] for listing in COMMANDS.values()})


def kinds() -> "list[StudyKind]":
    return [kind(study) for study in STUDIES]


def kind(study: str) -> "StudyKind":
    found: StudyKind = _load(f"{study}.judge.KIND")
    return found


def measurer(study: str) -> Any:
    """Its class, which takes the audited model, the sealed plan and cells, and the procedure."""
    return _load(f"{study}.measure.MEASURER")


def _load(home: str) -> Any:
    module, _, name = home.rpartition(".")
    return getattr(import_module(f"{__package__}.{module}"), name)
