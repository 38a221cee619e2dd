"""Format version 2: the records that differ from version 1's. See docs/log-format.md."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replaycert.wire import v1
from replaycert.wire.v1 import Stored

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


class FunctionCall(Stored, frozen=True):
    name: v1.Label
    arguments: str | JsonObject

    def __post_init__(self) -> None:
        require_json(self.arguments)


class ToolCall(Stored, frozen=True):
    id: v1.Label | None
    type: Literal["function"]
    function: FunctionCall


class Message(Stored, frozen=True):
    role: v1.Label
    content: str | None
    name: v1.Label | None
    tool_calls: Annotated[tuple[ToolCall, ...], Meta(max_length=MAX_TOOLS)] | None
    tool_call_id: v1.Label | None


class Rule(Stored, frozen=True):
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


class Policy(Stored, frozen=True):
    name: v1.Name
    fallback: str | None
    rule: Rule


class SaltedPolicy(Stored, frozen=True):
    salt: v1.Digest
    policy: Policy


class PolicyTerms(Stored, frozen=True):
    name: v1.Name
    digest: v1.Digest


class Cell(Stored, frozen=True):
    prompt: str | None
    messages: Annotated[tuple[Message, ...], Meta(max_length=1000)] | None
    target: str
    candidates: tuple[str, ...]
    chat: bool
    joiner: str | None
    id: v1.Label | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None
    tools: Annotated[tuple[JsonObject, ...], Meta(max_length=MAX_TOOLS)] | None
    chat_template_kwargs: JsonObject | None
    rule: Rule | None

    def __post_init__(self) -> None:
        for value in (*(self.tools or ()), self.chat_template_kwargs):
            require_json(value)


class Inputs(Stored, frozen=True):
    salt: v1.Digest
    cells: tuple[Cell, ...]


class Certify(Cell, frozen=True):
    action: bytes | None
    first_proposal: bytes | None
    protocol: str | None
    least_energy: bool
    deadline: float | None


class CertifyAndCommit(Certify, frozen=True):
    more: int


class Environment(Stored, frozen=True):
    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=0, le=4096)]
    attention: str
    matmul: str
    one_pass: bool


class Subject(Stored, frozen=True):
    salt: v1.Digest
    cell: Cell
    date: str
    prompt_ids: v1.Ids
    candidate_ids: tuple[v1.Ids, ...]
    version: Literal[2]
    joiner: str
    policy: SaltedPolicy | None


class Limits(v1.Limits, frozen=True):
    reply_energy: v1.Limit


class Protocol(v1.Protocol, frozen=True):
    limits: Limits


class RuleTerms(Stored, frozen=True):
    masks: v1.Label
    ends: v1.Ids
    max_tokens: v1.Positive
    max_energy: v1.Limit | None
    may_be_cut: bool


class Terms(Stored, frozen=True):
    model: v1.ModelIdentity
    environment: Environment
    protocol: Protocol
    subject: v1.Digest
    utility: v1.AnswerShape | None
    version: Literal[2]
    rule: RuleTerms | None
    policy: PolicyTerms | None


class Restored(v1.Restored, frozen=True, tag="restored"):
    largest_logit: v1.Amount


Ending = Literal["token", "newline", "stop", "limit", "miss"]


class ReplyFacts(Stored, frozen=True):
    digest: v1.Digest
    ending: Ending
    steered: v1.Count
    energy: v1.Finite
    largest_write: v1.Finite


class Trial(v1.Trial, frozen=True, tag="trial"):
    reply: ReplyFacts | None
    miss: v1.Digest | None


Trajectory = tuple[Restored | v1.TierOpened | v1.ProbeCall | Trial | v1.TierClosed, ...]


class Token(Stored, frozen=True):
    id: v1.Count
    spelling: bytes


class Reply(Stored, frozen=True):
    salt: v1.Digest
    tokens: Annotated[tuple[Token, ...], Meta(min_length=1, max_length=MAX_REPLY_TOKENS)]
    ending: Ending
    instead: tuple[Token, ...]


class Writes(Stored, frozen=True):
    salt: v1.Digest
    action: bytes


class Miss(Stored, frozen=True):
    salt: v1.Digest
    step: v1.Count
    precision: v1.Precision
    rival: Token
    lead: v1.Finite


class RunEntry(Stored, frozen=True, tag_field="kind"):
    version: Literal[2]
    run_id: v1.Id
    step: v1.Count
    time: v1.Time


class Start(RunEntry, frozen=True, tag="start"):
    terms: Terms
    attempt: v1.Attempt | None


class Period(Stored, frozen=True):
    since: v1.Time | None
    until: v1.Time | None


class PeriodExport(Stored, frozen=True):
    version: Literal[2]
    period: Period
    parts: v1.Positive


class Step(Stored, frozen=True, tag_field="kind", tag="step"):
    ask: bytes
    found: bytes | None
    model: v1.ModelIdentity
    environment: Environment
    passes: tuple[v1.Isolation, ...]


class StudyTrial(Stored, frozen=True):
    terms: Terms
    fp32: v1.Replay
    bf16: v1.Replay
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


Entry: Any = (
    Start
    | renumbered(v1.Progress)
    | renumbered(v1.Decision)
    | renumbered(v1.Commit)
    | renumbered(v1.Seal)
    | renumbered(v1.Observation)
    | renumbered(v1.Conclusion, ("status", Literal["pass", "fail", "invalid", "fitted"]))
)
Observed = v1.WorkPeriod | v1.WorkerLost | Step
