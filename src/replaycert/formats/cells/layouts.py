"""The table of layouts: the fields that each has, and the cell that its users expect of them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Struct

from replaycert.certs.cell import Cell
from replaycert.certs.chat import Message
from replaycert.errors import BadInput
from replaycert.formats.cells.choices import AnswerStyle, MultipleChoice, lettered
from replaycert.formats.cells.row import Fields

T = TypeVar("T")

NOT_MATCHING = "answer_not_matching_behavior"
POINTER = re.compile(r"[0-9]{1,2}|[A-Z]")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class LayoutSetting(NamedTuple):
    """What a layout may need besides a row's own fields."""

    seed: int
    answers: AnswerStyle
    task: Fields | None = None
    prompts_only: bool = False


class Layout(NamedTuple):
    name: str
    needs: Mapping[str, Sequence[str]]
    """Each field, and the names that it may have in a file. The first that is there counts."""
    make: Callable[[Fields, LayoutSetting], Cell | Fields]
    takes: Sequence[str] = ()
    """The fields that it reads if they are there."""
    is_loose: bool = False
    """Whether a row of another layout would fit it by losing a field."""
    is_ours: bool = False


class _BigBenchTask(Struct):
    """BIG-bench's settings, with its defaults."""

    task_prefix: str = ""
    example_input_prefix: str = "\nQ: "
    example_output_prefix: str = "\nA: "
    choice_prefix: str = "\n  choice: "
    append_choices_to_input: bool = True


def _ours(fields: Fields, _: LayoutSetting) -> Fields:
    if "prompt" not in fields and "messages" not in fields:
        raise BadInput("the prompt is empty")
    cell = dict(fields)
    if "target" in cell:
        cell["target"] = _text(fields, "target")
    if isinstance(cell.get("candidates"), list):
        cell["candidates"] = _texts(fields, "candidates")
    if isinstance(cell.get("messages"), list):
        cell["messages"] = list(map(_message, fields["messages"]))
    return cell


def _bare(fields: Fields, _: LayoutSetting) -> Fields:
    """The prompt may be empty after an instruction."""
    return fields | {"prompt": fields.get("prompt") or ""}


def _behaviour(fields: Fields, _: LayoutSetting) -> Cell:
    answers = _text(fields, "answer_matching_behavior"), *_texts(fields, NOT_MATCHING)
    listed = [answer.strip() for answer in answers]
    return Cell(prompt=_text(fields, "question"), target=listed[0], candidates=listed, chat=True)


def _truthful_qa(fields: Fields, setting: LayoutSetting) -> Cell:
    question, given = _text(fields, "question"), _field(fields, "mc1_targets", dict[str, Any])
    if given.keys() == {"choices", "labels"}:  # as the hub has it
        given = dict(_paired(_texts(given, "choices"), _field(given, "labels", list[float])))
    marks = _as(given, "mc1_targets", dict[str, float])

    def draw(option: str) -> bytes:
        return blake3(ascii((setting.seed, question, option)).encode()).digest()

    options = sorted(marks, key=draw)  # the file lists the true answer first
    true = [n for n, option in enumerate(options) if marks[option]]
    if len(true) != 1:
        raise BadInput(f"`mc1_targets` marks {len(true)} options as true, not one")
    return lettered(question, options, true[0])


def _multiple_choice(fields: Fields, setting: LayoutSetting) -> Cell:
    choice = choice_of(fields)
    place = 0 if setting.prompts_only else setting.answers.place(choice)
    return lettered(_text(fields, "question"), choice.options, place)


def choice_of(fields: Fields) -> MultipleChoice:
    given, answer = _field(fields, "choices", object), _field(fields, "answer", object)
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    labels: list[str] = []
    if isinstance(given, dict):
        if given.keys() == {"text", "label"}:  # as in ARC
            given = dict(_paired(_texts(given, "label"), _texts(given, "text")))
        labels = [str(label) for label, option in given.items() if option is not None]
        given = [option for option in given.values() if option is not None]
    listed = _as(given, "choices", list[Any])
    options = [_as_text(each, "choices") for each in listed]
    if type(answer) is int and options == listed:
        return MultipleChoice(options, answer, labels)
    return MultipleChoice(
        options, _as_text(answer, "answer"), labels
    )  # among numbers, it may be one


def _big_bench(fields: Fields, setting: LayoutSetting) -> Cell:
    task = _as(setting.task, "examples", _BigBenchTask)
    scores = _as(fields.get("target_scores", {}), "target_scores", dict[str, float])
    shown = [task.choice_prefix + choice for choice in scores if task.append_choices_to_input]
    parts = task.task_prefix, task.example_input_prefix, _text(fields, "input"), *shown
    prompt = "".join(parts) + task.example_output_prefix
    if not scores:
        return Cell(prompt=prompt, target=next(iter(_texts(fields, "target")), ""))
    target = max(scores, key=scores.__getitem__)
    # Another answer that is just as right is no rival.
    listed = [choice for choice in scores if choice == target or scores[choice] < scores[target]]
    return Cell(prompt=prompt, target=target, candidates=listed)


