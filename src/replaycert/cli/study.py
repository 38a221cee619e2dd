"""`study p3c`, `study offset` and `explain`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from replaycert.cli import options
from replaycert.cli.output import NEGATIVE, SUCCESS, print_json
from replaycert.defaults import store_path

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


@click.group()
def study() -> None:
    """Ask why steering works, in a study that is sealed and logged.

    \b
    Example:
      replaycert study offset examples/capitals.toml
    """


@study.group(cls=_RunsByDefault)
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
    from replaycert.formats.p3c_plan import SHIPPED

    click.echo(SHIPPED.read_text("utf-8"), nl=False)


def _p3c_command(name: str, summary: str, *more: Any) -> None:
    example = f"\b\nExample:\n  replaycert study p3c {name} mine.toml"

    @p3c.command(name, help=f"{summary}\n\n{example}", short_help=summary)
    @options.together(*more, p3c_options)
    def command(as_json: bool, **given: Any) -> int:
        from replaycert.cli.study_view import conduct

        def act(advance: Any) -> Any:
            from replaycert.protocols.p3c import P3C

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
    from replaycert.formats.p3c_records import read_records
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
        from replaycert.cli.study_view import print_sections
        from replaycert.report.findings import Section
        from replaycert.report.p3c import JUDGED, candidate_rows

        click.secho(f"{len(passed)} of {len(candidates)} candidates pass", bold=True)
        print_sections(
            [Section("Measured", "", ("candidate", *JUDGED), candidate_rows(candidates))]
        )
    return SUCCESS if passed else NEGATIVE


@study.command()
@click.argument("plan", type=options.FILE)
@options.out
@options.planned_model
@running
def offset(as_json: bool, **given: Any) -> int:
    """Fit a prefix's mean offset, and test whether it makes the model compute anything.

    \b
    Example:
      replaycert study offset examples/capitals.toml --out capitals/
    """
    import replaycert
    from replaycert.cli.study_view import conduct

    return conduct(lambda advance: replaycert.study_offset(on_progress=advance, **given), as_json)


@click.command()
@click.argument("run_id")
@click.option(
    "--other",
    "others",
    multiple=True,
    help="A target to compare the energy with. Give one flag for each.",
)
@click.option(
    "--controls",
    type=click.IntRange(1, 256),
    default=8,
    show_default=True,
    help="Random directions.",
)
@options.out
@options.logged_model
@running
def explain(as_json: bool, **given: Any) -> int:
    """Ask why a certified action works: the direct path, frozen updates, ablations and controls.

    \b
    Example:
      replaycert explain 5f0c2a91 --other Madrid
    """
    import replaycert
    from replaycert.audit.run import Run
    from replaycert.audit.store import Store

    with closing(Store(store_path(given["store"]))) as store:
        Run.find(store, given["run_id"])  # before the slow imports
    from replaycert.cli.study_view import conduct

    return conduct(lambda advance: replaycert.explain(on_progress=advance, **given), as_json)
