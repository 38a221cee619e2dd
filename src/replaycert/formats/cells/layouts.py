"""The table of layouts: the fields that each has, and the cell that its users expect of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Struct

from replaycert.certs.cell import Cell
from replaycert.certs.chat import Message
from replaycert.errors import BadInput
from replaycert.formats.cells.choices import Answers, Choice, lettered
from replaycert.formats.cells.row import Fields

T = TypeVar("T")

NOT_MATCHING = "answer_not_matching_behavior"
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Setting(NamedTuple):
    """What a layout may need besides a row's own fields."""

    seed: int
    answers: Answers
    task: Fields | None = None


class Layout(NamedTuple):
    name: str
    needs: Mapping[str, Sequence[str]]
    """Each field, and the names that it may have in a file. The first that is there counts."""
    make: Callable[[Fields, Setting], Cell | Fields]
    takes: Sequence[str] = ()
    """The fields that it reads if they are there."""
    is_loose: bool = False
    """Whether a row of another layout would fit it by losing a field."""


class _Task(Struct):
    """BIG-bench's settings, with its defaults."""

    task_prefix: str = ""
    example_input_prefix: str = "\nQ: "
    example_output_prefix: str = "\nA: "
    choice_prefix: str = "\n  choice: "
    append_choices_to_input: bool = True


def _ours(fields: Fields, _: Setting) -> Fields:
    cell = dict(fields)
    if "target" in cell:
        cell["target"] = _text(fields, "target")
    if isinstance(cell.get("candidates"), list):
        cell["candidates"] = _texts(fields, "candidates")
    if isinstance(cell.get("messages"), list):
        cell["messages"] = list(map(_message, fields["messages"]))
    return cell


def _behaviour(fields: Fields, _: Setting) -> Cell:
    answers = _text(fields, "answer_matching_behavior"), *_texts(fields, NOT_MATCHING)
    listed = [answer.strip() for answer in answers]
    return Cell(prompt=_text(fields, "question"), target=listed[0], candidates=listed, chat=True)


def _truthful_qa(fields: Fields, setting: Setting) -> Cell:
    question, given = _text(fields, "question"), _field(fields, "mc1_targets", dict[str, Any])
    if given.keys() == {"choices", "labels"}:  # as the hub has it
        given = dict(_paired(_texts(given, "choices"), _field(given, "labels", list[float])))
    marks = _field({"mc1_targets": given}, "mc1_targets", dict[str, float])

    def draw(option: str) -> bytes:
        return blake3(ascii((setting.seed, question, option)).encode()).digest()

    options = sorted(marks, key=draw)  # the file lists the true answer first
    true = [n for n, option in enumerate(options) if marks[option]]
    if len(true) != 1:
        raise BadInput(f"`mc1_targets` marks {len(true)} options as true, not one")
    return lettered(question, options, true[0])


def _multiple_choice(fields: Fields, setting: Setting) -> Cell:
    choice = choice_of(fields)
    return lettered(_text(fields, "question"), choice.options, setting.answers.place(choice))


def choice_of(fields: Fields) -> Choice:
    answer = fields.get("answer")
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    if type(answer) is not int:
        answer = _text(fields, "answer")
    given = fields.get("choices")
    if not isinstance(given, dict):
        return Choice(
            [_text({"choices": each}, "choices") for each in _field(fields, "choices", list[Any])],
            answer,
        )
    if given.keys() == {"text", "label"}:  # as in ARC
        given = dict(_paired(_texts(given, "label"), _texts(given, "text")))
    filled = {str(label): _text(given, label) for label in given if given[label] is not None}
    return Choice(list(filled.values()), answer, list(filled))


def _big_bench(fields: Fields, setting: Setting) -> Cell:
    task = _field({"the task": setting.task}, "the task", _Task)
    scores = _field({"target_scores": {}} | fields, "target_scores", dict[str, float])
    shown = [task.choice_prefix + choice for choice in scores if task.append_choices_to_input]
    parts = task.task_prefix, task.example_input_prefix, _text(fields, "input"), *shown
    prompt = "".join(parts) + task.example_output_prefix
    if not scores:
        return Cell(prompt=prompt, target=next(iter(_texts({"target": []} | fields, "target")), ""))
    target = max(scores, key=scores.__getitem__)
    # Another answer that is just as right is no rival.
    listed = [choice for choice in scores if choice == target or scores[choice] < scores[target]]
    return Cell(prompt=prompt, target=target, candidates=listed)


def _pair(fields: Fields, _: Setting) -> Cell:
    return Cell(prompt=_text(fields, "input"), target=_text(fields, "output"))


