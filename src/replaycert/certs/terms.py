"""What a run is about: the model, the environment, the private subject and the public terms."""

from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from replaycert.abi.abi import Abi, Positions
from replaycert.abi.action import Action
from replaycert.certs.cell import Cell
from replaycert.certs.obey import Obey, RuleTerms
from replaycert.certs.protocol import Protocol
from replaycert.certs.reply import Reply, Writes
from replaycert.certs.sent import Sent
from replaycert.certs.utility import AnswerShape, Utility
from replaycert.errors import BadInput
from replaycert.rules.form_scope import FormScope
from replaycert.rules.policy import Policy
from replaycert.rules.reasoning import ReasoningTags, ReplyParts
from replaycert.rules.rule import Rule
from replaycert.rules.topic import Topic
from replaycert.rules.validator import has_call
from replaycert.wire import v2
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record, digest
from replaycert.wire.v1 import Count, Digest, Ids, Name, Positive, SubjectV1, TermsV1
from replaycert.wire.v2 import PolicyV2, SaltedPolicyV2, SubjectV2, TermsV2
from replaycert.wire.v3 import PolicyV3, SaltedPolicyV3, SubjectV3, TermsV3


class ModelIdentity(Record, frozen=True):
    name: str
    """A hub name or a folder. Only the digests identify the model."""
    revision: str | None
    weights: Digest
    tokenizer: Digest
    depth: Positive
    hidden: Positive

    def differences(self, other: "ModelIdentity") -> list[str]:
        parts = [p for p in ("weights", "tokenizer") if getattr(self, p) != getattr(other, p)]
        at = f" at the revision {self.revision}" if self.revision else ""
        return [f"the {part} digest is not that of {self.name}{at}" for part in parts]

    def revision_for(self, name: str, asked: str | None) -> str | None:
        """Where to look for this model under `name`: as asked, or at the logged revision."""
        return asked or (self.revision if name == self.name else None)


class Environment(Record, frozen=True):
    """Whatever, besides the state and the action, can change a bit of a replay."""

    torch: str
    transformers: str
    device: str
    cpu: str
    threads: Annotated[int, Meta(ge=0, le=4096)]
    """A portable run names no machine and no library: this is 0, and those fields are empty."""
    attention: str
    matmul: str
    one_pass: bool = False
    """Whether the pass that scores the list also stands for decoding the target."""

    def __post_init__(self) -> None:
        if self.one_pass and not self.is_portable:
            raise ValueError("one pass stands for decoding only in a portable run")

    @property
    def is_portable(self) -> bool:
        return self.threads == 0

    @property
    def arithmetic(self) -> "Environment":
        """All that its bits rest on. A portable run of format version 2 also names libraries."""
        return replace(self, torch="", transformers="") if self.is_portable else self

    def differences(self, other: "Environment") -> list[str]:
        ours, theirs = msgspec.structs.asdict(self), msgspec.structs.asdict(other)
        return [f"{k} was {ours[k]!r} and is {theirs[k]!r}" for k in ours if ours[k] != theirs[k]]


class PolicyTerms(Record, frozen=True):
    """What is public of the policy that a run is held to."""

    name: Name
    digest: Digest


class SaltedPolicy(Record, frozen=True):
    """Its salt is the same throughout one log, so that its digest finds all its runs there."""

    salt: Digest
    policy: Policy

    @property
    def terms(self) -> PolicyTerms:
        return PolicyTerms(self.policy.name, digest("policy", POLICY.write_oldest(self)))


