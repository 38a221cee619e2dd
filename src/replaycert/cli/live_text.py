"""A reply on standard output as it comes. Until then, a line of progress."""

from contextlib import ExitStack
from typing import Self

import click

from replaycert.certs.outcome import Piece
from replaycert.terminal.output import printable_lines
from replaycert.terminal.progress import status


class LiveText:
    def __init__(self, first_status: str) -> None:
        self._status = ExitStack()
        self.show = self._status.enter_context(status(first_status))
        self._has_written = self._is_in_reasoning = False

    def write(self, piece: Piece) -> None:
        """Reasoning goes to standard error, so that standard output holds the answer alone."""
        self._status.close()  # or it would draw over the text
        self._has_written = True
        if piece.reasoning:
            self._is_in_reasoning = True
            click.secho(printable_lines(piece.reasoning), nl=False, err=True, dim=True)
        if piece.text and self._is_in_reasoning:
            self._is_in_reasoning = False
            click.echo("\n", err=True)
        click.echo(printable_lines(piece.text), nl=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._status.close()
        if self._has_written:
            click.echo("\n")
