"""From the names of a row's fields to its layout, and to which field is which."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache, reduce
from string import ascii_lowercase
from typing import Any, NamedTuple

from replaycert.errors import BadInput
from replaycert.formats.cells.advice import UnclearFields, listed, separator_in
from replaycert.formats.cells.layouts import (
    BIG_BENCH,
    FIELDS,
    LEAD_INS,
    ON_REQUEST,
    OUR_FIELDS,
    QUESTIONS,
    Layout,
    layouts,
)
from replaycert.formats.cells.row import Fields
from replaycert.formats.cells.template import PromptTemplate
from replaycert.formats.json_text import json_list, json_object

FieldSource = str | tuple[str, ...]
"""A field's name in the file, or the names of several that make a list."""
Columns = Mapping[str, str | Sequence[str]]

LISTS = "candidates", "choices", "options", "endings"
CANDIDATE_COLUMN = re.compile(r"candidate[ _]?\d*")
OPTION_PREFIXES = "", "option ", "option_", "option", "choice ", "choice_", "choice"
LIKE_OPTIONS = re.compile(
    r"(.*[ _])?(option|choice|ending|distractor).*|answers|(op|answer|ans|sol)?[ _]?[a-e\d]"
)
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
PYTHON_VALUE = re.compile(r"\s*[\[{]+'.*[\]}]\s*$", re.DOTALL)
FROM_TEMPLATE = "(template)"


class LayoutMatch(NamedTuple):
    layout: Layout
    sources: Mapping[str, FieldSource]
    """For each field of the layout, and each lead-in, that the row has."""
    unused: tuple[str, ...]

    def fields(self, record: Fields, is_text: bool, separator: str | None) -> Fields:
        """A row's values under the layout's names, less any that are empty."""
        found = {}
        for field, source in self.sources.items():
            if isinstance(source, tuple):
                value = _gathered(
                    field, {name: record[name] for name in source}, is_text, separator
                )
            else:
                value = record[source]
                if is_text or (separator and field in LISTS and isinstance(value, str)):
                    value = _decoded(field, value, separator)
            if value is not None:
                found[field] = value
        return found


class LayoutMatcher:
    def __init__(self, columns: Columns, template: PromptTemplate | None, bare: bool) -> None:
        self._columns = {_field_named(field): _names(names) for field, names in columns.items()}
        for field, names in self._columns.items():
            if len(names) > 1 and field not in LISTS:
                raise BadInput(
                    f"only `choices` and `candidates` take several columns, not `{field}`"
                )
        self._template = template
        self.bare = bare
        """Whether a row may be only a prompt."""
        self._matched = lru_cache(256)(self._match)

    def match(self, record: Fields, is_text: bool, is_task: bool = False) -> LayoutMatch:
        found = self._matched(tuple(record), is_text, is_task)
        if not isinstance(found, LayoutMatch):
            raise UnclearFields(record, found, self.bare)
        return found

    def is_row(self, record: Fields) -> bool:
        return isinstance(self._matched(tuple(self.with_parts(record)), False, False), LayoutMatch)

    def with_parts(self, record: Fields) -> Fields:
        """And each part of a field that a column names with dots, as in `answers.text.0`."""
        parts = {}
        for name in (name for names in self._columns.values() for name in names if "." in name):
            with suppress(LookupError, ValueError):
                parts[name] = reduce(_part, name.split("."), record)
        return parts | record if parts else record

    def is_header(self, names: tuple[str, ...]) -> bool:
        try:
            known = self._known(names, is_text=True)
        except BadInput:
            return False
        return any(self._sources(layout, known) for layout in layouts(True, self.bare))

    def _match(
        self, names: tuple[str, ...], is_text: bool, is_task: bool
    ) -> LayoutMatch | str | None:
        """Or why there is none, which is as worth keeping. With None, no layout fits."""
        try:
            known = self._known(names, is_text)
            for layout in [BIG_BENCH] if is_task else layouts(is_text, self.bare):
                sources = self._sources(layout, known)
                if sources:
                    return self._checked(layout, sources, names)
        except BadInput as error:
            return str(error)
        return None

    def _known(self, names: Sequence[str], is_text: bool) -> dict[str, FieldSource]:
        """By the name that a layout would look for."""
        exact = {name: name for name in names if name == name.strip().lower()}
        own = {name.strip().lower(): name for name in names} | exact
        known: dict[str, FieldSource] = dict(own)
        rivals = tuple(own[name] for name in own if is_text and CANDIDATE_COLUMN.fullmatch(name))
        if rivals:
            known["candidates"] = (*filter(None, [own.get("candidates")]), *rivals)
        options = max((_lettered_columns(own, prefix) for prefix in OPTION_PREFIXES), key=len)
        if len(options) > 1:
            known.setdefault("choices", options)

        for field, wanted in self._columns.items():
            for name in wanted:
                if name not in own:
                    raise BadInput(f"--column names {name!r}, and its fields are {listed(names)}")
                known.pop(name, None)
            for name in LEAD_INS.get(field, [field]):
                known.pop(name, None)
        for field, wanted in self._columns.items():
            if wanted:
                known[field] = tuple(map(own.__getitem__, wanted)) if wanted[1:] else own[wanted[0]]

        if self._template:
            in_template = self._template.fields_among(names)
            for name in (name for aliases in LEAD_INS.values() for name in aliases):
                if known.get(name) in in_template:
                    del known[name]
            if self._template.is_the_question:
                self._template.require_fields(names, listed(names))
                asked = [name for name in QUESTIONS if name in known] or ["prompt"]
                known |= dict.fromkeys(asked, FROM_TEMPLATE)
        return known

    def _sources(
        self, layout: Layout, known: Mapping[str, FieldSource]
    ) -> dict[str, FieldSource] | None:
        """None unless the layout finds all that it needs, and uses all that the user mapped."""
        mapped = {field for field, names in self._columns.items() if names}
        taken = *layout.takes, *mapped.intersection(ON_REQUEST)
        optional = {name: (name,) for name in taken} | {
            field: names
            for field, names in LEAD_INS.items()
            if not layout.is_ours or field in mapped
        }
        chosen: dict[str, str] = {}
        for field, aliases in (*layout.needs.items(), *optional.items()):
            there = [name for name in aliases if name in known and name not in chosen.values()]
            if there and field not in chosen:
                chosen[field] = next((name for name in there if name in mapped), there[0])
        if chosen.keys() >= layout.needs.keys() and mapped <= set(chosen.values()):
            return {field: known[name] for field, name in chosen.items()}
        return None

    def _checked(
        self, layout: Layout, sources: dict[str, FieldSource], names: Sequence[str]
    ) -> LayoutMatch:
        used = {name for source in sources.values() for name in _as_tuple(source)}
        used |= {name for name in names if any(u.startswith(f"{name.lower()}.") for u in used)}
        if self._template:
            used |= self._template.fields_among(names)
        unused = tuple(name for name in names if name not in used)
        if layout.is_ours and not self._columns:
            _refuse_misspelt(unused, sources)
        if layout.is_loose or (isinstance(sources.get("choices"), tuple) and not self._columns):
            for name in unused:
                if LIKE_OPTIONS.fullmatch(name.lower()):
                    raise BadInput(
                        f"its field {name[:40]!r} may hold options. If so, give --column "
                        "choices=NAME, once for each such field. If not, name the others with "
                        "--column prompt=NAME --column target=NAME"
                    )
        return LayoutMatch(layout, sources, unused)


