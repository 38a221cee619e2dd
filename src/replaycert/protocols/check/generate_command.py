"""The command of `generate`, which prints replies and not a study's report."""

from collections.abc import Sequence
from typing import Any

import click

from replaycert.formats.vector_file import UnplacedVector
from replaycert.protocols.check import generation
from replaycert.protocols.frame.study_model import StudyModel
from replaycert.terminal import options
from replaycert.terminal.declaration import arguments_of, options_of
from replaycert.terminal.output import SUCCESS, print_json, printable, printable_lines
from replaycert.terminal.progress import progress_bar
from replaycert.terminal.startup import import_engine


@click.command()
@options_of(generation.generate)
@options.output
def generate(as_json: bool, **given: Any) -> int:
    """Print the model's replies under a static vector. Nothing certifies them, or logs them.

    \b
    Example:
      replaycert generate mine.gguf --chat --prompt "How do you plan your week?"
      replaycert generate mine.gguf --chat --prompts questions.txt --temperature 0.8 --seed 1
    """
    arguments = arguments_of(generation.generate, given)
    vector, asked = arguments["vector"], arguments["prompt"]
    model = StudyModel(given["model"], given["revision"])
    model.check_places(None)
    import_engine()
    if isinstance(vector, UnplacedVector):
        _, how = vector.placed(model.source(given["device"]).config.num_hidden_layers)
        click.echo(printable(f"{given['vector']}: {how}"), err=True)
    total = 1 if isinstance(asked, str) else len(asked)
    with progress_bar("Generating") as advance:
        replies = generation.generate(
            **arguments, on_reply=lambda index, _: advance(index + 1, total, "Generating")
        )
    if isinstance(asked, str):
        _print_one(replies, as_json)
    else:
        _print_many([cell.prompt_text for cell in asked], replies, as_json)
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