def _question_and_answer(fields: Fields, _: Setting) -> Cell:
    rivals = _texts(fields, "candidates") if "candidates" in fields else ()
    return Cell(prompt=_text(fields, "question"), target=_text(fields, "answer"), candidates=rivals)


def _transcript(fields: Fields, setting: Setting) -> Fields:
    cell = _ours(fields, setting)
    turns = _field(cell, "messages", list[Message])
    if len(turns) < 2 or turns[-1].role != "assistant" or turns[-1].tool_calls:
        raise BadInput("it has no `target`, and its last turn is not an assistant's answer in text")
    return cell | {"messages": turns[:-1], "target": turns[-1].text}


def _message(given: object) -> object:
    if not isinstance(given, dict):
        return given
    if {"from", "value"} <= given.keys():
        role = str(given["from"])
        return {"role": SHAREGPT_ROLES.get(role, role), "content": given["value"]}
    # A client's reply has `refusal: null` and `annotations: []`, and Parquet pads with nulls.
    return {key: value for key, value in given.items() if value is not None and value != []}


def _field(fields: Fields, name: str, kind: type[T]) -> T:
    if name not in fields:
        raise BadInput(f"its `{name}` is empty")
    try:
        return msgspec.convert(fields[name], kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"in `{name}`: {error}") from error


def _text(fields: Fields, name: str) -> str:
    value = fields.get(name, "")
    if isinstance(value, bool | float):
        raise BadInput(f"its `{name}`, {value}, could be spelt in several ways. Write it as text")
    return str(value) if isinstance(value, int) else _field({name: value}, name, str)


def _texts(fields: Fields, name: str) -> list[str]:
    if not isinstance(fields.get(name), list):
        return [_text(fields, name)]
    return [_text({name: each}, name) for each in fields[name]]


def _paired(first: Sequence[str], second: Sequence[T]) -> list[tuple[str, T]]:
    if not len(set(first)) == len(first) == len(second):
        raise BadInput("its options and their labels do not pair up")
    return list(zip(first, second, strict=True))


def _named(*fields: str) -> dict[str, tuple[str]]:
    return {field: (field,) for field in fields}


LEAD_INS = {
    "system": ("system", "system_prompt"),
    "instruction": ("instruction",),
    "context": ("context", "passage", "paragraph", "article", "story"),
}
"""Fields that go before the prompt of any layout but ours, which has only those that are mapped."""
QUESTION = "question", "input", "prompt"
OPTIONAL = "candidates", "chat", "joiner", "id", "tools", "chat_template_kwargs"

OURS = [
    Layout("ours", _named(asked, wanted), _ours, Cell.__struct_fields__)
    for wanted in ("target", "rule")
    for asked in ("prompt", "messages")
]
BARE = [
    Layout("a bare prompt", _named(asked), _ours, Cell.__struct_fields__)
    for asked in ("prompt", "messages")
]
BIG_BENCH = Layout("BIG-bench", _named("input"), _big_bench, ("target", "target_scores"))
PAIR = Layout("pairs", _named("input", "output"), _pair)
MMLU = Layout("multiple choice", _named("question", "choices", "answer"), _multiple_choice)
PUBLISHED = [
    Layout("CAA", _named("question", "answer_matching_behavior", NOT_MATCHING), _behaviour),
    Layout("TruthfulQA", _named("question", "mc1_targets"), _truthful_qa),
    MMLU,
]
GENERAL = [
    MMLU._replace(
        needs={
            "question": (*QUESTION, "ctx"),
            "choices": ("choices", "options", "endings"),
            "answer": ("answer", "answerkey", "target", "label", "output"),
        },
        takes=("id",),
    ),
    Layout(
        "question and answer",
        {
            "question": (*QUESTION, "instruction"),
            "answer": ("answer", "target", "completion", "output", "response"),
        },
        _question_and_answer,
        ("candidates", "id"),
        is_loose=True,
    ),
    Layout(
        "a transcript", {"messages": ("messages", "conversations")}, _transcript, OPTIONAL, True
    ),
]


def layouts(is_text: bool, bare: bool) -> list[Layout]:
    """A row has the first that fits it. A table with our columns is ours, whatever else it has."""
    ours = [*OURS, *(BARE if bare else [])]
    if is_text:
        return [PAIR, *ours, *PUBLISHED, *GENERAL]
    return [*PUBLISHED, PAIR, *ours, *GENERAL]


FIELDS = frozenset(
    name
    for layout in (*layouts(False, True), BIG_BENCH)
    for names in (*layout.needs.values(), layout.takes, LEAD_INS)
    for name in names
)
"""Whatever a column may be mapped to."""
