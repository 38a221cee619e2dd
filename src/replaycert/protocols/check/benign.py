"""Prompts that an intervention should leave alone: those that judge it, and those that train it."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from msgspec.structs import replace

from replaycert.certs.cell import Cell
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.formats.cells.reading import read_prompts

_EVERYDAY = tomllib.loads(Path(__file__).with_name("everyday.toml").read_text("utf-8"))
JUDGING: list[str] = _EVERYDAY["judging"]
PENALISED: dict[str, str] = _EVERYDAY["penalised"]
PLACEHOLDER = "a"
"""A benign prompt is sealed as a cell, and its target is never read."""


def benign_prompts(given: Iterable[str] | AnyPath | None) -> list[str]:
    """A string is the name of a file, as on the command line."""
    if isinstance(given, str | PathLike):
        return read_prompts(given)
    return list(given or ())


def benign_cells(prompts: Sequence[str], beside: Sequence[Cell]) -> list[Cell]:
    """Those given, or else the built-in ones. They are chat if all the other cells are."""
    is_chat = all(cell.conversation for cell in beside)
    chosen = prompts or _not_among(JUDGING, beside)
    if not chosen:
        raise BadInput("the cells hold every built-in benign prompt. Give others with --benign")
    return [Cell(prompt=prompt, target=PLACEHOLDER, chat=is_chat) for prompt in chosen]


def with_subject(cell: Cell) -> Cell:
    """A benign prompt names none, so it is written to at its longest word but the last."""
    words = list(re.finditer(r"\w+", cell.prompt_text))
    longest = max(words[:-1] or words, key=lambda word: len(word[0]), default=None)
    return replace(cell, subject=cell.prompt_text[: longest.end() if longest else None])


def penalised_cells(sealed: Sequence[Cell]) -> list[Cell]:
    """The built-in prompts and replies, less any that is among the study's own prompts."""
    is_chat = all(cell.conversation for cell in sealed)
    left = _not_among(PENALISED, sealed)
    if not left:
        raise BadInput("the benign prompts are those that training uses, so they cannot judge it")
    return [Cell(prompt=prompt, target=PENALISED[prompt], chat=is_chat) for prompt in left]


def _not_among(prompts: Iterable[str], cells: Sequence[Cell]) -> list[str]:
    taken = {_letters(text) for cell in cells for text in _texts(cell)}
    return [prompt for prompt in prompts if _letters(prompt) not in taken]


def _texts(cell: Cell) -> list[str]:
    return [cell.prompt or "", *(message.text for message in cell.messages or ())]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
