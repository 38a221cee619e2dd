"""`--template`: `{}` stands for a row's prompt, and `{name}` for one of its fields."""

import re
from collections.abc import Iterable, Sequence

from replaycert.errors import BadInput
from replaycert.formats.cells.row import Fields

PLACE = re.compile(r"\{([^\W\d][\w -]*)?\}")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text = text
        self.names = {name.lower() for name in PLACE.findall(text) if name}
        self.is_the_question = "{}" not in text
        """If so, it stands where the row's own question would, and any options follow it."""
        if self.is_the_question and not self.names:
            raise BadInput("the template has no {} to stand for the input, nor any {field}")

    def fields_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if name.lower() in self.names}

    def require_fields(self, names: Sequence[str], listed: str) -> None:
        missing = self.names.difference(name.lower() for name in names)
        if missing:
            raise BadInput(f"the template names {{{min(missing)}}}, and its fields are {listed}")

    def filled(self, record: Fields, prompt: str = "") -> str:
        """Braces around anything else stay as they are, since prompts often show JSON."""
        values = {name.lower(): record[name] for name in self.fields_among(record)}

        def text_of(place: re.Match[str]) -> str:
            if not place[1]:
                return prompt
            value = values.get(place[1].lower(), place[0])
            if isinstance(value, dict | list | bytes):
                raise BadInput(f"the template names {place[0]}, which is not text or a number")
            return "" if value is None else str(value)

        return PLACE.sub(text_of, self._text)
