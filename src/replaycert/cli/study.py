"""The studies' commands, and `study`, the group that some of them stand under."""

from functools import cached_property
from typing import Any

import click

from replaycert.protocols import registry
from replaycert.terminal.repeats import refuse_repeats


@click.group()
def study() -> None:
    """Ask why steering works, in a study that is sealed and logged.

    \b
    Example:
      replaycert study offset examples/capitals.toml
    """


class LazyCommand(click.Command):
    """Imports its study only when it is named, so that no other command waits for it.

    An auditor's install could not import it at all.
    """

    def __init__(self, name: str, listing: registry.Listing) -> None:
        super().__init__(name, short_help=listing.summary)
        self._name, self._listing = name, listing

    @cached_property
    def loaded(self) -> click.Command:
        from replaycert.protocols.frame.command import command_of

        found = self._listing.load()
        command = found if isinstance(found, click.Command) else command_of(self._name, found)
        refuse_repeats(command)
        return command

    def make_context(self, *arguments: Any, **keywords: Any) -> click.Context:
        return self.loaded.make_context(*arguments, **keywords)


def add_studies(root: click.Group) -> None:
    for words, listing in registry.COMMANDS.items():
        group = study if words.startswith("study ") else root
        group.add_command(LazyCommand(words.removeprefix("study "), listing))
