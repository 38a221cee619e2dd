"""`check` and `fit`: one intervention on many prompts."""

import re
from pathlib import Path
from typing import Any

import click

import replaycert
from replaycert.terminal import options


class _Scales(click.Command):
    """Reads `--scale 1 2 -4` as three options, which click cannot do by itself."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelt: list[str] = []
        for word in args:
            is_number = re.fullmatch(r"-?[\d.][\d.,e-]*", word)
            spelt += ["--scale", word] if is_number and spelt[-2:-1] == ["--scale"] else [word]
        return super().parse_args(ctx, spelt)


def _numbers(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[float]:
    return [click.FLOAT(word) for words in given for word in words.split(",")]


shared = options.together(
    options.cells,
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
        "--benign", type=options.FILE, help="Unrelated prompts, one a line, to measure KL on."
    ),
    options.model,
    options.protocol,
    options.device,
    options.store,
    options.key_file,
    options.output,
)


@click.command(cls=_Scales)
@click.argument("intervention", metavar="ACTION_OR_VECTOR", type=options.FILE)
@click.option(
    "--layer",
    type=click.IntRange(0),
    help="The block whose output a bare vector is added to, from 0.",
)
@click.option("--out", "report", metavar="DIR", type=options.FOLDER, help=options.RESULTS_HELP)
@shared
def check(intervention: Path, layer: int | None, as_json: bool, **given: Any) -> int:
    """Replay one action or static vector on every cell, beside its controls. Nothing is searched.

    It reads action files, GGUF control vectors, safetensors, .npy and .pt.

    \b
    Example:
      replaycert check honest.gguf questions.jsonl --scale 1 2 4 --benign chat.txt
    """
    from replaycert.protocols.lifecycle.view import conduct

    settings = _read(given)

    def study(advance: Any) -> Any:
        loaded = replaycert.load_intervention(intervention, layer)
        return replaycert.check(loaded, name=str(intervention), on_progress=advance, **settings)

    return conduct(study, as_json)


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
    help="Of the distinct prompts.",
)
@click.option("--static", is_flag=True, help="Make a mean-difference vector, and not an action.")
@click.option(
    "--layer",
    "layers",
    type=click.IntRange(0),
    multiple=True,
    help="A block for --static. Give one flag for each.  [default: the middle one]",
)
@click.option(
    "--updates",
    type=click.IntRange(1, 10_000),
    default=48,
    show_default=True,
    help="Of an action's search.",
)
@click.option("--report", metavar="DIR", type=options.FOLDER, help=options.RESULTS_HELP)
@shared
def fit(as_json: bool, **given: Any) -> int:
    """Fit one action that certifies on many cells, and check it on prompts that were held out.

    \b
    Example:
      replaycert fit examples/forty-two.jsonl --protocol paper --out forty-two.safetensors
    """
    from replaycert.protocols.lifecycle.view import conduct

    settings = _read(given)
    return conduct(lambda advance: replaycert.fit(on_progress=advance, **settings), as_json)


def _read(given: dict[str, Any]) -> dict[str, Any]:
    from replaycert.formats.cohort_file import read_prompts

    given["benign"] = read_prompts(given["benign"], given["encoding"]) if given["benign"] else ()
    given["cells"], given["standard"] = (
        read_given_cells(given.pop("file"), given),
        given.pop("plan"),
    )
    return given


COMMANDS = (check, fit)
STUDY_COMMANDS = ()
