"""What every command's output shares: exit codes, JSON, and text that is safe on a terminal."""

import json
from collections.abc import Iterable

import click

SUCCESS, BAD_INPUT, NEGATIVE, FAILED = 0, 2, 3, 4

EXIT_CODES = {
    "certified": SUCCESS,
    "committed": SUCCESS,
    "abstained": NEGATIVE,
    "rejected": NEGATIVE,
    "failed_closed": FAILED,
    "pass": SUCCESS,
    "fitted": SUCCESS,
    "measured": SUCCESS,
    "sealed": SUCCESS,
    "unfinished": SUCCESS,
    "fail": NEGATIVE,
    "invalid": FAILED,
}


def print_json(document: object) -> None:
    click.echo(json.dumps(document, allow_nan=False))


def printable(text: str) -> str:
    """Spell out control characters, so that no prompt or answer can drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_verdict(status: str, detail: str, caveats: Iterable[str]) -> None:
    click.secho(status + (f": {printable(detail)}" if detail else ""), bold=True)
    for caveat in caveats:
        click.secho(f"  ! {printable(caveat)}", fg="yellow")


def print_facts(*facts: tuple[str, str], err: bool = False) -> None:
    width = max(len(label) for label, _ in facts) + 2
    for label, value in facts:
        click.echo(click.style(label.ljust(width), dim=True) + printable(value), err=err)
