"""Format version 3: the records that differ from version 2's. See docs/log-format.md.

It is released, so none of its bytes may change. Only entries are public. Every blob is private, and
holds or begins with a salt.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replaycert.wire import v1, v2
from replaycert.wire.v1 import (
    CommitV1,
    ConclusionV1,
    DecisionV1,
    MeasurementV1,
    ModelIdentityV1,
    ObservationV1,
    ProbeCallV1,
    ProgressV1,
    ReplayV1,
    SealV1,
    StampV1,
    Stored,
    TierClosedV1,
    TierOpenedV1,
)
from replaycert.wire.v2 import (
    CellV2,
    InputsV2,
    MessageV2,
    PeriodV2,
    PolicyV2,
    ProtocolV2,
    ReplyFactsV2,
    ReplyV2,
    RestoredV2,
    RuleTermsV2,
    RuleV2,
    SaltedPolicyV2,
    StartV2,
    StudyTrialV2,
    SubjectV2,
    TermsV2,
    TokenV2,
    TrialV2,
)

MAX_BANS = 100_000
MAX_PATTERNS = 64
MAX_REPLY_TOKENS = 2**20
ENERGY_TOKENS = 256
"""A longer reply may have `reply_energy` for each so many of its tokens."""
MAX_PORTS = 256
LATE_PORTS = 3
MOST_UNDONE = 16
"""Going back for bans may undo so many writes, and one more for each step of the reply."""
SALT_BYTES = 32
"""So many stand before the record in a trajectory, a plan and an observation."""


def renumbered(record: Any, **added: Any) -> Any:
    """An earlier record that differs only in its `version`, and in any fields added or retyped."""
    config = record.__struct_config__
    fields = [("version", Literal[3]), *added.items()]
    return msgspec.defstruct(record.__name__, fields, bases=(record,), frozen=True, tag=config.tag)


BansV3 = Annotated[tuple[str, ...], Meta(max_length=MAX_BANS)]


class ParametersV3(Stored, frozen=True):
    before_key: str
    after_key: str
    after_value: str


class CallFormatV3(Stored, frozen=True):
    marker: str
    needs_marker: bool
    first: str
    after_name: str
    between: str | None
    last: str
    parameters: ParametersV3 | None


class CallsV3(Stored, frozen=True):
    tools: v2.JsonObject
    required: bool
    format: CallFormatV3

    def __post_init__(self) -> None:
        v2.require_json(self.tools)


class RuleV3(RuleV2, frozen=True):
    never: BansV3
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_REPLY_TOKENS)]
    never_words: BansV3
    max_push: v1.Amount | None
    calls: CallsV3 | None
    never_patterns: Annotated[tuple[str, ...], Meta(max_length=MAX_PATTERNS)]
    allow: Annotated[tuple[str, ...], Meta(max_length=v2.MAX_RULE_STRINGS)]


MAX_TOPICS = 64


class HeadV3(Stored, frozen=True):
    weights: v1.Digest
    tokenizer: v1.Digest
    block: v1.Count
    direction: bytes
    centre: v1.Finite
    threshold: v1.Amount


class TopicV3(Stored, frozen=True):
    name: v1.Name
    fallback: str | None
    head: HeadV3


class PolicyV3(PolicyV2, frozen=True):
    rule: RuleV3
    system: str | None
    append: str | None
    topics: Annotated[tuple[TopicV3, ...], Meta(max_length=MAX_TOPICS)]


class SaltedPolicyV3(SaltedPolicyV2, frozen=True):
    policy: PolicyV3


MAX_TOP_LOGPROBS = 20
Temperature = Annotated[float, Meta(ge=0, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
SamplingSeed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class SamplingV3(Stored, frozen=True):
    temperature: Temperature
    top_k: v1.Count
    top_p: Annotated[float, Meta(gt=0, le=1)]
    min_p: v1.Share
    presence_penalty: Penalty
    frequency_penalty: Penalty
    repetition_penalty: RepetitionPenalty
    seed: SamplingSeed | None
    choice: v1.Count
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class MessageV3(MessageV2, frozen=True):
    reasoning_content: str | None


class CellV3(CellV2, frozen=True):
    messages: Annotated[tuple[MessageV3, ...], Meta(max_length=1000)] | None
    rule: RuleV3 | None
    sampling: SamplingV3 | None
    subject: str | None


class InputsV3(InputsV2, frozen=True):
    cells: tuple[CellV3, ...]


LayersV3 = Annotated[tuple[v1.Count, ...], Meta(min_length=1, max_length=MAX_PORTS)]


def rule_layers(depth: int) -> tuple[int, ...]:
    """What a protocol with no `layers` means under a rule: a target's, and the last blocks."""
    return tuple(sorted({*v1.default_layers(depth), *range(depth)[-LATE_PORTS:]}))


