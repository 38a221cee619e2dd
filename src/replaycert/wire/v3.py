"""Format version 3: the records that differ from version 2's. See docs/log-format.md.

Only entries are public. Every blob is private, and holds or begins with a salt.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from replaycert.wire import v1, v2
from replaycert.wire.v1 import Stored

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


Bans = Annotated[tuple[str, ...], Meta(max_length=MAX_BANS)]


class Parameters(Stored, frozen=True):
    before_key: str
    after_key: str
    after_value: str


class CallFormat(Stored, frozen=True):
    marker: str
    needs_marker: bool
    first: str
    after_name: str
    between: str | None
    last: str
    parameters: Parameters | None


class Calls(Stored, frozen=True):
    tools: v2.JsonObject
    required: bool
    format: CallFormat

    def __post_init__(self) -> None:
        v2.require_json(self.tools)


class Rule(v2.Rule, frozen=True):
    never: Bans
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_REPLY_TOKENS)]
    never_words: Bans
    max_push: v1.Amount | None
    calls: Calls | None
    never_patterns: Annotated[tuple[str, ...], Meta(max_length=MAX_PATTERNS)]
    allow: Annotated[tuple[str, ...], Meta(max_length=v2.MAX_RULE_STRINGS)]


MAX_TOPICS = 64


class Head(Stored, frozen=True):
    weights: v1.Digest
    tokenizer: v1.Digest
    block: v1.Count
    direction: bytes
    centre: v1.Finite
    threshold: v1.Amount


class Topic(Stored, frozen=True):
    name: v1.Name
    fallback: str | None
    head: Head


class Policy(v2.Policy, frozen=True):
    rule: Rule
    system: str | None
    append: str | None
    topics: Annotated[tuple[Topic, ...], Meta(max_length=MAX_TOPICS)]


class SaltedPolicy(v2.SaltedPolicy, frozen=True):
    policy: Policy


MAX_TOP_LOGPROBS = 20
Temperature = Annotated[float, Meta(ge=0, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Sampling(Stored, frozen=True):
    temperature: Temperature
    top_k: v1.Count
    top_p: Annotated[float, Meta(gt=0, le=1)]
    min_p: v1.Share
    presence_penalty: Penalty
    frequency_penalty: Penalty
    repetition_penalty: RepetitionPenalty
    seed: Seed | None
    choice: v1.Count
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class Message(v2.Message, frozen=True):
    reasoning_content: str | None


class Cell(v2.Cell, frozen=True):
    messages: Annotated[tuple[Message, ...], Meta(max_length=1000)] | None
    rule: Rule | None
    sampling: Sampling | None


class Inputs(v2.Inputs, frozen=True):
    cells: tuple[Cell, ...]


Layers = Annotated[tuple[v1.Count, ...], Meta(min_length=1, max_length=MAX_PORTS)]


def rule_layers(depth: int) -> tuple[int, ...]:
    """What a protocol with no `layers` means under a rule: a target's, and the last blocks."""
    return tuple(sorted({*v1.default_layers(depth), *range(depth)[-LATE_PORTS:]}))


class Protocol(v2.Protocol, frozen=True):
    layers: Layers | None  # type: ignore[assignment]


Tag = Annotated[str, Meta(min_length=1, max_length=64)]


class Thought(Stored, frozen=True):
    opening: Tag
    closing: Tag
    is_open: bool


Delivery = Literal["outcome", "message", "stream"]


class Sent(Stored, frozen=True):
    body: v1.Digest
    delivery: Delivery


Subject = renumbered(
    v2.Subject,
    cell=Cell,
    policy=SaltedPolicy | None,
    begun_json=str,
    thought=Thought | None,
    sent=Sent | None,
)


class RuleTerms(v2.RuleTerms, frozen=True):
    max_push: v1.Amount
    thinks: bool


Terms = renumbered(v2.Terms, protocol=Protocol, rule=RuleTerms | None)


class StudyTrial(v2.StudyTrial, frozen=True):
    terms: Terms  # type: ignore[valid-type]


class Restored(v2.Restored, frozen=True, tag="restored"):
    software: v1.Label


Ending = Literal["token", "newline", "stop", "limit", "miss", "open"]
Source = Literal["unsteered", "offered", "supplied", "finder", "decoded", "segment", "final"]


Push = Annotated[float, Meta(ge=0)]
"""It may be infinite."""


class Dropped(Stored, frozen=True):
    step: v1.Count
    tokens: Annotated[tuple[v2.Token, ...], Meta(min_length=1)]


