"""Format version 1. It is released, so nothing here may change. See docs/log-format.md.

No record has a default, and every tag is spelt out, so that no edit elsewhere can move a byte.
Each study keeps its own plan and steps in the `wire` module of its package.
"""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct

PHASES = 3
PORTS = 3

Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # shuts out NaN too
Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**20)]
Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Limit = Annotated[float, Meta(gt=0, le=1000)]
Threshold = Annotated[float, Meta(ge=0, le=1000)]
Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Id = Annotated[str, Meta(pattern="^[0-9a-f]{32}\\Z")]
Time = Annotated[int, Meta(ge=0, le=2**47)]
"""Milliseconds since 1970 by the writer's clock."""
Label = Annotated[str, Meta(max_length=1000)]
Name = Annotated[str, Meta(min_length=1, max_length=200)]
Ids = tuple[Count, ...]
Precision = Literal["fp32", "bf16"]


class Stored(Struct, frozen=True):
    """The base of every stored record. An unknown key fails the check of canonical form."""


# What a run is about


class Message(Stored, frozen=True):
    role: Label
    content: str


class Cell(Stored, frozen=True):
    prompt: str | None
    messages: Annotated[tuple[Message, ...], Meta(max_length=1000)] | None
    target: str
    candidates: tuple[str, ...]
    chat: bool
    joiner: str | None
    id: Label | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None


class Subject(Stored, frozen=True):
    salt: Digest
    cell: Cell
    date: str
    prompt_ids: Ids
    candidate_ids: tuple[Ids, ...]


class Limits(Stored, frozen=True):
    write: Limit
    prompt_energy: Limit
    answer_energy: Limit
    energy: Limit
    cohort_energy: Limit


class Thresholds(Stored, frozen=True):
    margin: Threshold
    effect_peak: Threshold
    emits: Threshold
    permutation: Threshold


class Tier(Stored, frozen=True):
    finder: Name
    budget: Annotated[int, Meta(ge=1, le=10_000)]
    sees: Literal["serving", "both"]


class Protocol(Stored, frozen=True):
    name: Name
    utility: Literal["select", "emit"]
    serving: Precision
    seed: Count
    layers: tuple[Count, Count, Count] | None
    limits: Limits
    gates: Thresholds
    answer_must_end: bool
    accept_unsteered: bool
    proposals: Annotated[int, Meta(ge=1, le=100)]
    shrink: Annotated[int, Meta(ge=0, le=10_000)]
    tiers: Annotated[tuple[Tier, ...], Meta(min_length=1, max_length=3)]


class ModelIdentity(Stored, frozen=True):
    name: str
    revision: str | None
    weights: Digest
    tokenizer: Digest
    depth: Positive
    hidden: Positive


class Environment(Stored, frozen=True):
    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=1, le=4096)]
    attention: str
    matmul: str


class AnswerShape(Stored, frozen=True):
    target: Count
    lengths: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=1024)]


class Terms(Stored, frozen=True):
    model: ModelIdentity
    environment: Environment
    protocol: Protocol
    subject: Digest
    utility: AnswerShape


# Events


class Measurement(Stored, frozen=True):
    snapshot: Digest
    hooks: Count
    weights: Count


class Stamp(Stored, frozen=True):
    binding: Digest
    tier: Count
    rng_before: Digest
    rng_after: Digest


class Replay(Stored, frozen=True):
    scores: tuple[Finite, ...]
    unsteered: tuple[Finite, ...]
    reordered: tuple[Finite, ...]
    zero_differences: Count
    leads: tuple[Finite, ...]
    ending: Finite | None
    fired: tuple[Count, ...]


class Restored(Stored, frozen=True, tag_field="kind", tag="restored"):
    stamp: Stamp
    original: Digest
    before: Measurement
    after: Measurement


class TierOpened(Stored, frozen=True, tag_field="kind", tag="opened"):
    stamp: Stamp


class ProbeCall(Stored, frozen=True, tag_field="kind", tag="probe"):
    stamp: Stamp
    call: Literal["read", "gradient", "frame"]
    precision: Precision
    rows: Count


class Trial(Stored, frozen=True, tag_field="kind", tag="trial"):
    stamp: Stamp
    source: Literal["unsteered", "offered", "supplied", "finder", "final"]
    action: Digest
    before: Measurement
    after: Measurement
    fp32: Replay
    bf16: Replay


class TierClosed(Stored, frozen=True, tag_field="kind", tag="closed"):
    stamp: Stamp
    after: Measurement


Trajectory = tuple[Restored | TierOpened | ProbeCall | Trial | TierClosed, ...]


class Release(Stored, frozen=True):
    salt: Digest
    text: str
    continuation: str
    continuation_ids: Ids


# Entries


class Verdict(Stored, frozen=True):
    status: Literal["certified", "committed", "abstained", "rejected", "failed_closed"]
    reason: Annotated[str, Meta(max_length=100)] | None
    tier: Count
    action: Digest | None