MAX_CONDITIONS = 32
MAX_PARAMETERS_LENGTH = 4096
OWN_NAME = "[A-Za-z0-9][A-Za-z0-9 ._-]{0,63}"
OWN_NAME_IN_WORDS = "A name is 1 to 64 ASCII letters, digits, spaces, dots, dashes or underscores"
CustomName = Annotated[str, Meta(pattern=f"^custom:{OWN_NAME}\\Z")]
JsonText = Annotated[str, Meta(max_length=MAX_PARAMETERS_LENGTH, pattern="^[ -~]*\\Z")]


class CustomUtilityV3(Stored, frozen=True):
    name: CustomName
    extends: Literal["select", "emit"] | None
    parameters: JsonText


UtilityV3 = Literal["select", "emit"] | CustomUtilityV3


class LeastLeadV3(Stored, frozen=True):
    name: CustomName
    lead: v1.Finite | None
    threshold: v1.Finite


class ReplayV3(ReplayV1, frozen=True):
    conditions: Annotated[tuple[LeastLeadV3, ...], Meta(max_length=MAX_CONDITIONS)]


Position = Literal["subject", "last", "answer"]
PositionsV3 = Annotated[tuple[Position, ...], Meta(min_length=1, max_length=3)]
PHASE_STEPS: dict[Position, tuple[int, ...]] = {"subject": (0,), "last": (0,), "answer": (1, 2)}
"""In the order of an action's phases: for each, the first step of the answer that it reaches."""


class ProtocolV3(ProtocolV2, frozen=True):
    utility: UtilityV3  # type: ignore[assignment]
    layers: LayersV3 | None  # type: ignore[assignment]
    positions: PositionsV3


Tag = Annotated[str, Meta(min_length=1, max_length=64)]


class ThoughtV3(Stored, frozen=True):
    opening: Tag
    closing: Tag
    is_open: bool


Delivery = Literal["outcome", "message", "stream"]


class SentV3(Stored, frozen=True):
    body: v1.Digest
    delivery: Delivery


SubjectV3 = renumbered(
    SubjectV2,
    cell=CellV3,
    policy=SaltedPolicyV3 | None,
    begun_json=str,
    thought=ThoughtV3 | None,
    sent=SentV3 | None,
    subject_token=v1.Count | None,
)


class RuleTermsV3(RuleTermsV2, frozen=True):
    max_push: v1.Amount
    thinks: bool


TermsV3 = renumbered(
    TermsV2, protocol=ProtocolV3, rule=RuleTermsV3 | None, subject_token=v1.Count | None
)


class StudyTrialV3(StudyTrialV2, frozen=True):
    terms: TermsV3  # type: ignore[valid-type]
    fp32: ReplayV3
    bf16: ReplayV3


class RestoredV3(RestoredV2, frozen=True, tag="restored"):
    software: v1.Label


EndingV3 = Literal["token", "newline", "stop", "limit", "miss", "open"]
SourceV3 = Literal["unsteered", "offered", "supplied", "finder", "decoded", "segment", "final"]


Push = Annotated[float, Meta(ge=0)]
"""It may be infinite."""


class DroppedV3(Stored, frozen=True):
    step: v1.Count
    tokens: Annotated[tuple[TokenV2, ...], Meta(min_length=1)]


class AlternativeV3(Stored, frozen=True):
    token: TokenV2
    logprob: float


class ReplyV3(ReplyV2, frozen=True):
    tokens: Annotated[tuple[TokenV2, ...], Meta(min_length=1, max_length=MAX_REPLY_TOKENS)]
    ending: EndingV3  # type: ignore[assignment]
    version: Literal[3]
    pushes: tuple[Push, ...]
    needed_push: Push
    carried_push: Push | None
    dropped: tuple[DroppedV3, ...]
    logprobs: tuple[float, ...]
    alternatives: tuple[tuple[AlternativeV3, ...], ...]


class ReplyFactsV3(ReplyFactsV2, frozen=True):
    ending: EndingV3  # type: ignore[assignment]
    push: Push


