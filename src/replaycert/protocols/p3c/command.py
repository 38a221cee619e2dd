"""`study p3c`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaycert.terminal import options
from replaycert.terminal.options import StoreOptions
from replaycert.terminal.output import NEGATIVE, SUCCESS, print_json
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.protocols.p3c.study import P3C

p3c_options = options.together(
    click.argument("plan", type=options.FILE, required=False),
    options.planned_model,
    options.device,
    options.store,
    options.key_file,
    options.output,
)
STAGE_SUMMARIES = {
    "construction": "Seal the plan, screen, localise and test. Then freeze what passed.",
    "confirmation": "Open the confirmation split, once, and test what is eligible in it.",
    "replication": "Repeat the selected candidate in the other back ends and precision.",
}


@dataclass(frozen=True)
class P3COptions:
    plan: Path | None
    model: str | None
    revision: str | None
    device: str
    log: StoreOptions

    def study(self, out: Path | None = None) -> "P3C":
        from replaycert.protocols.p3c.study import P3C

        return P3C(
            self.plan,
            out,
            model=self.model,
            revision=self.revision,
            device=self.device,
            store=self.log.store,
            key_file=self.log.key_file,
        )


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
    from replaycert.protocols.p3c.wording import SHIPPED

    click.echo(SHIPPED.read_text("utf-8"), nl=False)


def _subcommand(name: str, summary: str) -> Callable[[Callable[..., Any]], click.Command]:
    example = f"\b\nExample:\n  replaycert study p3c {name} mine.toml"
    return p3c.command(name, help=f"{summary}\n\n{example}", short_help=summary)


@_subcommand("design", "Screen the wording on the design split. It binds nothing.")
@p3c_options
@with_records
def design(chosen: P3COptions, as_json: bool) -> int:
    from replaycert.protocols.frame.command import conduct

    return conduct(lambda advance: chosen.study().design(advance), as_json)


@_subcommand("seal", "Freeze the plan and both splits' prompts in the log.")
@options.out
@p3c_options
@with_records
def seal(chosen: P3COptions, out: Path | None, as_json: bool) -> int:
    from replaycert.protocols.frame.command import conduct

    return conduct(lambda _: chosen.study(out).seal(), as_json)


def _add_run_command(name: str, summary: str, stage: str | None) -> None:
    @_subcommand(name, summary)
    @options.out
    @p3c_options
    @with_records
    def run(chosen: P3COptions, out: Path | None, as_json: bool) -> int:
        from replaycert.protocols.frame.command import conduct

        return conduct(lambda advance: chosen.study(out).run(stage, advance), as_json)


_add_run_command("run", "Seal the plan and run every stage that is left.", stage=None)
for _stage, _summary in STAGE_SUMMARIES.items():
    _add_run_command(_stage, _summary, stage=_stage)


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
    from replaycert.protocols.p3c import effects
    from replaycert.protocols.p3c.figures import Tested, passing, tests_json
    from replaycert.protocols.p3c.records_file import read_records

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
        from replaycert.protocols.frame.command import print_sections
        from replaycert.protocols.p3c.report import family_section

        click.secho(f"{len(passed)} of {len(family)} candidates pass", bold=True)
        print_sections([family_section("Measured", family)])
    return SUCCESS if passed else NEGATIVE


COMMANDS = ()
STUDY_COMMANDS = (p3c,)
