"""`study p3c`."""

from pathlib import Path
from typing import Any

import click

from replaycert.terminal import options
from replaycert.terminal.output import NEGATIVE, SUCCESS, print_json

running = options.together(options.device, options.store, options.key_file, options.output)
p3c_options = options.together(
    click.argument("plan", type=options.FILE, required=False), options.planned_model, running
)
STAGES = {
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
    from replaycert.protocols.p3c.wording import SHIPPED

    click.echo(SHIPPED.read_text("utf-8"), nl=False)


def _p3c_command(name: str, summary: str, *more: Any) -> None:
    example = f"\b\nExample:\n  replaycert study p3c {name} mine.toml"

    @p3c.command(name, help=f"{summary}\n\n{example}", short_help=summary)
    @options.together(*more, p3c_options)
    def command(as_json: bool, **given: Any) -> int:
        from replaycert.protocols.lifecycle.view import conduct

        def act(advance: Any) -> Any:
            from replaycert.protocols.p3c.api import P3C

            whole = P3C(**given)
            if name in ("design", "seal"):
                return whole.design(advance) if name == "design" else whole.seal()
            return whole.run(None if name == "run" else name, advance)

        return conduct(act, as_json)


_p3c_command("design", "Screen the wording on the design split. It binds nothing.")
_p3c_command("seal", "Freeze the plan and both splits' prompts in the log.", options.out)
_p3c_command("run", "Seal the plan and run every stage that is left.", options.out)
for _stage, _summary in STAGES.items():
    _p3c_command(_stage, _summary, options.out)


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
    from replaycert.protocols.p3c.records_file import read_records
    from replaycert.verdicts.p3c import effects

    measured = read_records(records, encoding)
    candidates = effects.adjudicate(measured)
    if ignored := sorted(measured.keys() - candidates.keys()):
        click.echo(
            f"The abstract route cannot pass, and is left out: {', '.join(ignored)}", err=True
        )
    passed = [name for name, judged in candidates.items() if judged["passed"]]
    if as_json:
        print_json(
            {"status": "pass" if passed else "fail", "passed": passed, "candidates": candidates}
        )
    else:
        from replaycert.protocols.lifecycle.view import print_sections
        from replaycert.protocols.p3c.report import JUDGED, candidate_rows
        from replaycert.report.section import Section

        click.secho(f"{len(passed)} of {len(candidates)} candidates pass", bold=True)
        print_sections(
            [Section("Measured", "", ("candidate", *JUDGED), candidate_rows(candidates))]
        )
    return SUCCESS if passed else NEGATIVE


COMMANDS = ()
STUDY_COMMANDS = (p3c,)