class Alternative(Stored, frozen=True):
    token: v2.Token
    logprob: float


class Reply(v2.Reply, frozen=True):
    tokens: Annotated[tuple[v2.Token, ...], Meta(min_length=1, max_length=MAX_REPLY_TOKENS)]
    ending: Ending  # type: ignore[assignment]
    version: Literal[3]
    pushes: tuple[Push, ...]
    needed_push: Push
    carried_push: Push | None
    dropped: tuple[Dropped, ...]
    logprobs: tuple[float, ...]
    alternatives: tuple[tuple[Alternative, ...], ...]


class ReplyFacts(v2.ReplyFacts, frozen=True):
    ending: Ending  # type: ignore[assignment]
    push: Push


class Trial(v2.Trial, frozen=True, tag="trial"):
    source: Source  # type: ignore[assignment]
    reply: ReplyFacts | None
    borrowed: v1.Count
    repeated: v1.Replay | None
    repeated_reply: v1.Digest | None


class Admitted(Stored, frozen=True, tag_field="kind", tag="admitted"):
    stamp: v1.Stamp
    after: v1.Measurement
    steps: v1.Count


class Screened(Stored, frozen=True, tag_field="kind", tag="screened"):
    stamp: v1.Stamp
    after: v1.Measurement
    fp32: tuple[v1.Finite, ...]
    bf16: tuple[v1.Finite, ...]


Trajectory = tuple[
    Restored | Screened | v1.TierOpened | v1.ProbeCall | Trial | Admitted | v1.TierClosed, ...
]


class TrialSummary(Stored, frozen=True):
    source: Source
    tier: v1.Count
    fp32: dict[v1.Name, bool]
    bf16: dict[v1.Name, bool]
    steered: v1.Count | None
    energy: v1.Finite | None


class Heading(Stored, frozen=True):
    kind: v1.Name
    model: str
    cells: v1.Count


Hashes = Annotated[tuple[v1.Digest, ...], Meta(max_length=64)]
Index = Annotated[int, Meta(ge=0)]


class Stretch(Stored, frozen=True):
    first: Index
    end: Index
    before: Hashes
    after: Hashes


class PeriodExport(Stored, frozen=True):
    version: Literal[3]
    period: v2.Period
    parts: v1.Count
    stretch: Stretch


TokenName = Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}\\Z")]


class TokenTerms(Stored, frozen=True):
    name: TokenName
    id: v1.Id


class SaltedRequest(Stored, frozen=True):
    kind: Literal["body", "cell"]
    salt: v1.Digest
    digest: v1.Digest


class NamedPolicy(Stored, frozen=True):
    name: str | None
    digest: v1.Digest


class GivenCall(Stored, frozen=True):
    name: str
    arguments: str


class GivenReply(Stored, frozen=True):
    reasoning: str
    content: str
    calls: tuple[GivenCall, ...]
    ending: Ending | None
    continuation: str
    appended: str | None
    fallback: str | None


class Statement(Stored, frozen=True):
    salt: v1.Digest
    model: v1.ModelIdentity
    policy: NamedPolicy | None
    request: SaltedRequest | None
    reply: GivenReply


Summaries = tuple[TrialSummary, ...]


class Segment(v1.Progress, frozen=True, tag="segment"):
    version: Literal[3]  # type: ignore[assignment]
    trials: Summaries
    release: v1.Digest


class LogEntry(Stored, frozen=True, tag_field="kind"):
    version: Literal[3]
    step: v1.Count
    time: v1.Time


class Restore(LogEntry, frozen=True, tag="restore"):
    lost_size: Annotated[int, Meta(ge=1)]
    lost_root: v1.Digest


class Rotation(LogEntry, frozen=True, tag="rotation"):
    old: v1.Label
    new: v1.Label


class Erasure(LogEntry, frozen=True, tag="erasure"):
    runs: Annotated[tuple[v1.Id, ...], Meta(min_length=1)]


Entry: Any = (
    renumbered(v2.Start, terms=Terms, token=TokenTerms | None)
    | renumbered(v1.Progress, trials=Summaries)
    | Segment
    | renumbered(
        v1.Decision, trajectory=v1.Digest | None, trials=Summaries, statement=v1.Digest | None
    )
    | renumbered(v1.Commit, statement=v1.Digest | None)
    | renumbered(v1.Seal, heading=Heading)
    | renumbered(v1.Observation)
    | renumbered(v1.Conclusion, status=Literal["pass", "fail", "invalid", "fitted", "measured"])
    | Restore
    | Rotation
    | Erasure
)
