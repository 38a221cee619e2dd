"""`generate`: what a model says under a static vector."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from replaycert.errors import BadInput
from replaycert.terminal import options
from replaycert.terminal.layer_options import layer_options
from replaycert.terminal.output import SUCCESS, print_json, printable, printable_lines
from replaycert.terminal.records import with_records
from replaycert.terminal.sampling_options import SamplingOptions, sampling_options
from replaycert.terminal.startup import import_engine


@dataclass(frozen=True)
class GenerateOptions:
    vector: Path
    layers: list[int]
    prompts: tuple[str, ...]
    file: Path | None
    encoding: str
    chat: bool
    system: str | None
    scale: float
    max_tokens: int
    sampling: SamplingOptions
    model: str
    revision: str | None
    device: str


@click.command()
@click.argument("vector", type=options.FILE)
@click.option(
    "--prompt",
    "prompts",
    metavar="TEXT",
    multiple=True,
    help="What the model is given. Repeat it for a batch.",
)
@click.option("--prompts", "file", type=options.FILE, help="One a line, or any file of cells.")
@options.encoding
@click.option("--chat", is_flag=True, help="Send each prompt as a user's chat message.")
@click.option("--system", metavar="TEXT", help="A system message. It implies --chat.")
@layer_options
@click.option(
    "--scale", type=float, default=1.0, show_default=True, help="0 shows the model alone."
)
@click.option("--max-tokens", type=int, default=128, show_default=True, help="Of each reply.")
@sampling_options
@options.model
@options.device
@options.output
@with_records
def generate(asked: GenerateOptions, as_json: bool) -> int:
    """Print the model's replies under a static vector. Nothing certifies them, or logs them.

    \b
    Example:
      replaycert generate mine.gguf --chat --prompt "How do you plan your week?"
      replaycert generate mine.gguf --chat --prompts questions.txt --temperature 0.8 --seed 1
    """
    from replaycert.abi.action import Action
    from replaycert.certs.cell import Cell
    from replaycert.formats.cells.reading import read_requests
    from replaycert.formats.vector_file import UnplacedVector
    from replaycert.protocols.check.intervention_file import load_intervention
    from replaycert.protocols.frame.study_model import StudyModel

    if bool(asked.prompts) == bool(asked.file):
        raise click.UsageError("Give either --prompt or --prompts.")
    asked.sampling.sampling()  # which refuses a cut or a seed with no temperature
    cells = [Cell(prompt=prompt) for prompt in asked.prompts]
    if asked.file:
        cells = read_requests(asked.file, asked.encoding)
    vector = load_intervention(asked.vector, asked.layers)
    if isinstance(vector, Action):
        raise BadInput(f"{asked.vector} is an action. Give it to `run --first-proposal`")
    model = StudyModel(asked.model, asked.revision)
    model.check_places(None)
    import_engine()
    if isinstance(vector, UnplacedVector):
        vector, how = vector.placed(model.source(asked.device).config.num_hidden_layers)
        click.echo(printable(f"{asked.vector}: {how}"), err=True)
    from replaycert.protocols.check import generation
    from replaycert.terminal.progress import progress_bar

    with progress_bar("Generating") as advance:
        texts = generation.generate(
            vector,
            cells,
            chat=asked.chat,
            system=asked.system,
            scale=asked.scale,
            max_tokens=asked.max_tokens,
            **asdict(asked.sampling),
            model=asked.model,
            revision=asked.revision,
            device=asked.device,
            on_reply=lambda index, _: advance(index + 1, len(cells), "Generating"),
        )
    if len(asked.prompts) == 1:
        _print_one(texts[0], as_json)
    else:
        _print_many([cell.prompt_text for cell in cells], texts, as_json)
    return SUCCESS


def _print_one(text: str, as_json: bool) -> None:
    if as_json:
        print_json({"text": text, "certified": False})
    else:
        click.echo(printable_lines(text))


def _print_many(prompts: Sequence[str], texts: Sequence[str], as_json: bool) -> None:
    pairs = zip(prompts, texts, strict=True)
    if as_json:
        replies = [{"prompt": prompt, "text": text} for prompt, text in pairs]
        print_json({"replies": replies, "certified": False})
    else:
        shown = (f"> {printable(prompt)}\n{printable_lines(text)}" for prompt, text in pairs)
        click.echo("\n\n".join(shown))
