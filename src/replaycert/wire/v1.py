"""Format version 1. It is released, so none of its bytes may change. See docs/log-format.md.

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
PrecisionV1 = Literal["fp32", "bf16"]


class Stored(Struct, frozen=True):
    """The base of every stored record. An unknown key fails the check of canonical form."""


# What a run is about


class MessageV1(Stored, frozen=True):
    role: Label
    content: str


class CellV1(Stored, frozen=True):
    prompt: str | None
    messages: Annotated[tuple[MessageV1, ...], Meta(max_length=1000)] | None
    target: str
    candidates: tuple[str, ...]
    chat: bool
    joiner: str | None
    id: Label | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None


class SubjectV1(Stored, frozen=True):
    salt: Digest
    cell: CellV1
    date: str
    prompt_ids: Ids
    candidate_ids: tuple[Ids, ...]


class LimitsV1(Stored, frozen=True):
    write: Limit
    prompt_energy: Limit
    answer_energy: Limit
    energy: Limit
    cohort_energy: Limit


class ThresholdsV1(Stored, frozen=True):
    margin: Threshold
    effect_peak: Threshold
    emits: Threshold
    permutation: Threshold


class TierV1(Stored, frozen=True):
    finder: Name
    budget: Annotated[int, Meta(ge=1, le=10_000)]
    sees: Literal["serving", "both"]


class ProtocolV1(Stored, frozen=True):
    name: Name
    utility: Literal["select", "emit"]
    serving: PrecisionV1
    seed: Count
    layers: tuple[Count, Count, Count] | None
    limits: LimitsV1
    gates: ThresholdsV1
    answer_must_end: bool
    accept_unsteered: bool
    proposals: Annotated[int, Meta(ge=1, le=100)]
    shrink: Annotated[int, Meta(ge=0, le=10_000)]
    tiers: Annotated[tuple[TierV1, ...], Meta(min_length=1, max_length=3)]


class ModelIdentityV1(Stored, frozen=True):
    name: str
    revision: str | None
    weights: Digest
    tokenizer: Digest
    depth: Positive
    hidden: Positive


class EnvironmentV1(Stored, frozen=True):
    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=1, le=4096)]
    attention: str
    matmul: str


class AnswerShapeV1(Stored, frozen=True):
    target: Count
    lengths: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=1024)]


class TermsV1(Stored, frozen=True):
    model: ModelIdentityV1
    environment: EnvironmentV1
    protocol: ProtocolV1
    subject: Digest
    utility: AnswerShapeV1


# Events


class MeasurementV1(Stored, frozen=True):
    snapshot: Digest
    hooks: Count
    weights: Count


class StampV1(Stored, frozen=True):
    binding: Digest
    tier: Count
    rng_before: Digest
    rng_after: Digest


class ReplayV1(Stored, frozen=True):
    scores: tuple[Finite, ...]
    unsteered: tuple[Finite, ...]
    reordered: tuple[Finite, ...]
    zero_differences: Count
    leads: tuple[Finite, ...]
    ending: Finite | None
    fired: tuple[Count, ...]


class RestoredV1(Stored, frozen=True, tag_field="kind", tag="restored"):
    stamp: StampV1
    original: Digest
    before: MeasurementV1
    after: MeasurementV1


class TierOpenedV1(Stored, frozen=True, tag_field="kind", tag="opened"):
    stamp: StampV1


class ProbeCallV1(Stored, frozen=True, tag_field="kind", tag="probe"):
    stamp: StampV1
    call: Literal["read", "gradient", "frame"]
    precision: PrecisionV1
    rows: Count


class TrialV1(Stored, frozen=True, tag_field="kind", tag="trial"):
    stamp: StampV1
    source: Literal["unsteered", "offered", "supplied", "finder", "final"]
    action: Digest
    before: MeasurementV1
    after: MeasurementV1
    fp32: ReplayV1
    bf16: ReplayV1


class TierClosedV1(Stored, frozen=True, tag_field="kind", tag="closed"):
    stamp: StampV1
    after: MeasurementV1


TrajectoryV1 = tuple[RestoredV1 | TierOpenedV1 | ProbeCallV1 | TrialV1 | TierClosedV1, ...]


class ReleaseV1(Stored, frozen=True):
    salt: Digest
    text: str
    continuation: str
    continuation_ids: Ids


# Entries


class VerdictV1(Stored, frozen=True):
    status: Literal["certified", "committed", "abstained", "rejected", "failed_closed"]
    reason: Annotated[str, Meta(max_length=100)] | None
    tier: Count
    action: Digest | None


class AttemptV1(Stored, frozen=True):
    study: Id
    item: Count
    number: Count


class RunEntryV1(Stored, frozen=True, tag_field="kind"):
    version: Literal[1]
    run_id: Id
    step: Count
    time: Time


class StartV1(RunEntryV1, frozen=True, tag="start"):
    terms: TermsV1
    attempt: AttemptV1 | None


class ProgressV1(RunEntryV1, frozen=True, tag="progress"):
    trajectory: Digest


class DecisionV1(RunEntryV1, frozen=True, tag="decision"):
    trajectory: Digest
    verdict: VerdictV1


class CommitV1(RunEntryV1, frozen=True, tag="commit"):
    trajectory: Digest
    verdict: VerdictV1
    release: Digest | None


class StudyEntryV1(Stored, frozen=True, tag_field="kind"):
    version: Literal[1]
    study_id: Id
    step: Count
    time: Time


class SealV1(StudyEntryV1, frozen=True, tag="seal"):
    plan: Digest
    inputs: tuple[Digest, ...]


class ObservationV1(StudyEntryV1, frozen=True, tag="observation"):
    record: Digest


class ConclusionV1(StudyEntryV1, frozen=True, tag="conclusion"):
    status: Literal["pass", "fail", "invalid"]
    reasons: tuple[str, ...]


EntryV1 = StartV1 | ProgressV1 | DecisionV1 | CommitV1 | SealV1 | ObservationV1 | ConclusionV1


class IncludedV1(Stored, frozen=True):
    index: Annotated[int, Meta(ge=0)]
    entry: bytes
    proof: Annotated[tuple[Digest, ...], Meta(max_length=64)]


class RunProofsV1(Stored, frozen=True):
    version: Literal[1]
    entries: Annotated[tuple[IncludedV1, ...], Meta(min_length=1)]


# What every kind of study stores


class PlanV1(Stored, frozen=True, tag_field="kind"):
    version: Literal[1]


class StepPlanV1(PlanV1, frozen=True):
    model: str
    cells: Annotated[int, Meta(ge=1, le=100_000)]


class InputsV1(Stored, frozen=True):
    salt: Digest
    cells: tuple[CellV1, ...]


class WorkPeriodV1(Stored, frozen=True, tag_field="kind", tag="sitting"):
    runs: Count
    seconds: Amount
    weights: tuple[tuple[Digest, Digest], ...]


class WorkerLostV1(Stored, frozen=True, tag_field="kind", tag="worker_lost"):
    items: tuple[Count, ...]


class IsolationV1(Stored, frozen=True):
    original: Digest
    before: MeasurementV1
    after: MeasurementV1
    rng_before: Digest
    rng_after: Digest
    misfired: Count


class StepV1(Stored, frozen=True, tag_field="kind", tag="step"):
    ask: bytes
    found: bytes | None
    model: ModelIdentityV1
    environment: EnvironmentV1
    passes: tuple[IsolationV1, ...]


ObservedV1 = WorkPeriodV1 | WorkerLostV1 | StepV1


class StudyTrialV1(Stored, frozen=True):
    terms: TermsV1
    fp32: ReplayV1
    bf16: ReplayV1
    size: Finite


# A daemon's requests. A run's salt is derived from these bytes, so that a retry finds its run.


class CertifyV1(CellV1, frozen=True):
    action: bytes | None
    first_proposal: bytes | None
    protocol: str | None
    least_energy: bool
    deadline: float | None


class CertifyAndCommitV1(CertifyV1, frozen=True):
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

_LIMITS = LimitsV1(
    write=0.05, prompt_energy=0.006, answer_energy=0.015, energy=0.021, cohort_energy=0.018
)
PROTOCOLS = (
    ProtocolV1(
        name="default",
        utility="emit",
        serving="bf16",
        seed=0,
        layers=None,
        limits=_LIMITS,
        gates=ThresholdsV1(margin=0.2, effect_peak=0.02, emits=0.2, permutation=1e-6),
        answer_must_end=True,
        accept_unsteered=True,
        proposals=8,
        shrink=0,
        tiers=(
            TierV1("short-solve", 32, "serving"),
            TierV1("stride", 96, "serving"),
            TierV1("random-stride", 384, "serving"),
        ),
    ),
    ProtocolV1(
        name="paper",
        utility="select",
        serving="bf16",
        seed=0,
        layers=None,
        limits=_LIMITS,
        gates=ThresholdsV1(margin=0.2, effect_peak=0.0, emits=0.2, permutation=1e-6),
        answer_must_end=True,
        accept_unsteered=False,
        proposals=1,
        shrink=0,
        tiers=(
            TierV1("pullback", 32, "serving"),
            TierV1("trust-region", 48, "serving"),
            TierV1("adam", 388, "both"),
        ),
    ),
)
