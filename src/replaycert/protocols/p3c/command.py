"""`study p3c`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from replaycert.protocols.frame.command import print_sections, run_and_print
from replaycert.protocols.frame.report import StudyReport
from replaycert.protocols.p3c import effects
from replaycert.protocols.p3c.figures import Tested, passing, tests_json
from replaycert.protocols.p3c.records_file import read_records
from replaycert.protocols.p3c.report import family_section
from replaycert.protocols.p3c.study import P3C
from replaycert.protocols.p3c.wording import SHIPPED
from replaycert.terminal import options
from replaycert.terminal.declaration import arguments_of, options_of
from replaycert.terminal.output import NEGATIVE, SUCCESS, print_json

STAGE_SUMMARIES = {
    "construction": "Seal the plan, screen, localise and test. Then freeze what passed.",
    "confirmation": "Open the confirmation split, once, and test what is eligible in it.",
    "replication": "Repeat the selected candidate in the other back ends and precision.",
}


class _RunsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_named = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if is_named else ["run", *args])


@click.group(cls=_RunsByDefault)
def p3c() -> None:
    """Test whether an operation transfers between symbolic domains. With no command, `run`.

    Without a PLAN, each command uses the one that `plan` prints.

    \b
    Example:
      replaycert study p3c plan > mine.toml && replaycert study p3c mine.toml --out p3c/
    """


@p3c.command("plan")
def print_plan() -> None:
    """Print a plan to edit.

    \b
    Example:
      replaycert study p3c plan > mine.toml
    """
    click.echo(SHIPPED.read_text("utf-8"), nl=False)


def _add_command(name: str, summary: str, method: Callable[..., StudyReport]) -> None:
    example = f"\b\nExample:\n  replaycert study p3c {name} mine.toml"

    @p3c.command(name, help=f"{summary}\n\n{example}", short_help=summary)
    @options_of(P3C, omit=["out"] if method is P3C.design else [])
    @options.output
    def command(as_json: bool, **given: Any) -> int:
        study = P3C(**arguments_of(P3C, given))
        return run_and_print(lambda advance: method(study, on_progress=advance), as_json)


_add_command("design", "Screen the wording on the design split. It binds nothing.", P3C.design)
_add_command(
    "seal", "Freeze the plan and both splits' prompts in the log.", lambda study, **_: study.seal()
)
_add_command("run", "Seal the plan and run every stage that is left.", P3C.run)
for _stage, _summary in STAGE_SUMMARIES.items():
    _add_command(_stage, _summary, partial(P3C.run, stage=_stage))


@p3c.command()
@click.argument("records", metavar="RECORDS.csv", type=options.FILE)
@options.encoding
@options.output
def adjudicate(records: Path, encoding: str, as_json: bool) -> int:
    """Judge one split's records from any tool. This needs no model, and logs nothing.

    \b
    Example:
      replaycert study p3c adjudicate confirmation.csv --json
    """
    measured = read_records(records, encoding)
    family = {name: Tested(adjusted) for name, adjusted in effects.adjudicate(measured).items()}
    ignored = ", ".join(sorted(measured.keys() - family.keys()))
    if ignored:
        click.echo(f"The abstract route cannot pass, and is left out: {ignored}", err=True)
    passed = passing(family)
    if as_json:
        status = "pass" if passed else "fail"
        print_json({"status": status, "passed": passed, "candidates": tests_json(family)})
    else:
        click.secho(f"{len(passed)} of {len(family)} candidates pass", bold=True)
        print_sections([family_section("Measured", family)])
    return SUCCESS if passed else NEGATIVE
