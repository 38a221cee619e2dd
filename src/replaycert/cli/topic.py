"""`topic fit` and `topic test`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options
from replaycert.terminal.output import print_facts, print_json, printable
from replaycert.terminal.progress import progress_bar
from replaycert.terminal.startup import import_engine

if TYPE_CHECKING:
    from replaycert.engine.engine import Engine

SHOWN, SHOWN_CHARACTERS = 5, 100


@click.group()
def topic() -> None:
    """Fit and test the classifiers that a policy's [[topics]] name.

    \b
    Example:
      replaycert topic fit --on legal.txt --off plain.txt --out legal.topic
    """


@topic.command()
@click.option("--on", type=options.FILE, required=True, help="Requests on the topic: 50 or more.")
@click.option("--off", type=options.FILE, required=True, help="Requests to answer: 300 or more.")
@click.option("--out", type=options.FILE, required=True, help="The topic file to write.")
@click.option(
    "--false-alarms",
    "rate",
    metavar="RATE",
    type=float,
    default=0.03,
    show_default=True,
    help="The most that it may flag of requests like those of --off, with 95% confidence.",
)
@options.encoding
@options.model
@options.device
@options.output
def fit(
    *,
    on: Path,
    off: Path,
    out: Path,
    rate: float,
    encoding: str,
    model: str,
    revision: str | None,
    device: str,
    as_json: bool,
) -> None:
    """Learn a topic from example requests: one a line, or any file of cells.

    \b
    Example:
      replaycert topic fit --on legal.txt --off plain.txt --out legal.topic
    """
    from replaycert.certs.json_values import to_json_values
    from replaycert.formats.destination import check_destination
    from replaycert.formats.topic_examples import read_examples
    from replaycert.formats.topic_file import read_topic_file, write_topic_file

    if not 0.0001 <= rate <= 0.5:
        raise click.BadParameter("it is a share from 0.0001 to 0.5", param_hint="--false-alarms")
    check_destination(out, "a topic file", read_topic_file)
    examples = read_examples(on, off, encoding)
    with progress_bar("Loading the model") as advance:
        engine = _load(model, revision, device)
        from replaycert.runtime.topic_fitting import examples_needed, fit_topic

        found = fit_topic(engine, examples, rate, advance)
    write_topic_file(out, found)
    fitted = found.fitted
    if fitted.rate_at_most > rate:
        click.echo(
            f"Warning: {fitted.off:,} examples off the topic can promise only "
            f"{fitted.rate_at_most:.1%} false alarms. "
            f"To promise {rate * 100:g}% takes {examples_needed(rate):,}.",
            err=True,
        )
    if 2 * fitted.found < fitted.on:
        click.echo(
            "Warning: it misses most of the topic. Give more examples or a narrower topic, "
            "and see that --off holds nothing of it.",
            err=True,
        )
    if as_json:
        shown = {"file": str(out), "model": found.model, "weights": found.weights}
        chosen = {"block": found.block, "threshold": found.threshold}
        print_json(shown | chosen | to_json_values(fitted))
        return
    print_facts(
        ("topic", str(out)),
        ("model", f"{found.model} {found.weights[:16]}"),
        ("block", f"{found.block} of {engine.identity.depth}"),
        ("threshold", f"{found.threshold:.2f}"),
        ("found", f"{_share(fitted.found, fitted.on)} on the topic, each held out"),
        ("false alarms", f"{_share(fitted.false_alarms, fitted.off)} off it, each held out"),
        ("", f"at most {fitted.rate_at_most:.1%} of requests like those, with 95% confidence"),
    )


@topic.command()
@click.argument("topic_file", type=options.FILE)
@click.argument("file", type=options.FILE)
@options.encoding
@options.fitted_model
@options.device
@options.output
def test(
    *,
    topic_file: Path,
    file: Path,
    encoding: str,
    model: str | None,
    revision: str | None,
    device: str,
    as_json: bool,
) -> None:
    """Count the requests of FILE that a topic flags, as a policy would.

    \b
    Example:
      replaycert topic test legal.topic last-week.txt
    """
    from replaycert.formats.cells.reading import read_requests
    from replaycert.formats.topic_file import read_topic_file
    from replaycert.rules.topic import Topic

    saved, cells = read_topic_file(topic_file), read_requests(file, encoding)
    tested = Topic(name=topic_file.stem, head=saved.head)
    if model in (None, saved.model):
        revision = revision or saved.revision
    scores, flagged = [], []
    with progress_bar("Loading the model") as advance:
        engine = _load(model or saved.model, revision, device)
        from replaycert.runtime.topics import score_cells

        for number, (fp32, bf16) in enumerate(score_cells(engine, [tested], cells)):
            scores.append(max(fp32 + bf16))
            if tested.head.flags(fp32 + bf16):
                flagged.append(number)
            advance(len(scores), len(cells))
    if as_json:
        counts = {"flagged": len(flagged), "total": len(cells)}
        print_json(counts | {"threshold": saved.threshold, "scores": scores})
        return
    print_facts(
        ("flagged", _share(len(flagged), len(cells))), ("threshold", f"{saved.threshold:.2f}")
    )
    passed = set(range(len(cells))) - set(flagged)
    for title, numbers in (("Flagged", flagged), ("Not flagged", passed)):
        nearest = sorted(numbers, key=lambda n: abs(scores[n] - saved.threshold))[:SHOWN]
        if nearest:
            click.echo(f"\n{title}, nearest the threshold:")
        for n in nearest:
            click.echo(f"{scores[n]:7.2f}  {printable(cells[n].prompt_text[:SHOWN_CHARACTERS])}")


def _load(model: str, revision: str | None, device: str) -> "Engine":
    import_engine()
    from replaycert.engine.loading import load
    from replaycert.model.source import ModelSource

    engine = load(ModelSource(model, revision, device))
    click.get_current_context().call_on_close(engine.close)
    return engine


def _share(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"
