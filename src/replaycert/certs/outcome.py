"""An outcome: what a caller is told about a run."""

import codecs
from itertools import accumulate, zip_longest
from typing import Any

from replaycert.abi.action import Action
from replaycert.certs.entries import Status
from replaycert.certs.gates import Certificate
from replaycert.certs.json_values import to_json_values
from replaycert.certs.protocol import Protocol
from replaycert.certs.reply import Alternative, Ending, Reply, Token
from replaycert.certs.sampling import Sampling
from replaycert.certs.terms import ModelIdentity, PolicyTerms, Subject
from replaycert.rules.rule import Rule
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Ids


class SteeredStep(Record, frozen=True):
    step: int
    token: str
    instead: str
    """What the model would have said there with no write. It may be the same, by a narrow lead."""
    start: int
    end: int
    """Of the token in the text, in characters. An end token has none."""
    push: float | None = None
    """How many logits it stood below the model's own choice. None before format version 3."""
    dropped: tuple[str, ...] = ()
    """What the model was saying from here, each time that a ban sent the reply back."""

    @classmethod
    def all_of(
        cls, reply: Reply, action: Action, subject: Subject, in_answer: bool = False
    ) -> tuple["SteeredStep", ...]:
        """Their places are in the whole text, or `in_answer`, where a reasoning block has none."""
        text = subject.text_of(reply)
        size = len(subject.parts_of(text).answer if in_answer else text)
        skipped = len(reply.joiner_said(subject.joiner)) + len(text) - size
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        lengths = (len(decoder.decode(token.spelling)) for token in reply.tokens)
        places = [min(max(n - skipped, 0), size) for n in accumulate(lengths, initial=0)]
        steps = (action.steps or ())[: len(reply.instead)]
        return tuple(
            cls(
                step,
                reply.tokens[step].text,
                other.text,
                places[step],
                places[step + 1],
                push,
                tuple(each.text for each in reply.dropped if each.step == step),
            )
            for step, other, push in zip_longest(steps, reply.instead, reply.pushes)
        )


class Piece(Record, frozen=True):
    """What one segment, or the commit, adds to the text that a run has released."""

    text: str
    """The commit's may be empty."""
    tokens: tuple[Token, ...] = ()
    """Under a rule. They spell the text, and any joiner, stop string or end token too."""
    logprobs: tuple[float, ...] = ()
    """One for each token, as steered."""
    alternatives: tuple[tuple[Alternative, ...], ...] = ()
    """For each token, if `top_logprobs` asks for any."""
    reasoning: str = ""
    """It comes before `text`, and is no part of it."""
    ending: Ending = "open"
    """How the reply ends, if these are its last tokens."""


class Outcome(Record, frozen=True, kw_only=True):
    run_id: str
    status: Status
    reason: str | None
    """The gate or check that failed, why the run abstained, or `unsteered`."""
    detail: str | None
    """The reason as a sentence."""
    tier: int
    """The tier that certified, or the last one tried: 0 if no finder ran, or after a crash."""
    text: str | None
    """The certified answer. Only a commit releases it."""
    reasoning: str | None = None
    """What the model thought first, if it did. It is certified, and is no part of `text`."""
    continuation: str | None
    """Text after the answer, if any was asked for. Nothing certifies it."""
    target: str
    prompt_ids: Ids
    candidates: tuple[str, ...]
    candidate_ids: tuple[Ids, ...]
    action: Action | None
    """The witness, or a rejected action."""
    certificate: Certificate | None
    """The gates of `action`. After an abstention, those of the last proposal."""
    protocol: Protocol
    model: ModelIdentity
    rule: Rule | None = None
    """Under a rule `text` is the whole reply, and there is no target and no candidate."""
    reply_ids: Ids | None = None
    """Under a rule, once it is committed. They include the end token."""
    steered: tuple[SteeredStep, ...] | None = None
    ending: Ending | None = None
    """How a committed reply ended."""
    policy: PolicyTerms | None = None
    topic: str | None = None
    """The name of the policy's topic that flagged the request."""
    fallback: str | None = None
    """What the policy says to a request on that topic. It is the operator's text."""
    sampling: Sampling | None = None
    """With the seed that was drawn, if none was given."""
    logprobs: tuple[float, ...] | None = None
    """One for each of `reply_ids`, as steered."""
    released: str | None = None
    """What its segments had released, if it released some and then did not commit."""
    appended: str | None = None
    """The policy's text, to show straight after `text` or `released`. It is not the model's."""
    subject_token: int | None = None
    """The index in `prompt_ids` of the subject's last token, if the protocol writes there."""

    def to_dict(self) -> dict[str, Any]:
        """The outcome as JSON values. Digests are hexadecimal."""
        document: dict[str, Any] = to_json_values(self)
        return document
