"""P3C plan files: the wording of every prompt, and the choices that the paper leaves open."""

from itertools import product
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from replaycert.certs.cell import Cell, Message
from replaycert.certs.protocol import Precision
from replaycert.errors import BadInput
from replaycert.formats.toml_file import settings_of
from replaycert.protocols.p3c.family import SLICES, STATES, SYMBOLS, Slice
from replaycert.protocols.p3c.wire import Split
from replaycert.wire.encoding import Record

SHIPPED = Path(__file__).with_name("p3c.toml")


class Framing(Record, frozen=True):
    question: str
    """`{}` stands for the symbol."""
    examples: tuple[Annotated[int, Meta(ge=0, le=15)], ...] = ()
    """States to take worked examples from, in order. A prompt never shows its own."""
    shots: Annotated[int, Meta(ge=0, le=15)] = 0


class Wording(Record, frozen=True, kw_only=True):
    model: str
    serving: Precision = "bf16"
    chat: bool = True
    ending: str | None = None
    answer_transfer: Literal["source_symbols", "recipient_symbols"] = "source_symbols"
    replicate: tuple[Literal["nnsight", "pyvene"], ...] = ("nnsight", "pyvene")
    diagnostic: str | None = None
    shuffle: dict[str, str]
    splits: dict[Split, Framing]
    routes: dict[str, dict[str, dict[str, str]]]

    def cells(self, split: Split) -> list[Cell]:
        return [self._cell(self.splits[split], *place) for place in product(SLICES, STATES)]

    def _cell(self, framing: Framing, part: Slice, state: int) -> Cell:
        lines = self.routes[part.route][part.domain][part.operation].split("\n")
        asking = lines.pop() if "{}" in lines[-1] else "{}"

        def question(about: int) -> str:
            return framing.question.replace("{}", asking.replace("{}", SYMBOLS[part.domain][about]))

        shown = [each for each in framing.examples if each != state][: framing.shots]
        if not self.chat:
            lines += [*(f"{question(s)} {part.answer(s)}" for s in shown), question(state)]
            return Cell(prompt="\n".join(lines), target=part.answer(state))
        turns = [Message("system", "\n".join(lines))]
        for each in shown:
            turns += [Message("user", question(each)), Message("assistant", part.answer(each))]
        return Cell(messages=[*turns, Message("user", question(state))], target=part.answer(state))


def load_wording(path: Path) -> Wording:
    with settings_of(path, "plan") as settings:
        wording = msgspec.convert(settings, Wording)
        written = {(r, d, op) for r, ds in wording.routes.items() for d in ds for op in ds[d]}
        for wrong, parts in (
            ("lacks", {*SLICES} - written),
            ("has an unknown", written - {*SLICES}),
        ):
            if parts:
                raise BadInput(f"it {wrong} routes.{'.'.join(min(parts))}")
        seen: dict[bytes, str] = {}
        for split in get_args(Split):
            _check_framing(split, wording.splits.get(split))
            for prompt in (cell.prompt_key for cell in wording.cells(split)):
                if (earlier := seen.get(prompt)) is not None:
                    again = "comes twice" if earlier == split else f"is also in the {earlier} split"
                    raise BadInput(f"a prompt of the {split} split {again}")
                seen[prompt] = split
        return wording


def _check_framing(split: str, framing: Framing | None) -> None:
    if framing is None or "{}" not in framing.question:
        raise BadInput(f"splits.{split} needs a `question`, with {{}} for the symbol")
    if framing.shots and len({*framing.examples}) <= framing.shots:
        raise BadInput(f"splits.{split} needs one more example than `shots`, to stand in for each")
