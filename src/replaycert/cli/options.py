"""Options that several commands share, so that they mean the same everywhere."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from replaycert.defaults import MODEL, STORE

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _show_events(_: click.Context, __: click.Parameter, level: int) -> None:
    if level:
        logger = logging.getLogger("replaycert")
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO if level == 1 else logging.DEBUG)


model = click.option(
    "--model", default=MODEL, metavar="NAME", show_default=True, help="A hub name or a folder."
)
logged_model = click.option(
    "--model", metavar="NAME", help="A hub name or a folder.  [default: the one in the log]"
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
output = together(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document."),
    click.option(
        "-v",
        "--verbose",
        count=True,
        expose_value=False,
        callback=_show_events,
        help="Log events to standard error. Twice adds tracebacks.",
    ),
)
