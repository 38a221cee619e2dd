"""A study's command: its declared function under a progress bar, and its report for a person."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from replaycert.protocols.frame.report import StudyReport
from replaycert.report.page import figure
from replaycert.report.section import Section
from replaycert.terminal import options
from replaycert.terminal.declaration import arguments_of, options_of
from replaycert.terminal.number_lists import NumberListCommand
from replaycert.terminal.output import EXIT_CODES, print_facts, print_json, print_verdict, printable
from replaycert.terminal.progress import study_progress


def command_of(name: str, study: Callable[..., StudyReport]) -> click.Command:
    """Its help is the function's docstring, which ends with an example."""
    about = (inspect.getdoc(study) or "").replace("\nExample:", "\n\b\nExample:")

    @click.command(name, cls=NumberListCommand, help=about)
    @options_of(study)
    @options.output
    def command(as_json: bool, **given: Any) -> int:
        arguments = arguments_of(study, given)
        return run_and_print(lambda advance: study(**arguments, on_progress=advance), as_json)

    return command


def run_and_print(study: Callable[[Any], StudyReport], as_json: bool) -> int:
    """`study` is given the function that advances the bar."""
    with study_progress("Checking the inputs and loading the model") as advance:
        report = study(advance)
    if as_json:
        print_json(report.to_dict())
    else:
        print_verdict(report.status, report.detail, report.caveats)
        print_sections(section for section in report.sections if section.is_brief)
        click.echo()
        print_facts(
            ("model", report.model), ("study", report.study_id), ("report", str(report.page))
        )
    return EXIT_CODES[report.status]


def print_sections(sections: Iterable[Section]) -> None:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 160
    for title, note, header, rows, *_ in sections:
        console.print(Text.assemble("\n", (title, "bold")))
        if note:
            console.print(Text(printable(note), "dim"), width=min(console.width, 100))
        if rows:
            columns = (
                Column(Text(name), overflow="fold") for name in header or [""] * len(rows[0])
            )
            table = Table(*columns, box=None, pad_edge=False, show_header=bool(header))
            for row in rows:
                table.add_row(*(Text(printable(figure(value))) for value in row))
            console.print(table)