class TrialV3(TrialV2, frozen=True, tag="trial"):
    source: SourceV3  # type: ignore[assignment]
    fp32: ReplayV3
    bf16: ReplayV3
    reply: ReplyFactsV3 | None
    borrowed: v1.Count
    repeated: ReplayV3 | None
    repeated_reply: v1.Digest | None


class AdmittedV3(Stored, frozen=True, tag_field="kind", tag="admitted"):
    stamp: StampV1
    after: MeasurementV1
    steps: v1.Count


class ScreenedV3(Stored, frozen=True, tag_field="kind", tag="screened"):
    stamp: StampV1
    after: MeasurementV1
    fp32: tuple[v1.Finite, ...]
    bf16: tuple[v1.Finite, ...]


TrajectoryV3 = tuple[
    RestoredV3 | ScreenedV3 | TierOpenedV1 | ProbeCallV1 | TrialV3 | AdmittedV3 | TierClosedV1, ...
]


class TrialSummaryV3(Stored, frozen=True):
    source: SourceV3
    tier: v1.Count
    fp32: dict[v1.Name, bool]
    bf16: dict[v1.Name, bool]
    steered: v1.Count | None
    energy: v1.Finite | None


class HeadingV3(Stored, frozen=True):
    kind: v1.Name
    model: str
    cells: v1.Count


Hashes = Annotated[tuple[v1.Digest, ...], Meta(max_length=64)]
Index = Annotated[int, Meta(ge=0)]


class StretchV3(Stored, frozen=True):
    first: Index
    end: Index
    before: Hashes
    after: Hashes


class PeriodExportV3(Stored, frozen=True):
    version: Literal[3]
    period: PeriodV2
    parts: v1.Count
    stretch: StretchV3


TokenName = Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}\\Z")]


class TokenTermsV3(Stored, frozen=True):
    name: TokenName
    id: v1.Id


class SaltedRequestV3(Stored, frozen=True):
    kind: Literal["body", "cell"]
    salt: v1.Digest
    digest: v1.Digest


class NamedPolicyV3(Stored, frozen=True):
    name: str | None
    digest: v1.Digest


class NamedProtocolV3(Stored, frozen=True):
    digest: v1.Digest
    utility: UtilityV3


class GivenCallV3(Stored, frozen=True):
    name: str
    arguments: str


class GivenReplyV3(Stored, frozen=True):
    reasoning: str
    content: str
    calls: tuple[GivenCallV3, ...]
    ending: EndingV3 | None
    continuation: str
    appended: str | None
    fallback: str | None


class StatementV3(Stored, frozen=True):
    salt: v1.Digest
    model: ModelIdentityV1
    protocol: NamedProtocolV3
    policy: NamedPolicyV3 | None
    request: SaltedRequestV3 | None
    reply: GivenReplyV3


SummariesV3 = tuple[TrialSummaryV3, ...]


class SegmentV3(ProgressV1, frozen=True, tag="segment"):
    version: Literal[3]  # type: ignore[assignment]
    trials: SummariesV3
    release: v1.Digest


class LogEntryV3(Stored, frozen=True, tag_field="kind"):
    version: Literal[3]
    step: v1.Count
    time: v1.Time


class RestoreV3(LogEntryV3, frozen=True, tag="restore"):
    lost_size: Annotated[int, Meta(ge=1)]
    lost_root: v1.Digest


class RotationV3(LogEntryV3, frozen=True, tag="rotation"):
    old: v1.Label
    new: v1.Label


class ErasureV3(LogEntryV3, frozen=True, tag="erasure"):
    runs: Annotated[tuple[v1.Id, ...], Meta(min_length=1)]


EntryV3: Any = (
    renumbered(StartV2, terms=TermsV3, token=TokenTermsV3 | None)
    | renumbered(ProgressV1, trials=SummariesV3)
    | SegmentV3
    | renumbered(
        DecisionV1, trajectory=v1.Digest | None, trials=SummariesV3, statement=v1.Digest | None
    )
    | renumbered(CommitV1, statement=v1.Digest | None)
    | renumbered(SealV1, heading=HeadingV3)
    | renumbered(ObservationV1)
    | renumbered(ConclusionV1, status=Literal["pass", "fail", "invalid", "fitted", "measured"])
    | RestoreV3
    | RotationV3
    | ErasureV3
)