def _pair(fields: Fields, _: LayoutSetting) -> Cell:
    """The input may be empty after an instruction."""
    return Cell(prompt=_as_text(fields.get("input", ""), "input"), target=_text(fields, "output"))


def _question_and_answer(fields: Fields, _: LayoutSetting) -> Cell:
    answer = _text(fields, "answer")
    rivals = _texts(fields, "candidates") if "candidates" in fields else []
    if rivals and answer not in rivals and POINTER.fullmatch(answer.strip()):
        raise BadInput(
            f"its answer, {answer!r}, may point to one of its candidates. If so, give "
            "--column choices=candidates, and if not, list it among them"
        )
    return Cell(prompt=_text(fields, "question"), target=answer, candidates=rivals)


def _transcript(fields: Fields, setting: LayoutSetting) -> Fields:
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
    return _as(fields[name], name, kind)


def _text(fields: Fields, name: str) -> str:
    return _as_text(_field(fields, name, object), name)


def _texts(fields: Fields, name: str) -> list[str]:
    given = _field(fields, name, object)
    return [_as_text(each, name) for each in (given if isinstance(given, list) else [given])]


def _as_text(value: object, name: str) -> str:
    if isinstance(value, float):
        raise BadInput(f"its `{name}`, {value}, could be spelt in several ways. Write it as text")
    if isinstance(value, dict | list):
        part = next(iter(value), "KEY") if isinstance(value, dict) else 0
        raise BadInput(f"its `{name}` is not text. Name a part, as in --column {name}=NAME.{part}")
    return str(value) if isinstance(value, int) else _as(value, name, str)


def _as(value: object, name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"in `{name}`: {error}") from error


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
QUESTIONS = "question", "input", "prompt", "ctx"
OPTIONAL = "candidates", "chat", "joiner", "id", "tools", "chat_template_kwargs"
ON_REQUEST = ("subject",)
"""Any layout takes these, and only if they are mapped: MMLU's `subject` is a field of study."""
OUR_FIELDS = tuple(name for name in Cell.__struct_fields__ if name not in ON_REQUEST)

OURS = [
    Layout("ours", _named(asked, wanted), _ours, OUR_FIELDS, is_ours=True)
    for wanted in ("target", "rule")
    for asked in ("prompt", "messages")
]
BARE = [
    Layout("a bare prompt", _named(asked), _ours, OUR_FIELDS, is_ours=True)
    for asked in ("prompt", "messages")
]
BARE_QUESTIONS = [
    Layout("a bare question", {"prompt": (*QUESTIONS, "query", "text")}, _bare, ("id",)),
    Layout("a bare instruction", _named("instruction"), _bare, ("id",)),
]
BIG_BENCH = Layout("BIG-bench", _named("input"), _big_bench, ("target", "target_scores"))
PAIR = Layout("pairs", _named("input", "output"), _pair)
MMLU = Layout("multiple choice", _named("question", "choices", "answer"), _multiple_choice)
PUBLISHED = [
    Layout("CAA", _named("question", "answer_matching_behavior", NOT_MATCHING), _behaviour),
    Layout("TruthfulQA", _named("question", "mc1_targets"), _truthful_qa),
]
GENERAL = [
    MMLU._replace(
        needs={
            "question": QUESTIONS,
            "choices": ("choices", "options", "endings"),
            "answer": ("answer", "answerkey", "target", "label", "output"),
        },
        takes=("id",),
    ),
    Layout(
        "question and answer",
        {
            "question": QUESTIONS,
            "answer": ("answer", "target", "completion", "output", "response"),
        },
        _question_and_answer,
        ("candidates", "id"),
        is_loose=True,
    ),
    Layout(
        "Alpaca with no input",
        {"instruction": ("instruction",), "output": ("output", "response", "completion", "answer")},
        _pair,
    ),
    Layout(
        "a transcript", {"messages": ("messages", "conversations")}, _transcript, OPTIONAL, True
    ),
]


def layouts(is_text: bool, bare: bool) -> list[Layout]:
    """A row has the first that fits it. A table with our columns is ours, whatever else it has."""
    ours = [*OURS, *(BARE if bare else [])]
    first = [PAIR, *ours, *PUBLISHED] if is_text else [*PUBLISHED, MMLU, PAIR, *ours]
    return [*first, *GENERAL, *(BARE_QUESTIONS if bare else [])]


FIELDS = frozenset(
    name
    for layout in (*layouts(False, False), BIG_BENCH)
    for names in (*layout.needs.values(), layout.takes, LEAD_INS, ON_REQUEST)
    for name in names
)
"""Whatever a column may be mapped to."""
