"""A cell: one prompt, and what the model must answer."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from replaycert.certs.chat import MAX_MESSAGES, SYSTEM_ROLES, Conversation, Message
from replaycert.certs.numpy_values import as_builtin
from replaycert.certs.occurrences import Occurrence, occurrences
from replaycert.certs.sampling import Sampling
from replaycert.errors import BadInput, PromptTooLong
from replaycert.rules.rule import Rule
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import CellV1, Label
from replaycert.wire.v2 import MAX_TOOLS, CellV2, JsonObject
from replaycert.wire.v3 import CellV3

MAX_CANDIDATES = 1024
MAX_CHARACTERS = 1_000_000


class Cell(Record, frozen=True, kw_only=True):
    """Give `prompt` or `messages`, and a `target` or a `rule`.

    The target joins the candidates if it is not among them.

    `chat` sends `prompt` through the model's chat template as one user message; `tools` and
    `chat_template_kwargs` imply it. `joiner` is the text between the prompt and an answer, where
    the usual one is wrong.
    """

    prompt: str | None = None
    messages: Annotated[Sequence[Message], Meta(max_length=MAX_MESSAGES)] | None = None
    target: str = ""
    candidates: Sequence[str] = ()
    chat: bool = False
    joiner: str | None = None
    id: Label | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    tools: Annotated[Sequence[JsonObject], Meta(max_length=MAX_TOOLS)] | None = None
    chat_template_kwargs: JsonObject | None = None
    rule: Rule | None = None
    sampling: Sampling | None = None
    """Under a rule. With none, decoding is greedy."""
    subject: str | None = None
    """Text that stands once in the prompt. A protocol's `positions` may write to its last token."""

    @property
    def forces_joiner(self) -> bool:
        """A rule with no form asks for no text, so the model chooses its first space as well."""
        return self.joiner is not None or self.rule is None or self.rule.form is not None

    @property
    def conversation(self) -> Conversation | None:
        """What the chat template is given, or None for a raw prompt."""
        messages = self.messages
        if messages is None:
            if not (self.chat or self.tools or self.chat_template_kwargs):
                return None
            messages = [Message("user", self.prompt or "")]
        return Conversation(messages, self.tools or (), self.chat_template_kwargs)

    @property
    def begun(self) -> str | None:
        """What the caller put in the assistant's mouth before the joiner.

        It is empty if the caller gave only a joiner, and None if neither.
        """
        last = self.messages[-1] if self.messages else None
        if last and last.role == "assistant" and last.text.strip():
            return last.text
        return None if self.joiner is None else ""

    @property
    def stripped_target(self) -> str:
        """The target as it is scored and released, without outer white space."""
        return self.target.strip()

    @property
    def answers(self) -> tuple[str, ...]:
        """The list that is scored: the candidates and the target, without outer white space."""
        if self.rule is not None:
            return ()
        listed = tuple(candidate.strip() for candidate in self.candidates)
        target = self.stripped_target
        return listed if target in listed else (target, *listed)

    @property
    def target_index(self) -> int:
        return self.answers.index(self.stripped_target)

    @property
    def prompt_key(self) -> bytes:
        """Equal for cells whose answers follow the same prompt. It is never stored."""
        added = self.tools, self.chat_template_kwargs
        return msgspec.msgpack.encode((self.prompt, self.messages, self.chat, self.joiner, added))

    @property
    def prompt_text(self) -> str:
        """For a person to read."""
        return self.prompt or "\n".join(f"{m.role}: {m.text}" for m in self.messages or ())

    def subject_end(self) -> Occurrence:
        """Where `subject` ends, in the prompt or in one of the messages."""
        subject = (self.subject or "").strip()
        if not subject:
            raise BadInput("the `subject` is empty")
        texts = [each.text for each in self.messages] if self.messages else [self.prompt or ""]
        found = occurrences(subject, texts)
        if not found:
            raise BadInput(
                f"the `subject` {subject[:100]!r} is not in the prompt. Copy it exactly, with its "
                "case and its spaces"
            )
        if len(found) > 1:
            raise BadInput(
                f"the `subject` {subject[:100]!r} stands {len(found):,} times in the prompt. Only "
                "its last token is written to, so add words before it until it stands once"
            )
        return found[0]

    def to_dict(self) -> dict[str, Any]:
        """The cell's JSON object, without the fields that it leaves unset."""
        fields = msgspec.to_builtins(self)
        for message in fields["messages"] or ():
            for name in ("name", "tool_calls", "tool_call_id", "reasoning_content"):
                if isinstance(message, dict) and message.get(name) is None:
                    message.pop(name, None)
        if self.rule is not None:
            del fields["target"]
            fields["rule"] = _without_unset(fields["rule"])
        return _without_unset(fields)

    def with_chat(
        self,
        system: str | None = None,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: JsonObject | None = None,
    ) -> "Cell":
        """With a system message first. The cell's own tools and settings win over those given."""
        settings = (chat_template_kwargs or {}) | (self.chat_template_kwargs or {})
        cell = replace(self, tools=self.tools or tools, chat_template_kwargs=settings)
        if system is not None:
            messages = self.messages or [Message("user", self.prompt or "")]
            if messages[0].role in SYSTEM_ROLES:
                raise BadInput("it has a system message of its own, and another was given")
            cell = replace(cell, prompt=None, messages=[Message("system", system), *messages])
        return Cell.parse(cell)

    @classmethod
    def parse(cls, source: "Cell | dict[str, Any]", needs_answer: bool = True) -> Self:
        """Check a cell, or its JSON object, as far as is possible without a tokenizer."""
        try:
            cell = msgspec.convert(msgspec.to_builtins(source, enc_hook=as_builtin), cls)
            msgspec.json.encode(cell)
        except UnicodeEncodeError as error:
            raise BadInput("the cell holds text that is not valid UTF-8") from error
        except (msgspec.ValidationError, TypeError) as error:
            raise BadInput(f"not a cell: {error}") from error
        except RecursionError as error:
            raise BadInput("the cell is nested too deeply") from error
        # Empty is the same as absent, and must be stored alike.
        settings = cell.chat_template_kwargs or None
        cell = replace(cell, tools=cell.tools or None, chat_template_kwargs=settings)
        if cell.sampling == Sampling():
            cell = replace(cell, sampling=None)
        cell.check_prompt()
        if cell.subject is not None:
            cell.subject_end()
        if not needs_answer:
            return cell
        if cell.rule is None and cell.sampling:
            raise BadInput("a target is fixed, so `sampling` needs a rule, such as `any_text`")
        if cell.rule is None:
            cell._check_answers()
        elif cell.target or cell.candidates:
            raise BadInput("a cell has a `target` or a `rule`, and not both")
        elif cell.subject is not None:
            raise BadInput("a rule writes to the steps of its reply, so `subject` needs a target")
        else:
            cell.rule.check()
        return cell

    def check_prompt(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise BadInput("a cell needs either `prompt` or `messages`, and not both")
        texts = [self.prompt or "", *(message.text for message in self.messages or ())]
        has_user_turn = any(message.role == "user" for message in self.messages or ())
        if not has_user_turn and not any(text.strip() for text in texts):
            raise BadInput("the prompt is empty")
        conversation = self.conversation
        if conversation:
            conversation.check()
        size = conversation.characters if conversation else len(self.prompt or "")
        size += sum(map(len, [*self.answers, self.joiner or "", self.subject or ""]))
        if size > MAX_CHARACTERS:
            raise PromptTooLong(
                f"the prompt and answers are too long: {size:,} characters, "
                f"and the limit is {MAX_CHARACTERS:,}"
            )

    def _check_answers(self) -> None:
        answers = self.answers
        if not self.stripped_target:
            raise BadInput("the target is empty: a cell needs a `target` or a `rule`")
        if not all(answers):
            raise BadInput("a candidate is empty")
        if len(answers) > MAX_CANDIDATES:
            raise BadInput(
                f"too many candidates: {len(answers):,}, and the limit is {MAX_CANDIDATES:,}"
            )
        [(answer, times)] = Counter(answers).most_common(1)
        if times > 1:
            raise BadInput(f"duplicate candidate: {answer!r} is listed {times} times")


def _without_unset(fields: dict[str, Any]) -> dict[str, Any]:
    unset: tuple[object, ...] = (), [], None
    return {k: v for k, v in fields.items() if v is not False and v not in unset}


CELL = Codec[Cell](Cell, {1: CellV1, 2: CellV2, 3: CellV3})


AnyCell = Cell | dict[str, Any]
"""A cell, or its fields."""