class Subject(Record, frozen=True):
    """A cell and its token ids. The salt keeps a guess from being tested against any digest."""

    salt: Digest
    cell: Cell
    date: str
    """What a chat template is told the time is, in ISO 8601, so that the ids can be rederived."""
    prompt_ids: Ids
    candidate_ids: tuple[Ids, ...]
    version: int = 1
    """The format that its run is stored in."""
    joiner: str = ""
    """Under a rule, the text that the reply follows and that is no part of it."""
    policy: SaltedPolicy | None = None
    begun_json: str = ""
    """The end of the caller's begun message. The schema holds for it, the joiner and the reply."""
    reasoning_tags: ReasoningTags | None = msgspec.field(default=None, name="thought")
    """If the model may think before it answers."""
    sent: Sent | None = None
    """If a daemon was asked for the run."""
    subject_token: int | None = None
    """If the cell names a `subject`, the index of its last token in `prompt_ids`."""

    @property
    def blob(self) -> bytes:
        return SUBJECT.write(self, self.version)

    @property
    def digest(self) -> bytes:
        return digest("subject", self.blob)

    @property
    def shape(self) -> AnswerShape | None:
        """None under a rule."""
        if self.cell.rule is not None:
            return None
        return AnswerShape(self.cell.target_index, tuple(map(len, self.candidate_ids)))

    @property
    def rule(self) -> Rule:
        if self.cell.rule is None:
            raise BadInput("this needs a cell with a rule, and not a target")
        return self.cell.rule

    @property
    def topics(self) -> tuple[Topic, ...]:
        return self.policy.policy.topics if self.policy else ()

    @property
    def form_scope(self) -> FormScope:
        return FormScope(self.joiner.encode(), self.begun_json.encode(), self.reasoning_tags)

    @property
    def rows(self) -> int:
        """How many distinct prefixes the candidates have, and so how many rows a pass takes."""
        prefixes: dict[tuple[int, int], int] = {}
        for ids in self.candidate_ids:
            row = -1
            for token in ids[:-1]:
                row = prefixes.setdefault((row, token), len(prefixes))
        return len(prefixes) + 1

    @property
    def trial_rows(self) -> int:
        """The most that a pass takes: those, and the prompt's from a named subject on."""
        if self.subject_token is None:
            return self.rows
        return self.rows + len(self.prompt_ids) - 1 - self.subject_token

    @property
    def target(self) -> str:
        return self.cell.stripped_target

    @property
    def target_ids(self) -> Ids:
        return self.candidate_ids[self.cell.target_index]

    def utility(self, protocol: Protocol) -> Utility:
        return Utility.of(protocol, self.shape)

    def token_written_under(self, protocol: Protocol) -> int | None:
        return written_subject_token(protocol.positions, self.subject_token, self.prompt_ids)

    def name_of(self, action: Action) -> bytes:
        """What a trial calls it. Unsalted, it could confirm a guess at the prompt."""
        return Writes.name_of(action, self.salt)

    def text_of(self, reply: Reply) -> str:
        """With any reasoning. Where any text will do, bytes that are not UTF-8 become U+FFFD."""
        errors = "replace" if self.rule.any_text or self.reasoning_tags else "strict"
        return reply.text(self._joiner_of(reply), self.rule.stop, errors, self.reasoning_tags)

    def said_by(self, reply: Reply) -> bytes:
        """The bytes of its joiner and its text, as its tokens spell them."""
        return reply.said(self._joiner_of(reply), self.rule.stop, self.reasoning_tags)

    def parts_of(self, text: str) -> ReplyParts:
        return self.reasoning_tags.split(text) if self.reasoning_tags else ReplyParts("", text)

    def appended_to(self, answer: str) -> str | None:
        """The policy's text that follows this released answer, unless that is a form or a call."""
        rule = self.cell.rule
        if self.policy is None or self.policy.policy.append is None:
            return None
        if rule and (rule.form or has_call(rule, answer)):
            return None
        return self.policy.policy.appended_to(answer)

    @property
    def is_planned(self) -> bool:
        """Whether a string of `one_of` is chosen whole, and not token by token."""
        sampling = self.cell.sampling
        is_greedy = sampling is None or sampling.is_greedy
        return self.rule.one_of is not None and self.reasoning_tags is None and is_greedy

    def is_thinking(self, reply: Reply) -> bool:
        """Whether it has come no further than its reasoning."""
        return self.reasoning_tags is not None and self.reasoning_tags.is_open_after(
            self.said_by(reply)
        )

    @property
    def form_before(self) -> str:
        """What the form reads before the answer."""
        return self.begun_json and self.begun_json + self.joiner

    def text_before(self, reply: Reply) -> str:
        """The caller's part of the assistant's message, in which a banned string may begin."""
        begun = self.cell.begun
        return "" if begun is None else begun + self._joiner_of(reply)

    def _joiner_of(self, reply: Reply) -> str:
        is_forced = self.cell.forces_joiner or self.version < 3
        return self.joiner if is_forced else reply.joiner_said(self.joiner)


class Terms(Record, frozen=True):
    """The state, Utility and protocol of a run. Every event carries their digest."""

    model: ModelIdentity
    environment: Environment
    protocol: Protocol
    subject: Digest
    shape: AnswerShape | None = msgspec.field(name="utility")
    version: int = 1
    rule: RuleTerms | None = None
    """A run has this or a `shape`."""
    policy: PolicyTerms | None = None
    subject_token: Count | None = None
    """If the protocol writes to the cell's `subject`, the index of that token in the prompt."""

    @property
    def binding(self) -> bytes:
        return digest("binding", TERMS.write(self, self.version))

    @property
    def abi(self) -> Abi:
        """Before format version 3, a rule had a target's ports."""
        for_rule = self.rule is not None and self.version >= 3
        return self.protocol.abi(self.model.depth, self.model.hidden, for_rule)

    @property
    def utility(self) -> Utility:
        return Utility.of(self.protocol, self.shape)

    @property
    def obey(self) -> Obey | None:
        """The Utility of a run under a rule."""
        return None if self.rule is None else Obey(self.protocol, self.rule)

    def budget(self, tier: int) -> int:
        """The updates of a tier, counted from 1, without those for shrinking."""
        budget = self.protocol.tiers[tier - 1].budget
        return budget if self.rule is None else budget * v2.RULE_BUDGETS


def written_subject_token(positions: Positions, token: int | None, prompt_ids: Ids) -> int | None:
    """`token`, if these positions write to it. They are refused if they cannot."""
    if "subject" not in positions:
        return None
    if token is None:
        raise BadInput(
            "the `positions` write to a subject, and the cell names none. Give `subject` "
            "(--subject, or for a file --column subject=NAME)"
        )
    if "last" in positions and token == len(prompt_ids) - 1:
        raise BadInput(
            "the `subject` ends the prompt, so `subject` and `last` are one token. Take one of "
            "them out of `positions`"
        )
    return token


UNSALTED_POLICY = Codec[Policy](Policy, {2: PolicyV2, 3: PolicyV3})
POLICY = Codec[SaltedPolicy](SaltedPolicy, {2: SaltedPolicyV2, 3: SaltedPolicyV3})
SUBJECT = Codec[Subject](Subject, {1: SubjectV1, 2: SubjectV2, 3: SubjectV3})
TERMS = Codec[Terms](Terms, {1: TermsV1, 2: TermsV2, 3: TermsV3})
