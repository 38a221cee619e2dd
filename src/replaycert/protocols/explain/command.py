"""`explain`."""

from contextlib import closing
from typing import Any

import click

from replaycert.defaults import store_path
from replaycert.terminal import options

running = options.together(options.device, options.store, options.key_file, options.output)


@click.command()
@click.argument("run_id")
@click.option(
    "--other",
    "others",
    multiple=True,
    help="A target to compare the energy with. Give one flag for each.",
)
@click.option(
    "--controls",
    type=click.IntRange(1, 256),
    default=8,
    show_default=True,
    help="Random directions.",
)
@options.out
@options.logged_model
@running
def explain(as_json: bool, **given: Any) -> int:
    """Ask why a certified action works: the direct path, frozen updates, ablations and controls.

    \b
    Example:
      replaycert explain 5f0c2a91 --other Madrid
    """
    import replaycert
    from replaycert.audit.store import Store
    from replaycert.audit.stored_run import StoredRun

    with closing(Store(store_path(given["store"]))) as store:
        StoredRun.find(store, given["run_id"])  # before the slow imports
    from replaycert.protocols.lifecycle.view import conduct

    return conduct(lambda advance: replaycert.explain(on_progress=advance, **given), as_json)


COMMANDS = (explain,)
STUDY_COMMANDS = ()
