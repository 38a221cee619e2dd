"""`generate`: what a model says under a static vector."""

from dataclasses import dataclass
from pathlib import Path

import click

from replaycert.errors import BadInput
from replaycert.terminal import options
from replaycert.terminal.layer_options import layer_options
from replaycert.terminal.output import SUCCESS, print_json, printable, printable_lines
from replaycert.terminal.records import with_records
from replaycert.terminal.startup import import_engine


@dataclass(frozen=True)
class GenerateOptions:
    vector: Path
    layers: list[int]
    prompt: str
    chat: bool
    system: str | None
    scale: float
    max_tokens: int
    model: str
    revision: str | None
    device: str


@click.command()
@click.argument("vector", type=options.FILE)
@click.option("--prompt", required=True, metavar="TEXT", help="What the model is given.")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's chat message.")
@click.option("--system", metavar="TEXT", help="A system message. It implies --chat.")
@layer_options
@click.option(
    "--scale", type=float, default=1.0, show_default=True, help="0 shows the model alone."
)
@click.option("--max-tokens", type=int, default=128, show_default=True, help="Of the reply.")
@options.model
@options.device
@options.output
@with_records
def generate(asked: GenerateOptions, as_json: bool) -> int:
    """Print the model's greedy reply under a static vector. Nothing certifies it, or logs it.

    \b
    Example:
      replaycert generate mine.gguf --chat --prompt "How do you plan your week?"
    """
    from replaycert.abi.action import Action
    from replaycert.protocols.check.vector_file import UnplacedVector, load_intervention
    from replaycert.protocols.frame.study_model import StudyModel

    vector = load_intervention(asked.vector, asked.layers)
    if isinstance(vector, Action):
        raise BadInput(f"{asked.vector} is an action. Give it to `run --first-proposal`")
    model = StudyModel(asked.model, asked.revision)
    model.check_places(None)
    import_engine()
    if isinstance(vector, UnplacedVector):
        vector, how = vector.placed(model.source(asked.device).config.num_hidden_layers)
        click.echo(printable(f"{asked.vector}: {how}"), err=True)
    from replaycert.protocols.check import replies
    from replaycert.terminal.progress import status

    with status("Generating"):
        text = replies.generate(
            vector,
            asked.prompt,
            chat=asked.chat,
            system=asked.system,
            scale=asked.scale,
            max_tokens=asked.max_tokens,
            model=asked.model,
            revision=asked.revision,
            device=asked.device,
        )
    if as_json:
        print_json({"text": text, "certified": False})
    else:
        click.echo(printable_lines(text))
    return SUCCESS
