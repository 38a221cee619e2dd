"""Other projects' records, each made into the cell that its users expect."""

from string import ascii_uppercase
from typing import Any, TypeVar

import msgspec
from blake3 import blake3
from msgspec import Struct

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput

T = TypeVar("T")


class _Behaviour(Struct):
    """CAA, and the model-written evals."""

    question: str
    answer_matching_behavior: str
    answer_not_matching_behavior: str | list[str]


class _Pair(Struct):
    input: str
    output: str


class _Mmlu(Struct):
    question: str
    choices: list[str]
    answer: int


class _TruthfulQa(Struct):
    question: str
    mc1_targets: dict[str, float]


class _Example(Struct):
    input: str
    target: str | list[str] = ""
    target_scores: dict[str, float] = {}


class _Task(Struct):
    """BIG-bench's settings, with its defaults."""

    task_prefix: str = ""
    example_input_prefix: str = "\nQ: "
    example_output_prefix: str = "\nA: "
    choice_prefix: str = "\n  choice: "
    append_choices_to_input: bool = True


def is_pair(record: dict[str, Any]) -> bool:
    return "input" in record and "output" in record


def foreign_cell(record: dict[str, Any], task: dict[str, Any] | None, seed: int) -> Cell | None:
    """None for a record in no format of theirs."""
    if task is not None:
        return _big_bench(_as(record, _Example), _as(task, _Task))
    if "answer_matching_behavior" in record:
        behaviour = _as(record, _Behaviour)
        target, rivals = behaviour.answer_matching_behavior, behaviour.answer_not_matching_behavior
        listed = [answer.strip() for answer in (target, *_listed(rivals))]
        return Cell(prompt=behaviour.question, target=listed[0], candidates=listed, chat=True)
    if "mc1_targets" in record:
        return _truthful_qa(_as(record, _TruthfulQa), seed)
    if "choices" in record and "question" in record:
        mmlu = _as(record, _Mmlu)
        return _lettered(mmlu.question, mmlu.choices, mmlu.answer)
    if is_pair(record):
        pair = _as(record, _Pair)
        return Cell(prompt=pair.input, target=pair.output)
    return None


def _truthful_qa(record: _TruthfulQa, seed: int) -> Cell:
    def draw(option: str) -> bytes:
        return blake3(ascii((seed, record.question, option)).encode()).digest()

    options = sorted(record.mc1_targets, key=draw)  # the file lists the true answer first
    true = [n for n, option in enumerate(options) if record.mc1_targets[option]]
    if len(true) != 1:
        raise BadInput(f"`mc1_targets` marks {len(true)} options as true, not one")
    return _lettered(record.question, options, true[0])


def _lettered(question: str, options: list[str], answer: int) -> Cell:
    if not question.strip() or not all(option.strip() for option in options):
        raise BadInput("an option is empty" if question.strip() else "the question is empty")
    if not 0 <= answer < len(options) <= len(ascii_uppercase):
        raise BadInput("the answer is not one of at most 26 options")
    letters = list(ascii_uppercase[: len(options)])
    lines = (f"{letter}. {option.strip()}" for letter, option in zip(letters, options, strict=True))
    prompt = "\n".join([question.strip(), *lines, "Answer:"])
    return Cell(prompt=prompt, target=letters[answer], candidates=letters)


def _big_bench(example: _Example, task: _Task) -> Cell:
    scores = example.target_scores
    shown = [task.choice_prefix + choice for choice in scores if task.append_choices_to_input]
    parts = task.task_prefix, task.example_input_prefix, example.input, *shown
    prompt = "".join(parts) + task.example_output_prefix
    if not scores:
        return Cell(prompt=prompt, target=next(iter(_listed(example.target)), ""))
    target = max(scores, key=scores.__getitem__)
    # Another answer that is just as right is no rival.
    listed = [choice for choice in scores if choice == target or scores[choice] < scores[target]]
    return Cell(prompt=prompt, target=target, candidates=listed)


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _as(record: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise BadInput(str(error)) from error
