"""`check` and `fit`: one intervention on many prompts."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.protocols.check.generate_command import generate
from replaycert.terminal import options
from replaycert.terminal.cell_options import CellOptions, cell_options
from replaycert.terminal.layer_options import layer_options
from replaycert.terminal.records import with_records

if TYPE_CHECKING:
    from replaycert.formats.cells.cells import Cells
    from replaycert.protocols.check.study import Options
    from replaycert.protocols.frame.report import StudyReport
    from replaycert.protocols.frame.steps import OnProgress


class _Scales(click.Command):
    """Reads `--scale 1 2 -4` as three options, which click cannot do by itself."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt: list[str] = []
        for word in args:
            is_number = re.fullmatch(r"-?[\d.][\d.,e-]*", word)
            follows_a_scale = len(spelt) >= 2 and spelt[-2] == "--scale"
            if is_number and follows_a_scale:
                spelt.append("--scale")
            spelt.append(word)
        return super().parse_args(ctx, spelt)


def _numbers(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[float]:
    return [click.FLOAT(word) for words in given for word in words.split(",")]


shared_options = options.together(
    cell_options,
    options.plan,
    click.option(
        "--scale",
        "scales",
        metavar="X ...",
        multiple=True,
        callback=_numbers,
        help="With several, half the prompts choose one and the rest judge it.  [default: 1]",
    ),
    click.option(
        "--controls",
        type=click.IntRange(1, 256),
        default=3,
        show_default=True,
        help="Random directions.",
    ),
    click.option(
        "--benign",
        type=options.FILE,
        help="Unrelated prompts, one a line, to measure KL on.  [default: built-in ones]",
    ),
    click.option("--baseline", metavar="TEXT", help="A system prompt that it must do better than."),
    options.model,
    options.protocol,
    options.device,
    options.store,
    options.key_file,
    options.output,
)


@dataclass(frozen=True)
class SharedOptions:
    cells: CellOptions
    plan: Path | None
    scales: list[float]
    controls: int
    benign: Path | None
    baseline: str | None
    model: str
    revision: str | None
    protocol: str
    device: str
    log: options.StoreOptions
    report: Path | None
    as_json: bool


@dataclass(frozen=True)
class FitOptions:
    out: Path
    holdout: float
    static: bool
    optimise: bool
    layers: tuple[int, ...]
    updates: int
    may_miss: float
    find_limits: float | None


@click.command(cls=_Scales)
@click.argument("intervention", metavar="ACTION_OR_VECTOR", type=options.FILE)
@layer_options
@click.option("--out", "report", metavar="DIR", type=options.FOLDER, help=options.RESULTS_HELP)
@shared_options
@with_records
def check(intervention: Path, layers: list[int], shared: SharedOptions) -> int:
    """Replay one action or static vector on every cell, beside its controls. Nothing is searched.

    It reads action files, GGUF control vectors, safetensors, .npy, .npz, .pt, .pth and .bin.

    \b
    Example:
      replaycert check honest.gguf questions.jsonl --scale 1 2 4 --benign chat.txt
    """

    def study(cells: "Cells", keywords: "Options") -> "StudyReport":
        from replaycert.protocols.check import study as api
        from replaycert.protocols.check.intervention_file import load_intervention

        loaded = load_intervention(intervention, layers)
        return api.check(loaded, cells, name=str(intervention), **keywords)

    return _conduct(study, shared)


@click.command(cls=_Scales)
@click.option(
    "--out",
    required=True,
    type=options.FILE,
    help="A .safetensors file, or with --static, a .gguf.",
)
@click.option(
    "--holdout",
    metavar="SHARE",
    type=float,
    default=0.5,
    show_default=True,
    help="Of the distinct prompts. With 0, all are fitted and nothing is claimed.",
)
@click.option("--static", is_flag=True, help="Make a vector by mean difference, and not an action.")
@click.option("--optimise", is_flag=True, help="With --static, train the vector by gradient.")
@click.option(
    "--layer",
    "layers",
    type=click.IntRange(0),
    multiple=True,
    help="A block for --static. Give one flag for each.  [default: the middle one, or eight]",
)
@click.option(
    "--updates",
    type=click.IntRange(1, 10_000),
    default=48,
    show_default=True,
    help="Of an action's search, or of --optimise.",
)
@click.option(
    "--may-miss",
    metavar="SHARE",
    type=float,
    default=0.0,
    help="Of the fitting cells, which an action may give up.  [default: 0]",
)
@click.option(
    "--find-limits",
    metavar="RATE",
    type=float,
    help="Grow the limits until this share of new prompts should pass.",
)
@click.option("--report", metavar="DIR", type=options.FOLDER, help=options.RESULTS_HELP)
@shared_options
@with_records
def fit(fitting: FitOptions, shared: SharedOptions) -> int:
    """Fit one action or static vector to many cells, and check it on prompts that were held out.

    \b
    Example:
      replaycert fit examples/forty-two.jsonl --protocol paper --out forty-two.safetensors
      replaycert fit questions.jsonl --static --optimise --out mine.gguf
    """

    def study(cells: "Cells", keywords: "Options") -> "StudyReport":
        from replaycert.protocols.check import study as api

        return api.fit(
            cells,
            fitting.out,
            holdout=fitting.holdout,
            static=fitting.static,
            optimise=fitting.optimise,
            layers=fitting.layers,
            may_miss=fitting.may_miss,
            find_limits=fitting.find_limits,
            updates=fitting.updates,
            **keywords,
        )

    return _conduct(study, shared)


def _conduct(study: Callable[["Cells", "Options"], "StudyReport"], shared: SharedOptions) -> int:
    """The files of text are read first, so that a mistake in one does not wait for torch."""
    from replaycert.formats.cells.reading import read_prompts
    from replaycert.protocols.frame.command import conduct

    benign = read_prompts(shared.benign, shared.cells.encoding) if shared.benign else []
    cells = shared.cells.read()

    def run(on_progress: "OnProgress") -> "StudyReport":
        keywords: Options = {
            "scales": shared.scales,
            "controls": shared.controls,
            "benign": benign,
            "baseline": shared.baseline,
            "standard": shared.plan,
            "seed": shared.cells.seed,
            "skip_unusable": shared.cells.skip_unusable,
            "report": shared.report,
            "model": shared.model,
            "revision": shared.revision,
            "protocol": shared.protocol,
            "device": shared.device,
            "store": shared.log.store,
            "key_file": shared.log.key_file,
            "on_progress": on_progress,
        }
        return study(cells, keywords)

    return conduct(run, shared.as_json)


COMMANDS = (check, fit, generate)
STUDY_COMMANDS = ()
