"""Format version 2: the records that differ from version 1's. See docs/log-format.md."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replaycert.wire import v1
from replaycert.wire.v1 import (
    AnswerShapeV1,
    AttemptV1,
    CommitV1,
    ConclusionV1,
    DecisionV1,
    IsolationV1,
    LimitsV1,
    ModelIdentityV1,
    ObservationV1,
    PrecisionV1,
    ProbeCallV1,
    ProgressV1,
    ProtocolV1,
    ReplayV1,
    RestoredV1,
    SealV1,
    Stored,
    TierClosedV1,
    TierOpenedV1,
    TrialV1,
    WorkerLostV1,
    WorkPeriodV1,
)

MAX_TOOLS = 512
MAX_JSON_DEPTH = 32
MAX_RULE_STRINGS = 1024
MAX_STOPS = 16
MAX_REPLY_TOKENS = 2048
RULE_BUDGETS = 4
"""Under a rule a tier has so many times its budget, since a reply has many steps to solve."""

JsonObject = dict[str, Any]
"""A user's JSON, stored as msgpack. Its keys keep their order, since templates print them."""


def require_json(value: object, depth: int = 1) -> None:
    """Raise `ValueError` unless JSON and msgpack both hold the value, and hold it alike."""
    if isinstance(value, dict | list | tuple):
        if depth > MAX_JSON_DEPTH:
            raise ValueError(f"JSON may be nested {MAX_JSON_DEPTH} deep at most")
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise ValueError("a JSON object's keys are text")
        for item in value.values() if isinstance(value, dict) else value:
            require_json(item, depth + 1)
    elif isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise ValueError("a whole number must fit in 64 bits")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("a number must be finite")
    elif value is not None and not isinstance(value, str):
        raise ValueError(f"JSON cannot hold a value of the type {type(value).__name__}")


class FunctionCallV2(Stored, frozen=True):
    name: v1.Label
    arguments: str | JsonObject

    def __post_init__(self) -> None:
        require_json(self.arguments)


class ToolCallV2(Stored, frozen=True):
    id: v1.Label | None
    type: Literal["function"]
    function: FunctionCallV2


class MessageV2(Stored, frozen=True):
    role: v1.Label
    content: str | None
    name: v1.Label | None
    tool_calls: Annotated[tuple[ToolCallV2, ...], Meta(max_length=MAX_TOOLS)] | None
    tool_call_id: v1.Label | None


class RuleV2(Stored, frozen=True):
    one_of: Annotated[tuple[str, ...], Meta(max_length=MAX_RULE_STRINGS)] | None
    regex: str | None
    json_schema: JsonObject | None
    never: Annotated[tuple[str, ...], Meta(max_length=MAX_RULE_STRINGS)]
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_REPLY_TOKENS)]
    max_energy: v1.Limit | None
    stop: Annotated[tuple[str, ...], Meta(max_length=MAX_STOPS)]
    any_text: bool

    def __post_init__(self) -> None:
        require_json(self.json_schema)


class PolicyV2(Stored, frozen=True):
    name: v1.Name
    fallback: str | None
    rule: RuleV2


class SaltedPolicyV2(Stored, frozen=True):
    salt: v1.Digest
    policy: PolicyV2


class PolicyTermsV2(Stored, frozen=True):
    name: v1.Name
    digest: v1.Digest


class CellV2(Stored, frozen=True):
    prompt: str | None
    messages: Annotated[tuple[MessageV2, ...], Meta(max_length=1000)] | None
    target: str
    candidates: tuple[str, ...]
    chat: bool
    joiner: str | None
    id: v1.Label | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None
    tools: Annotated[tuple[JsonObject, ...], Meta(max_length=MAX_TOOLS)] | None
    chat_template_kwargs: JsonObject | None
    rule: RuleV2 | None

    def __post_init__(self) -> None:
        for value in (*(self.tools or ()), self.chat_template_kwargs):
            require_json(value)


class InputsV2(Stored, frozen=True):
    salt: v1.Digest
    cells: tuple[CellV2, ...]


class CertifyV2(CellV2, frozen=True):
    action: bytes | None
    first_proposal: bytes | None
    protocol: str | None
    least_energy: bool
    deadline: float | None


class CertifyAndCommitV2(CertifyV2, frozen=True):
    more: int


