"""The options of every command that reads a file of cells."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options
from replaycert.terminal.chat_options import ChatOptions, chat_options
from replaycert.terminal.output import printable

if TYPE_CHECKING:
    from replaycert.formats.cohort_file import Cells
    from replaycert.rules.rule import Rule

cell_options = options.together(
    click.argument("file", metavar="CELLS", type=options.FILE),
    click.option("--template", help="Makes each row's input a prompt; {} stands for the input."),
    click.option("--chat", is_flag=True, help="Send each prompt as a user's chat message."),
    chat_options,
    click.option("--limit", type=click.IntRange(1), help="Read only this many usable cells."),
    click.option("--skip-unusable", is_flag=True, help="Go on without rows that cannot be used."),
    options.encoding,
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31 - 8),
        default=0,
        help="For whatever is drawn at random.",
    ),
)


@dataclass(frozen=True)
class CellOptions:
    file: Path
    template: str | None
    chat: bool
    conversation: ChatOptions
    limit: int | None
    skip_unusable: bool
    encoding: str
    seed: int

    def read(self, rule: "Rule | None" = None) -> "Cells":
        from replaycert.formats.cohort_file import read_cells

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
        )
        for column in cells.ignored_columns:
            click.echo(printable(f"{self.file}: the column {column!r} is ignored"), err=True)
        if "\\n" in (self.template or ""):
            advice = "The template's \\n is two characters. In bash, $'\\n' is a newline."
            click.echo(advice, err=True)
        return cells
