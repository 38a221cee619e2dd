"""Options that several commands share, so that they mean the same everywhere."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from replaycert.defaults import MODEL, STORE
from replaycert.errors import BadInput

F = TypeVar("F", bound=Callable[..., Any])

MAX_CHARACTERS = 2**21
"""Of a key, a token or a checkpoint."""
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text") from error


def text_or_file(given: str | None) -> str | None:
    is_file = given and os.path.isfile(given)  # noqa: PTH113 (a Path raises on a long string)
    if given and not is_file and "+" not in given:
        raise BadInput(f"{given!r} is not a file, nor a verifier key such as `log key` prints")
    return read_text(Path(given)) if given and is_file else given


def show_events(level: int) -> None:
    if level:
        logger = logging.getLogger("replaycert")
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO if level == 1 else logging.DEBUG)


def _model(revision_default: str, about: str, default: str | None = None) -> Callable[[F], F]:
    return together(
        click.option(
            "--model", metavar="NAME", default=default, show_default=bool(default), help=about
        ),
        click.option(
            "--revision",
            metavar="R",
            help=f"A branch, tag or commit of a model on the hub.  [default: {revision_default}]",
        ),
    )


model = _model("main", default=MODEL, about="A hub name or a folder.")
logged_model = _model(
    "the one in the log", about="A hub name or a folder.  [default: the one in the log]"
)
planned_model = _model("main", about="A hub name or a folder.  [default: the one in the plan]")
fitted_model = _model(
    "the one in the file", about="A hub name or a folder.  [default: the one in the topic file]"
)
protocol = click.option(
    "--protocol",
    default="default",
    metavar="NAME",
    help="`default`, `paper` or a TOML file that extends one.",
)
least_energy = click.option(
    "--least-energy", is_flag=True, help="Keep shrinking a passing action, and take the smallest."
)
device = click.option("--device", default="cpu", metavar="NAME", help="cpu, cuda or cuda:N.")
store = click.option(
    "--store", type=FOLDER, help=f"The log's folder.  [default: $REPLAYCERT_STORE, or ./{STORE}]"
)
key_file = click.option(
    "--key-file",
    type=FILE,
    help="The signing key.  [default: $REPLAYCERT_KEY_FILE, or a file in the store]",
)
encoding = click.option(
    "--encoding", default="utf-8", metavar="NAME", help="The file's, if not UTF-8."
)
output = together(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document."),
    click.option(
        "-v",
        "--verbose",
        count=True,
        expose_value=False,
        callback=lambda _, __, level: show_events(level),
        help="Log events to standard error. Twice adds tracebacks.",
    ),
)


@dataclass(frozen=True)
class StoreOptions:
    store: Path | None
    key_file: Path | None
