"""What a P3C study has shown so far, and its JSON. The JSON keeps the paper's words."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replaycert.certs.protocol import Precision
from replaycert.protocols.p3c.buckets import BucketNotes
from replaycert.protocols.p3c.effects import Adjusted, Effect
from replaycert.protocols.p3c.layers import Localisation
from replaycert.protocols.p3c.wire import PatchingLibrary, Slice, Split

Json = dict[str, Any]


class Tested(NamedTuple):
    adjusted: Adjusted
    notes: BucketNotes | None = None
    """None unless this study measured the hypothesis."""

    def to_dict(self) -> Json:
        document = _effect_json(self.adjusted.effect)
        document |= {"p_holm": self.adjusted.p_holm, "passed": self.adjusted.passed}
        if self.notes:
            document |= _notes_json(self.notes)
        return document


@dataclass
class SplitFigures:
    exact: dict[Slice, int]
    eligible: list[str]
    family: dict[str, Tested] | None = None
    """None until the split has been tested."""

    @property
    def passed(self) -> list[str]:
        return passing(self.family or {})

    def to_dict(self) -> Json:
        document: Json = {
            "exact": {"|".join(part): count for part, count in self.exact.items()},
            "eligible": self.eligible,
        }
        if self.family is not None:
            document |= {"candidates": tests_json(self.family), "passed": self.passed}
        return document


class Replication(NamedTuple):
    backend: PatchingLibrary
    split: Split
    hypothesis: str
    tested: Tested
    is_identical: bool
    """Whether all 12 components are the same as through our own hooks."""

    @property
    def label(self) -> str:
        return f"{self.backend}, {self.split}"

    def to_dict(self) -> Json:
        own = {"candidate": self.hypothesis, "is_identical": self.is_identical}
        return self.tested.to_dict() | own


class OtherPrecision(NamedTuple):
    precision: Precision
    tests: dict[str, Tested]

    def to_dict(self) -> Json:
        return {"precision": self.precision, "candidates": tests_json(self.tests)}


class Diagnostic(NamedTuple):
    hypothesis: str
    effect: Effect
    notes: BucketNotes
    layers: list[int]
    localisation: Localisation

    def to_dict(self) -> Json:
        own = {
            "candidate": self.hypothesis,
            "layers": self.layers,
            "localisation": self.localisation._asdict(),
        }
        return _effect_json(self.effect) | _notes_json(self.notes) | own


@dataclass
class P3CFigures:
    """A field is None, and its key absent, until the study reaches it."""

    splits: dict[Split, SplitFigures] = field(default_factory=dict)
    localisation: Localisation | None = None
    passed_both: list[str] | None = None
    replications: list[Replication] | None = None
    other_precision: OtherPrecision | None = None
    diagnostic: Diagnostic | None = None

    def to_dict(self) -> Json:
        """The keys stand in the order that the study reached them."""
        document: Json = {}
        for split, shown in self.splits.items():
            document[split] = shown.to_dict()
            if split == "construction" and self.localisation:
                document["localisation"] = self.localisation._asdict()
        if self.passed_both is not None:
            document["passed"] = self.passed_both
        if self.replications is not None:
            document["replication"] = {each.label: each.to_dict() for each in self.replications}
        if self.other_precision:
            document["other_precision"] = self.other_precision.to_dict()
        if self.diagnostic:
            document["diagnostic"] = self.diagnostic.to_dict()
        return document


def passing(tests: dict[str, Tested]) -> list[str]:
    return [name for name, tested in tests.items() if tested.adjusted.passed]


def tests_json(tests: dict[str, Tested]) -> Json:
    return {name: tested.to_dict() for name, tested in tests.items()}


def _effect_json(effect: Effect) -> Json:
    return {
        "p_iut": effect.p_iut,
        "is_clear": effect.is_clear,
        "states": effect.symbols,
        "no_op_failures": effect.no_op_failures,
        "components": [component._asdict() for component in effect.components],
    }


def _notes_json(notes: BucketNotes) -> Json:
    return {"top1": notes.top1._asdict(), "norm_rejections": notes.norm_rejections}
