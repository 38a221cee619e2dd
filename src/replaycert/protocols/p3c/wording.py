"""P3C plan files: the wording of every prompt, and the choices that the paper leaves open."""

from itertools import product
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from replaycert.certs.cell import Cell
from replaycert.certs.chat import Message
from replaycert.certs.protocol import Precision
from replaycert.errors import BadInput
from replaycert.formats.toml_file import settings_of
from replaycert.protocols.p3c.wire import (
    SLICES,
    SYMBOL_INDICES,
    SYMBOLS,
    AnswerTransfer,
    Slice,
    Split,
)
from replaycert.wire.encoding import Record

SHIPPED = Path(__file__).with_name("p3c.toml")


class Framing(Record, frozen=True):
    question: str
    """`{}` stands for the symbol."""
    examples: tuple[Annotated[int, Meta(ge=0, le=15)], ...] = ()
    """Symbol indices to take worked examples from, in order. A prompt never shows its own."""
    shots: Annotated[int, Meta(ge=0, le=15)] = 0


class Wording(Record, frozen=True, kw_only=True):
    model: str
    serving: Precision = "bf16"
    chat: bool = True
    ending: str | None = None
    answer_transfer: AnswerTransfer = "source_symbols"
    replicate: tuple[Literal["nnsight", "pyvene"], ...] = ("nnsight", "pyvene")
    diagnostic: str | None = None
    shuffle: dict[str, str]
    splits: dict[Split, Framing]
    routes: dict[str, dict[str, dict[str, str]]]

    def cells(self, split: Split) -> list[Cell]:
        framing = self.splits[split]
        return [self._cell(framing, part, index) for part, index in product(SLICES, SYMBOL_INDICES)]

    def _cell(self, framing: Framing, part: Slice, index: int) -> Cell:
        lines = self.routes[part.route][part.domain][part.operation].split("\n")
        asking = "{}"
        if "{}" in lines[-1]:
            asking = lines.pop()

        def question(about: int) -> str:
            return framing.question.replace("{}", asking.replace("{}", SYMBOLS[part.domain][about]))

        examples = [each for each in framing.examples if each != index][: framing.shots]
        if not self.chat:
            lines += [f"{question(each)} {part.answer(each)}" for each in examples]
            lines.append(question(index))
            return Cell(prompt="\n".join(lines), target=part.answer(index))
        turns = [Message("system", "\n".join(lines))]
        for each in examples:
            turns += [Message("user", question(each)), Message("assistant", part.answer(each))]
        turns.append(Message("user", question(index)))
        return Cell(messages=turns, target=part.answer(index))


def load_wording(path: Path) -> Wording:
    with settings_of(path, "plan") as settings:
        wording = msgspec.convert(settings, Wording)
        _check_routes(wording)
        _check_splits(wording)
        return wording


def _check_routes(wording: Wording) -> None:
    written = {
        Slice(route, domain, operation)
        for route, domains in wording.routes.items()
        for domain, operations in domains.items()
        for operation in operations
    }
    missing = set(SLICES) - written
    if missing:
        raise BadInput(f"it lacks routes.{'.'.join(min(missing))}")
    unknown = written - set(SLICES)
    if unknown:
        raise BadInput(f"it has an unknown routes.{'.'.join(min(unknown))}")


def _check_splits(wording: Wording) -> None:
    split_of_prompt: dict[bytes, str] = {}
    for split in get_args(Split):
        _check_framing(split, wording.splits.get(split))
        for cell in wording.cells(split):
            earlier = split_of_prompt.get(cell.prompt_key)
            if earlier is not None:
                again = "comes twice" if earlier == split else f"is also in the {earlier} split"
                raise BadInput(f"a prompt of the {split} split {again}")
            split_of_prompt[cell.prompt_key] = split


def _check_framing(split: str, framing: Framing | None) -> None:
    if framing is None or "{}" not in framing.question:
        raise BadInput(f"splits.{split} needs a `question`, with {{}} for the symbol")
    if framing.shots and len(set(framing.examples)) <= framing.shots:
        raise BadInput(f"splits.{split} needs one more example than `shots`, to stand in for each")
