"""`study`: the group that the studies' own commands stand under."""

import click


@click.group()
def study() -> None:
    """Ask why steering works, in a study that is sealed and logged.

    \b
    Example:
      replaycert study offset examples/capitals.toml
    """