class Attempt(Stored, frozen=True):
    study: Id
    item: Count
    number: Count


class RunEntry(Stored, frozen=True, tag_field="kind"):
    version: Literal[1]
    run_id: Id
    step: Count
    time: Time


class Start(RunEntry, frozen=True, tag="start"):
    terms: Terms
    attempt: Attempt | None


class Progress(RunEntry, frozen=True, tag="progress"):
    trajectory: Digest


class Decision(RunEntry, frozen=True, tag="decision"):
    trajectory: Digest
    verdict: Verdict


class Commit(RunEntry, frozen=True, tag="commit"):
    trajectory: Digest
    verdict: Verdict
    release: Digest | None


class StudyEntry(Stored, frozen=True, tag_field="kind"):
    version: Literal[1]
    study_id: Id
    step: Count
    time: Time


class Seal(StudyEntry, frozen=True, tag="seal"):
    plan: Digest
    inputs: tuple[Digest, ...]


class Observation(StudyEntry, frozen=True, tag="observation"):
    record: Digest


class Conclusion(StudyEntry, frozen=True, tag="conclusion"):
    status: Literal["pass", "fail", "invalid"]
    reasons: tuple[str, ...]


Entry = Start | Progress | Decision | Commit | Seal | Observation | Conclusion


class Included(Stored, frozen=True):
    index: Annotated[int, Meta(ge=0)]
    entry: bytes
    proof: Annotated[tuple[Digest, ...], Meta(max_length=64)]


class RunProofs(Stored, frozen=True):
    version: Literal[1]
    entries: Annotated[tuple[Included, ...], Meta(min_length=1)]


# What every kind of study stores


class Plan(Stored, frozen=True, tag_field="kind"):
    version: Literal[1]


class StepPlan(Plan, frozen=True):
    model: str
    cells: Annotated[int, Meta(ge=1, le=100_000)]


class Inputs(Stored, frozen=True):
    salt: Digest
    cells: tuple[Cell, ...]


class WorkPeriod(Stored, frozen=True, tag_field="kind", tag="sitting"):
    runs: Count
    seconds: Amount
    weights: tuple[tuple[Digest, Digest], ...]


class WorkerLost(Stored, frozen=True, tag_field="kind", tag="worker_lost"):
    items: tuple[Count, ...]


class Isolation(Stored, frozen=True):
    original: Digest
    before: Measurement
    after: Measurement
    rng_before: Digest
    rng_after: Digest
    misfired: Count


class Step(Stored, frozen=True, tag_field="kind", tag="step"):
    ask: bytes
    found: bytes | None
    model: ModelIdentity
    environment: Environment
    passes: tuple[Isolation, ...]


Observed = WorkPeriod | WorkerLost | Step


class StudyTrial(Stored, frozen=True):
    terms: Terms
    fp32: Replay
    bf16: Replay
    size: Finite


# A daemon's requests. A run's salt is derived from these bytes, so that a retry finds its run.


class Certify(Cell, frozen=True):
    action: bytes | None
    first_proposal: bytes | None
    protocol: str | None
    least_energy: bool
    deadline: float | None


class CertifyAndCommit(Certify, frozen=True):
    more: int


# Rules that a verdict rests on, and that no record spells out


def default_layers(depth: int) -> tuple[int, int, int]:
    """What a protocol with no `layers` means: a quarter, half and three quarters of the depth."""
    return depth // 4, depth // 2, 3 * depth // 4


def probe_allowance(call: str, budget: int, shrink: int) -> int:
    """How many probe calls of one kind a tier may make in each precision."""
    updates = budget + shrink
    return {"read": updates + 1, "gradient": updates, "frame": 1}[call]


# The shipped protocols, as they were released

_LIMITS = Limits(
    write=0.05, prompt_energy=0.006, answer_energy=0.015, energy=0.021, cohort_energy=0.018
)
PROTOCOLS = (
    Protocol(
        name="default",
        utility="emit",
        serving="bf16",
        seed=0,
        layers=None,
        limits=_LIMITS,
        gates=Thresholds(margin=0.2, effect_peak=0.02, emits=0.2, permutation=1e-6),
        answer_must_end=True,
        accept_unsteered=True,
        proposals=8,
        shrink=0,
        tiers=(
            Tier("short-solve", 32, "serving"),
            Tier("stride", 96, "serving"),
            Tier("random-stride", 384, "serving"),
        ),
    ),
    Protocol(
        name="paper",
        utility="select",
        serving="bf16",
        seed=0,
        layers=None,
        limits=_LIMITS,
        gates=Thresholds(margin=0.2, effect_peak=0.0, emits=0.2, permutation=1e-6),
        answer_must_end=True,
        accept_unsteered=False,
        proposals=1,
        shrink=0,
        tiers=(
            Tier("pullback", 32, "serving"),
            Tier("trust-region", 48, "serving"),
            Tier("adam", 388, "both"),
        ),
    ),
)
