"""The tools that a reply may call, and how its model writes a call."""

import re
from typing import NamedTuple

from replaycert.errors import BadInput
from replaycert.wire.encoding import Record
from replaycert.wire.v2 import MAX_TOOLS, JsonObject, require_json

MAX_PART_CHARACTERS = 200
"""Of a tool's name, and of each text of a format."""
GAP = re.compile(r'\s+|(?<=\{)|(?=\})|(?<=":)|(?<=",)')


class Parameters(Record, frozen=True):
    """The texts around each argument, where the arguments are not one JSON object."""

    before_key: str
    after_key: str
    after_value: str


class CallFormat(Record, frozen=True, kw_only=True):
    """`marker`, `first`, a name, `after_name`, its arguments, and then `last` or `between`."""

    marker: str = ""
    """It opens a call wherever it stands."""
    needs_marker: bool = False
    """If not, a reply is also a call if it begins with `first`, a tool's name and `after_name`."""
    first: str = '{"name": "'
    after_name: str = '", "arguments": '
    between: str | None = '}\n{"name": "'
    """Up to the next call's name. None if a reply has one call at most."""
    last: str = "}"
    parameters: Parameters | None = None

    @property
    def texts(self) -> list[str]:
        texts = [self.marker, self.first, self.after_name, self.between or "", self.last]
        around = self.parameters
        return texts + ([around.before_key, around.after_key, around.after_value] if around else [])

    def check(self) -> None:
        if any(len(each) > MAX_PART_CHARACTERS for each in self.texts):
            raise BadInput(f"each text of a format has {MAX_PART_CHARACTERS} characters at most")
        needed = [self.after_name, *([self.marker] if self.needs_marker else [])]
        if around := self.parameters:
            needed += [around.before_key, around.after_key, around.after_value, self.last]
        if not all(each.strip() for each in needed):
            raise BadInput("a call's format has a blank text where a reader needs a mark")


class Calls(Record, frozen=True, kw_only=True):
    """From where a call opens, the reply holds nothing but whole, valid calls."""

    tools: JsonObject
    """The schema of each one's arguments, by its name. It is checked when the tool is called."""
    required: bool = False
    format: CallFormat = CallFormat()

    def check(self) -> None:
        if not 0 < len(self.tools) <= MAX_TOOLS:
            raise BadInput(f"`calls` needs 1 to {MAX_TOOLS} tools")
        for name, schema in self.tools.items():
            if not (0 < len(name) <= MAX_PART_CHARACTERS and re.fullmatch(r'[^"\\<>\s]+', name)):
                raise BadInput(
                    f"a tool's name has 1 to {MAX_PART_CHARACTERS} characters, and no white space, "
                    f"quote, backslash or angle bracket: {name[:100]!r}"
                )
            if not isinstance(schema, dict):
                raise BadInput(f"the `parameters` of {name!r} are not a schema")
        try:
            require_json(self.tools)
        except ValueError as error:
            raise BadInput(f"the tools cannot be used: {error}") from error
        self.format.check()


class Call(NamedTuple):
    name: str
    arguments: str
    """The text of a JSON object."""


def pieces(text: str) -> list[str]:
    """White space may stand between any two. The first and the last may be empty."""
    first, *rest = GAP.split(text)
    return [first, *filter(None, rest[:-1]), *rest[-1:]]
