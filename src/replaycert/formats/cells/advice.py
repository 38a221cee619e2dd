"""What to pass for a row in no known layout. These guesses are shown, and never acted on."""

import re
import shlex
from collections.abc import Iterable, Sequence

from replaycert.errors import BadInput
from replaycert.formats.cells.row import Fields

NAMES_SHOWN, CHARACTERS_SHOWN = 20, 40
LIKE_PROMPTS = "question|prompt|instruction|query", "input|text|sentence|request"
LIKE_TARGETS = "best|gold", "answer|target|label|output|response|completion"
LIKE_RIVALS = "incorrect|wrong|other|distractor|rival|candidate"
LIKE_CHOICES = "choice|option|ending"
LIKE_IDS = re.compile(r"(.*[ _])?(id|idx|index)|\(unnamed first\)", re.IGNORECASE)


class UnclearFields(BadInput):
    """A row's fields do not say which is which. Only the advice that is shown is worked out."""

    def __init__(self, record: Fields, cause: str | None, is_bare: bool) -> None:
        """With no `cause`, the row is in no layout. If it `is_bare`, it needs no answer."""
        super().__init__(record, cause, is_bare)
        self.record, self._cause, self._is_bare = record, cause, is_bare

    def __str__(self) -> str:
        if self._cause:
            return self._cause
        unknown = f"its fields, {listed(list(self.record))}, are in no layout that is known"
        prompt = likeliest_prompt(self.record)
        if self._is_bare:
            return (
                f"{unknown}. Name the one that holds the prompt, as in {_column('prompt', prompt)}"
            )
        options = _for_cells(self.record, prompt)
        if options is None:
            return (
                f"{unknown}, and none seems to be an answer. Name them with "
                f"{_column('prompt', prompt)} --column target=NAME. "
                "Prompts with no answer need a rule, such as --rule or --one-of"
            )
        return (
            f"{unknown}. Say which is which, as in {options}. "
            "To put words around each prompt, add a --template, such as 'Q: {} A:'"
        )


def likeliest_prompt(record: Fields) -> str:
    texts = [name for name in _filled(record) if isinstance(record[name], str)]
    named = (name for like in LIKE_PROMPTS for name in _like(like, texts))
    return next(named, texts[0] if texts else "NAME")


def separator_in(text: str) -> str | None:
    """What seems to part a list that has no `|`."""
    return None if "|" in text else next((mark for mark in ";," if mark in text), None)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    shown = (repr(name[:CHARACTERS_SHOWN]) for name in names[:NAMES_SHOWN])
    return (", ".join(shown) or "none") + more


def _for_cells(record: Fields, prompt: str) -> str | None:
    others = [name for name in _filled(record) if name != prompt]
    rivals, choices = _like(LIKE_RIVALS, others), _like(LIKE_CHOICES, others)
    answers = [name for name in others if name not in rivals + choices]
    answers = [name for name in answers if isinstance(record[name], str | int)]
    named = (name for like in LIKE_TARGETS for name in _like(like, answers))
    target = next(named, answers[-1] if answers else None)
    if target is None:
        return None
    asked, answer, field = (
        ("question", "answer", "choices") if choices else ("prompt", "target", "candidates")
    )
    lists = choices or rivals
    options = [_column(asked, prompt), _column(answer, target)]
    options += [_column(field, name) for name in lists[:NAMES_SHOWN]]
    only = record[lists[0]] if len(lists) == 1 else None
    separator = separator_in(only) if isinstance(only, str) and only[0] != "[" else None
    if separator:
        options.append(f"--list-separator '{separator}'")
    return " ".join(options)


def _filled(record: Fields) -> list[str]:
    names = (name for name, value in record.items() if value is not None and value != "")
    return [name for name in names if not LIKE_IDS.fullmatch(name)]


def _like(pattern: str, names: Iterable[str]) -> list[str]:
    """Those with a word that begins so."""
    return [name for name in names if re.search(f"(?<![a-z])({pattern})", name.lower())]


def _column(field: str, name: str) -> str:
    return f"--column {field}={shlex.quote(name[: 2 * CHARACTERS_SHOWN])}"
