"""`study offset`."""

from typing import Any

import click

from replaycert.terminal import options

running = options.together(options.device, options.store, options.key_file, options.output)


@click.command()
@click.argument("plan", type=options.FILE)
@options.out
@options.planned_model
@running
def offset(as_json: bool, **given: Any) -> int:
    """Fit a prefix's mean offset, and test whether it makes the model compute anything.

    \b
    Example:
      replaycert study offset examples/capitals.toml --out capitals/
    """
    import replaycert
    from replaycert.protocols.lifecycle.view import conduct

    return conduct(lambda advance: replaycert.study_offset(on_progress=advance, **given), as_json)


COMMANDS = ()
STUDY_COMMANDS = (offset,)