class EnvironmentV2(Stored, frozen=True):
    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=0, le=4096)]
    attention: str
    matmul: str
    one_pass: bool


class SubjectV2(Stored, frozen=True):
    salt: v1.Digest
    cell: CellV2
    date: str
    prompt_ids: v1.Ids
    candidate_ids: tuple[v1.Ids, ...]
    version: Literal[2]
    joiner: str
    policy: SaltedPolicyV2 | None


class LimitsV2(LimitsV1, frozen=True):
    reply_energy: v1.Limit


class ProtocolV2(ProtocolV1, frozen=True):
    limits: LimitsV2


class RuleTermsV2(Stored, frozen=True):
    masks: v1.Label
    ends: v1.Ids
    max_tokens: v1.Positive
    max_energy: v1.Limit | None
    may_be_cut: bool


class TermsV2(Stored, frozen=True):
    model: ModelIdentityV1
    environment: EnvironmentV2
    protocol: ProtocolV2
    subject: v1.Digest
    utility: AnswerShapeV1 | None
    version: Literal[2]
    rule: RuleTermsV2 | None
    policy: PolicyTermsV2 | None


class RestoredV2(RestoredV1, frozen=True, tag="restored"):
    largest_logit: v1.Amount


EndingV2 = Literal["token", "newline", "stop", "limit", "miss"]


class ReplyFactsV2(Stored, frozen=True):
    digest: v1.Digest
    ending: EndingV2
    steered: v1.Count
    energy: v1.Finite
    largest_write: v1.Finite


class TrialV2(TrialV1, frozen=True, tag="trial"):
    reply: ReplyFactsV2 | None
    miss: v1.Digest | None


TrajectoryV2 = tuple[RestoredV2 | TierOpenedV1 | ProbeCallV1 | TrialV2 | TierClosedV1, ...]


class TokenV2(Stored, frozen=True):
    id: v1.Count
    spelling: bytes


class ReplyV2(Stored, frozen=True):
    salt: v1.Digest
    tokens: Annotated[tuple[TokenV2, ...], Meta(min_length=1, max_length=MAX_REPLY_TOKENS)]
    ending: EndingV2
    instead: tuple[TokenV2, ...]


class WritesV2(Stored, frozen=True):
    salt: v1.Digest
    action: bytes


class MissV2(Stored, frozen=True):
    salt: v1.Digest
    step: v1.Count
    precision: PrecisionV1
    rival: TokenV2
    lead: v1.Finite


class RunEntryV2(Stored, frozen=True, tag_field="kind"):
    version: Literal[2]
    run_id: v1.Id
    step: v1.Count
    time: v1.Time


class StartV2(RunEntryV2, frozen=True, tag="start"):
    terms: TermsV2
    attempt: AttemptV1 | None


class PeriodV2(Stored, frozen=True):
    since: v1.Time | None
    until: v1.Time | None


class PeriodExportV2(Stored, frozen=True):
    version: Literal[2]
    period: PeriodV2
    parts: v1.Positive


class StepV2(Stored, frozen=True, tag_field="kind", tag="step"):
    ask: bytes
    found: bytes | None
    model: ModelIdentityV1
    environment: EnvironmentV2
    passes: tuple[IsolationV1, ...]


class StudyTrialV2(Stored, frozen=True):
    terms: TermsV2
    fp32: ReplayV1
    bf16: ReplayV1
    size: v1.Finite


def plan(record: Any, **retyped: Any) -> Any:
    """A study's plan: that of version 1, and then the revision that it was sealed with.

    A field that is `retyped` keeps its place.
    """
    return renumbered(record, *retyped.items(), ("revision", str | None))


def renumbered(record: Any, *added: tuple[str, Any]) -> Any:
    """A record of version 1 that differs only in its `version`, and in any fields added."""
    config = record.__struct_config__
    fields = [("version", Literal[2]), *added]
    return msgspec.defstruct(record.__name__, fields, bases=(record,), frozen=True, tag=config.tag)


EntryV2: Any = (
    StartV2
    | renumbered(ProgressV1)
    | renumbered(DecisionV1)
    | renumbered(CommitV1)
    | renumbered(SealV1)
    | renumbered(ObservationV1)
    | renumbered(ConclusionV1, ("status", Literal["pass", "fail", "invalid", "fitted"]))
)
ObservedV2 = WorkPeriodV1 | WorkerLostV1 | StepV2