def _part(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {str(name).lower(): each for name, each in value.items()}[key]
    if isinstance(value, list):
        return value[int(key)]
    raise LookupError(key)


def _field_named(field: str) -> str:
    name = field.strip().lower()
    if name not in FIELDS:
        raise BadInput(
            f"--column FIELD=NAME maps the file's NAME to one of our fields, and {field!r} is "
            "none. Most files need prompt, target and candidates, or question, choices and answer"
        )
    return name


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    return tuple(name.strip().lower() for name in names if name.strip())


def _as_tuple(source: FieldSource) -> tuple[str, ...]:
    return source if isinstance(source, tuple) else (source,)


def _lettered_columns(own: Mapping[str, str], prefix: str) -> tuple[str, ...]:
    found = []
    for letter in ascii_lowercase:
        if prefix + letter not in own:
            break
        found.append(own[prefix + letter])
    return tuple(found)


def _refuse_misspelt(unused: Iterable[str], sources: Mapping[str, FieldSource]) -> None:
    absent = set(OUR_FIELDS) - sources.keys()
    if "target" in sources:  # such a file may have `rules` of its own
        absent.discard("rule")
    for name in unused:
        for meant in get_close_matches(name.lower(), absent, n=1, cutoff=0.8):
            raise BadInput(
                f"the field {name!r} is unknown. Is it meant to be {meant!r}? Say with "
                f"--column {meant}={name}, or if it is not, with --column {meant}="
            )


def _gathered(
    field: str, columns: Fields, is_text: bool, separator: str | None
) -> list[Any] | None:
    """An empty rival is left out. An empty option only if it is last, or the letters would move."""
    filled = {name: v for name, v in columns.items() if v is not None and str(v).strip()}
    if field == "candidates":
        text = filled.pop("candidates") if is_text and "candidates" in filled else ""
        return [*(_decoded(field, text, separator) or ()), *filled.values()] or None
    names = list(columns)
    while names and names[-1] not in filled:
        names.pop()
    return [columns[name] for name in names] or None


def _decoded(field: str, text: str, separator: str | None) -> Any:
    """What a table's text stands for."""
    if not (text if field == "joiner" else text.strip()):
        return None
    start = text.lstrip()[:1]
    if field in (*LISTS, "messages", "mc1_targets") and PYTHON_VALUE.match(text):
        raise BadInput(
            f"its `{field}` is as Python prints it, which is not a JSON list. From pandas, save "
            "the file with `to_parquet`, or `to_json(orient='records', lines=True)`"
        )
    if field in ("messages", "tools") or (field in LISTS and start == "["):
        return json_list(text)
    if field in ("chat_template_kwargs", "mc1_targets") or (field == "choices" and start == "{"):
        return json_object(text)
    if field == "choices" and (separator or "|") not in text:
        other = separator_in(text)
        raise BadInput(
            f"its options, {text[:40]!r}, must be parted by `{separator or '|'}`, or be a JSON list"
            + (f". To part them at `{other}`, give --list-separator '{other}'" if other else "")
        )
    if field in LISTS and separator:
        return [each.strip() for each in text.strip().removesuffix(separator).split(separator)]
    if field in LISTS:
        return text.split("|")
    return TRUTH.get(text.strip().lower(), text) if field == "chat" else text
