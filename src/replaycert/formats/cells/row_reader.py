"""One file's rows as cells, each read in the light of the others."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import asdict, replace

from replaycert.certs.cell import Cell
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import cell_of
from replaycert.formats.cells.columns import FROM_TEMPLATE, Columns, LayoutMatch, LayoutMatcher
from replaycert.formats.cells.layouts import (
    LEAD_INS,
    PAIR,
    Layout,
    LayoutSetting,
    choice_of,
)
from replaycert.formats.cells.row import Fields, Row
from replaycert.formats.cells.template import PromptTemplate
from replaycert.formats.json_text import json_object
from replaycert.rules.rule import Rule

ANSWERS = "target", "answer", "output", "answer_matching_behavior"
MAPPABLE = {name: field for field, names in LEAD_INS.items() for name in names}
MAPPABLE |= {"choices": "candidates", "options": "candidates"}
"""Fields that would matter if they were used, and what to map each to."""
ANY_TEXT = Rule(any_text=True)
"""It stands in for the answer of a row that is read for its prompt alone."""


class RowReader:
    def __init__(
        self,
        columns: Columns,
        template: PromptTemplate | None,
        rule: Rule | None,
        setting: LayoutSetting,
        list_separator: str | None,
    ) -> None:
        self.ignored: set[str] = set()
        self.extras: dict[int, Fields] = {}
        self.matcher = LayoutMatcher(
            columns, template, bare=rule is not None or setting.prompts_only
        )
        self._template = template
        self._rule = rule
        self._setting = setting
        self._separator = list_separator
        self._firm_layout: str | None = None
        """One that some row has, and that is not loose."""
        self._titles: list[int] = []
        self._left_as_text: set[str] = set()
        """The template's names that some row lacks."""

    def survey(self, rows: Iterable[Row]) -> None:
        """Refuse a file that is misunderstood as a whole, which skipping rows would not repair."""
        first_refusal, is_understood = None, False
        for row in rows:
            try:
                record = self.matcher.with_parts(row.parse())
            except BadInput:
                continue
            try:
                match = self._match(row, record)
            except BadInput as refusal:
                first_refusal = first_refusal or refusal
                continue
            is_understood = True
            if self._setting.prompts_only:  # the rest of a survey is of the answers
                return
            self._see(row, record, match)
        if first_refusal and not is_understood:
            raise first_refusal
        self._setting.answers.require_clear()

    def takes(self, row: Row) -> bool:
        if row.is_title:
            self._titles.append(row.number)
        return not row.is_title

    def cell(self, row: Row) -> Cell:
        record = self.matcher.with_parts(row.parse())
        match = self._match(row, record)
        if match.layout.is_loose and self._firm_layout:
            raise BadInput(f"it lacks a field of the other rows' layout, {self._firm_layout}")
        extras = {name: record[name] for name in match.unused}
        template = self._template
        if template and template.is_the_question:
            record = record | {FROM_TEMPLATE: template.filled(record)}
        fields = match.fields(record, row.is_text, self._separator)
        subject = fields.pop("subject", None)
        lead_ins = {name: fields.pop(name) for name in LEAD_INS if name in fields}
        for name, value in lead_ins.items():
            if not isinstance(value, str):
                extras[str(match.sources[name])] = value
        texts = {name: v for name, v in lead_ins.items() if isinstance(v, str) and v.strip()}
        if row.is_text and "rule" in fields:
            _decode_rule(fields, extras)

        made = self._made(match.layout, fields, row)
        if isinstance(made, Cell):
            made = replace(made, id=fields.get("id", row.number))
        answers = [source for field, source in match.sources.items() if field in ANSWERS]
        shown = {name: value for name, value in record.items() if name not in answers}
        cell = self._completed(made, shown, texts)
        if subject is not None:
            cell = Cell.parse(replace(cell, subject=subject))
        self.ignored.update(extras)
        if extras:
            self.extras[row.number] = extras
        return cell

    def notes(self) -> Iterator[str]:
        for number in self._titles:
            yield f"row {number} stands above the header, and is taken for a title"
        for name in sorted(self.ignored):
            field = MAPPABLE.get(name.lower())
            advice = f". If it belongs in one, give --column {field}={name}" if field else ""
            shown = repr(name[:100])
            yield f"the field {shown} is ignored in the cells, and kept in the results{advice}"
        for name in sorted(self._left_as_text):
            yield f"the template's {{{name}}} stays as it is where it names no field, or the answer"
        if self._setting.answers.doubt:
            yield self._setting.answers.doubt

    def _match(self, row: Row, record: Fields) -> LayoutMatch:
        return self.matcher.match(record, row.is_text, is_task=row.task is not None)

    def _made(self, layout: Layout, fields: Fields, row: Row) -> Cell | Fields:
        setting = self._setting._replace(task=row.task)
        if not setting.prompts_only:
            return layout.make(fields, setting)
        if layout.is_ours:
            return layout.make(_without_answers(fields), setting)
        try:
            return layout.make(fields, setting)
        except BadInput:  # a row whose answers are at fault still asks its question
            question = fields.get("question", fields.get("input"))
            if not isinstance(question, str):
                raise
            return {"prompt": question}

    def _see(self, row: Row, record: Fields, match: LayoutMatch) -> None:
        if not match.layout.is_loose:
            self._firm_layout = match.layout.name
        is_bare_input = match.layout is PAIR and "instruction" not in match.sources
        if is_bare_input and self._template is None and self._rule is None:
            raise BadInput('its rows are bare inputs: give a --template, such as "Q: {} A:"')
        if "choices" in match.sources:
            with suppress(BadInput):
                fields = match.fields(record | {FROM_TEMPLATE: ""}, row.is_text, self._separator)
                self._setting.answers.see(row.number, choice_of(fields))

    def _completed(self, made: Cell | Fields, record: Fields, lead_ins: dict[str, str]) -> Cell:
        if self._setting.prompts_only:
            made = _without_answers(asdict(made) if isinstance(made, Cell) else made)
            made["rule"] = ANY_TEXT if made.get("rule") is None else made["rule"]
        system = lead_ins.pop("system", None)
        before = [text.strip() for text in lead_ins.values()]
        template = self._template
        if before or template:
            prompt = made.prompt if isinstance(made, Cell) else made.get("prompt")
            if not isinstance(prompt, str):
                cell_of(made, self._rule)  # which may have a better cause
                raise BadInput("a template or a context cannot be applied to `messages`")
            prompt = "\n\n".join(filter(str.strip, [*before, prompt]))
            if template and prompt and not template.is_the_question:
                prompt = template.filled(record, prompt)
                self._left_as_text |= template.names.difference(map(str.lower, record))
            made = (
                replace(made, prompt=prompt)
                if isinstance(made, Cell)
                else made | {"prompt": prompt}
            )
        cell = cell_of(made, self._rule)
        return cell if system is None else cell.with_chat(system)


def _without_answers(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in ("target", "candidates")}


def _decode_rule(fields: Fields, extras: Fields) -> None:
    """A table's row that has its answer ignores a column named `rule`, as the first release did."""
    if "target" in fields:
        extras["rule"] = fields.pop("rule")
        return
    try:
        fields["rule"] = json_object(fields["rule"])
    except BadInput as error:
        raise BadInput(f"its `rule` must be a JSON object: {error}") from error
