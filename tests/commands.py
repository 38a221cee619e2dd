from replaycert.cli.main import replaycert
from replaycert.cli.study import LazyCommand


def every_command(command=replaycert, path=()):
    """Each with the words that name it."""
    if isinstance(command, LazyCommand):
        command = command.loaded
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from every_command(below, (*path, name))
