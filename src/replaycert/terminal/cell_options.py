"""The options of every command that reads a file of cells."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import click
from msgspec import Meta

from replaycert.terminal import options
from replaycert.terminal.chat_options import ChatOptions, chat_options
from replaycert.terminal.declaration import DeclaredParameter, Option
from replaycert.terminal.output import printable

if TYPE_CHECKING:
    from replaycert.formats.cells.cells import Cells
    from replaycert.rules.rule import Rule


def _columns(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for pair in given:
        field, equals, name = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not FIELD=NAME, such as prompt=text")
        columns.setdefault(field.strip().lower(), []).append(name)
    return columns


_layout_options = options.together(
    click.option(
        "--column",
        "columns",
        metavar="FIELD=NAME",
        multiple=True,
        callback=_columns,
        help="Read our FIELD from the file's NAME, as in prompt=text. Repeat it for a list.",
    ),
    click.option(
        "--answers-from",
        metavar="0|1",
        type=click.IntRange(0, 1),
        help="The number of a question's first option.",
    ),
    click.option(
        "--list-separator",
        metavar="MARK",
        help="What parts the rivals or options in one field.  [default: |]",
    ),
    click.option("--template", help="Makes a prompt: {} is a row's input, and {name} a field."),
    click.option("--chat", is_flag=True, help="Send each prompt as a user's chat message."),
    chat_options,
    click.option("--limit", type=click.IntRange(1), help="Read only this many usable cells."),
    options.encoding,
)
StudySeed = Annotated[
    int, Meta(ge=0, le=2**31 - 8), Option("For whatever is drawn at random.", default=0)
]
SkipUnusable = Annotated[bool, Option("Go on without rows that cannot be used.", default=False)]

cell_options = options.together(
    click.argument("file", metavar="CELLS", type=options.FILE), _layout_options
)
"""For a declared function, which has a `StudySeed` and a `SkipUnusable` of its own."""
reading_options = options.together(
    _layout_options,
    DeclaredParameter.keyword("skip_unusable", SkipUnusable).declare(),
    DeclaredParameter.keyword("seed", StudySeed).declare(),
)


@dataclass(frozen=True)
class CellOptions:
    file: Path
    columns: dict[str, list[str]]
    answers_from: int | None
    list_separator: str | None
    template: str | None
    chat: bool
    conversation: ChatOptions
    limit: int | None
    skip_unusable: bool
    encoding: str
    seed: int

    def read(self, rule: "Rule | None" = None, prompts_only: bool = False) -> "Cells":
        from replaycert.formats.cells.reading import read_cells

        cells = read_cells(
            self.file,
            rule=rule,
            template=self.template,
            chat=self.chat,
            system=self.conversation.system,
            tools=self.conversation.read_tools(),
            chat_template_kwargs=self.conversation.read_kwargs(),
            limit=self.limit,
            seed=self.seed,
            encoding=self.encoding,
            columns=self.columns,
            answers_from=self.answers_from,
            list_separator=self.list_separator,
            prompts_only=prompts_only,
        )
        for note in cells.notes:
            click.echo(printable(f"{cells.name}: {note}"), err=True)
        if "\\n" in (self.template or ""):
            advice = "The template's \\n is two characters. In bash, $'\\n' is a newline."
            click.echo(advice, err=True)
        return cells
