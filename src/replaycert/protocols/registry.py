"""The studies. Adding one takes a package beside this file, and its name here.

Its `plan` module holds `KIND`. Its `command` module holds `COMMANDS`, which stand at the top
level, and `STUDY_COMMANDS`, which stand under `study`. A study of steps also holds `MEASURER`, in
its `measure` module, with which `verify --replay` measures them again.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaycert.verify.study_kind import StudyKind

STUDIES = [
    "check",
    "cohort",
    "explain",
    "flip",
    "offset",
    "p3c",
]


def kinds() -> "list[StudyKind]":
    return [module.KIND for module in modules("plan")]


def modules(name: str) -> list[ModuleType]:
    return [module_of(study, name) for study in STUDIES]


def module_of(study: str, name: str) -> ModuleType:
    """A study's package is named as its plan is tagged."""
    return import_module(f"{__package__}.{study}.{name}")
