"""`generate`: replies under a static vector. Nothing certifies them, and no log holds them."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import click
import msgspec
import numpy as np
from msgspec.structs import replace

from replaycert.abi.action import Action
from replaycert.abi.vector import Vector
from replaycert.certs.cell import Cell
from replaycert.certs.chat import Message
from replaycert.certs.sampling import Sampling
from replaycert.defaults import MODEL
from replaycert.errors import BadInput
from replaycert.formats.cells.cells import Cells
from replaycert.formats.cells.reading import read_requests
from replaycert.formats.protocol_file import load_protocol
from replaycert.formats.vector_file import UnplacedVector
from replaycert.protocols.check.benign import PLACEHOLDER
from replaycert.protocols.check.drafting import require_fits
from replaycert.protocols.check.intervention_file import load_intervention
from replaycert.protocols.frame.keywords import DeviceName
from replaycert.protocols.frame.study_model import AnyModel, StudyModel
from replaycert.terminal import options
from replaycert.terminal.declaration import Flags, Option, declared
from replaycert.terminal.layer_options import layer_options
from replaycert.terminal.sampling_options import sampling_options

OnePrompt = str | Sequence[dict[str, Any]] | Cell
"""Text, the messages of one conversation, or a cell, whose answer plays no part."""
ManyPrompts = Iterable[OnePrompt] | Cells


def _read_vector(vector: Path, layers: list[int]) -> Vector | UnplacedVector:
    loaded = load_intervention(vector, layers)
    if isinstance(loaded, Action):
        raise BadInput(f"{vector} is an action. Give it to `run --first-proposal`")
    return loaded


def _read_prompts(prompts: tuple[str, ...], file: Path | None, encoding: str) -> str | list[Cell]:
    if bool(prompts) == bool(file):
        raise click.UsageError("Give either --prompt or --prompts.")
    if file:
        return read_requests(file, encoding)
    return prompts[0] if len(prompts) == 1 else [Cell(prompt=prompt) for prompt in prompts]


_vector_options = options.together(click.argument("vector", type=options.FILE), layer_options)
_prompt_options = options.together(
    click.option(
        "--prompt",
        "prompts",
        metavar="TEXT",
        multiple=True,
        help="What the model is given. Repeat it for a batch.",
    ),
    click.option("--prompts", "file", type=options.FILE, help="One a line, or any file of cells."),
    options.encoding,
)


@declared
def generate(
    vector: Annotated[Vector | UnplacedVector, Flags(_vector_options, read=_read_vector)],
    prompt: Annotated[OnePrompt | ManyPrompts, Flags(_prompt_options, read=_read_prompts)],
    *,
    chat: Annotated[bool, Option("Send each prompt as a user's chat message.")] = False,
    system: Annotated[
        str | None, Option("A system message. It implies --chat.", metavar="TEXT")
    ] = None,
    scale: Annotated[float, Option("0 shows the model alone.")] = 1.0,
    max_tokens: Annotated[int, Option("Of each reply.")] = 128,
    temperature: Annotated[float | None, Flags(sampling_options)] = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    model: Annotated[AnyModel, Flags(options.model)] = MODEL,
    revision: str | None = None,
    device: DeviceName = None,
    on_reply: Callable[[int, str], object] | None = None,
) -> Any:
    """The model's reply under a static vector, or for a list of prompts, a list of replies.

    They are decoded in one batch, greedily unless there is a `temperature`. A prompt's reply does
    not depend on the others. With no `seed`, each is given its own. `on_reply` is given each
    one's index and text, in order, as they come.
    """
    if isinstance(vector, Action):
        raise BadInput("this takes a static vector. For an action, use `run --first-proposal`")
    if not isinstance(vector, Vector | UnplacedVector):
        raise BadInput("give a `Vector`, or read the file with `load_intervention`")
    if not math.isfinite(scale):
        raise BadInput(f"the scale must be finite, and is {scale}")
    sampling = _sampling(temperature=temperature, top_p=top_p, top_k=top_k, seed=seed)
    prompts, is_one = _listed(prompt)

    chosen = StudyModel(model, revision)
    chosen.check_places(None)

    from replaycert.runtime.generation import TextRequest, generate_texts
    from replaycert.runtime.requests import MAX_MORE_TOKENS, today

    if not 1 <= max_tokens <= MAX_MORE_TOKENS:
        raise BadInput(f"a reply has 1 to {MAX_MORE_TOKENS:,} tokens, not {max_tokens:,}")
    source, protocol = chosen.source(device), load_protocol(chosen.protocol)
    if isinstance(vector, UnplacedVector):
        vector, _ = vector.placed(source.config.num_hidden_layers)
    require_fits(vector, source)
    requests, date = [], today()
    for number, each in enumerate(prompts, start=1):
        try:
            cell = _cell(each, chat).with_chat(system)
            ids = source.tokens.prompt(
                cell.conversation or cell.prompt or "", date, cell.joiner
            ).ids
        except BadInput as error:
            raise BadInput(str(error) if is_one else f"prompt {number}: {error}") from error
        requests.append(TextRequest(ids, max_tokens, sampling.seeded(secrets.token_bytes(32))))

    replies: list[str] = []
    steering = vector.scaled(scale)
    with closing(generate_texts(chosen.load(source), protocol, requests, steering)) as texts:
        for text in texts:
            if on_reply:
                on_reply(len(replies), text)
            replies.append(text)
    return replies[0] if is_one else replies


def _sampling(**settings: float | None) -> Sampling:
    given = {name: value for name, value in settings.items() if value is not None}
    if given and "temperature" not in given:
        raise BadInput("top-p, top-k and a seed go with a temperature")
    try:  # a sweep's values are often numpy's
        return msgspec.convert(
            {name: np.asarray(v).tolist() for name, v in given.items()}, Sampling
        )
    except msgspec.ValidationError as error:
        raise BadInput(f"cannot sample so: {error}") from error


def _listed(given: OnePrompt | ManyPrompts) -> tuple[Sequence[Any], bool]:
    """And whether it was one prompt. A list of messages is."""
    if isinstance(given, Cells):
        given.require_usable(skip_unusable=False)
        return given.cells, False
    if isinstance(given, PathLike):
        raise BadInput("read the file first, with `read_cells(path, prompts_only=True)`")
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given], True
    items = list(given)
    if items and isinstance(items[0], Mapping | Message):
        return [items], True
    return items, False


def _cell(prompt: object, chat: bool) -> Cell:
    if isinstance(prompt, Cell):
        asked = replace(prompt, chat=prompt.chat or chat, rule=None, sampling=None)
        return replace(asked, target=PLACEHOLDER, candidates=())
    if isinstance(prompt, str):
        return Cell.parse({"prompt": str(prompt), "chat": chat, "target": PLACEHOLDER})
    if isinstance(prompt, list | tuple):
        return Cell.parse({"messages": prompt, "target": PLACEHOLDER})
    raise BadInput(f"a prompt is text, a list of messages or a `Cell`, not {type(prompt).__name__}")
