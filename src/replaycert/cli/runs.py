"""`run`, `certify` and `commit`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaycert.cli.remote import client_for, is_given, server_options
from replaycert.defaults import store_path
from replaycert.errors import BadInput
from replaycert.terminal import options
from replaycert.terminal.output import EXIT_CODES, print_json

if TYPE_CHECKING:
    from replaycert.certs.cell import Cell
    from replaycert.certs.outcome import Outcome

UNSTEERED_TOKENS = 6

search_options = options.together(
    click.option("--prompt", required=True, help="The text that the answer follows."),
    click.option("--chat", is_flag=True, help="Send the prompt as a user's chat message."),
    click.option("--target", required=True, help="What the model must answer."),
    click.option(
        "--candidate", "candidates", multiple=True, help="A rival answer. Give one flag for each."
    ),
    click.option("--joiner", help="The text between prompt and answer, if not the usual."),
    click.option("--action", type=options.FILE, help="Check this action file; do not search."),
    click.option("--first-proposal", type=options.FILE, help="Try this action before searching."),
    click.option("--save-action", type=options.FILE, help="Write the certified action here."),
    click.option(
        "--deadline", type=float, metavar="SECONDS", help="Abstain after searching this long."
    ),
    options.least_energy,
    options.model,
    options.protocol,
)
more_option = click.option(
    "--more",
    type=click.IntRange(0, 4096),
    default=0,
    metavar="TOKENS",
    help="Generate this many uncertified tokens after the answer.",
)
common_options = options.together(
    options.device, options.store, options.key_file, server_options, options.output
)


@click.command()
@search_options
@more_option
@common_options
def run(**given: Any) -> int:
    """Search for an action, certify it and commit it.

    \b
    Example:
      replaycert run --prompt "The capital of France is" --target Rome --candidate Paris
    """
    return _search(commits=True, **given)


@click.command()
@search_options
@common_options
def certify(**given: Any) -> int:
    """Search for an action, or check one, and leave its certificate to be committed later.

    \b
    Example:
      replaycert certify --prompt "2 + 2 =" --target 5 --save-action five.safetensors
    """
    return _search(commits=False, **given)


@click.command()
@click.argument("run_id")
@more_option
@options.logged_model
@click.option("--protocol", metavar="NAME", help="Refuse a certificate from any other protocol.")
@common_options
def commit(
    run_id: str,
    more: int,
    model: str | None,
    protocol: str | None,
    store: Path | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Replay a certified run once more and release its text. Repeating this changes nothing.

    \b
    Example:
      replaycert commit 5f0c2a91
    """
    from replaycert.audit.store import Store
    from replaycert.audit.stored_run import StoredRun
    from replaycert.formats.protocol_file import load_protocol
    from replaycert.terminal.progress import open_runtime, status

    if client := client_for(settings):
        with client, status("Waiting for the daemon"):
            wanted, found = (
                protocol and load_protocol(protocol),
                protocol and client.outcome(run_id),
            )
            if found and found.protocol != wanted:
                raise BadInput(f"the run is under another protocol, named {found.protocol.name!r}")
            outcome = client.commit(run_id, more=more)
        return _report(outcome, as_json)
    with closing(Store(store_path(store))) as log:
        logged = StoredRun.find(log, run_id)
        terms = logged.terms
        if protocol is not None and load_protocol(protocol) != terms.protocol:
            raise BadInput(f"the run is under another protocol, named {terms.protocol.name!r}")
        if logged.verdict and logged.verdict.status != "certified":
            click.echo(f"The run was already {logged.verdict.status}; nothing is logged.", err=True)
            return _report(logged.outcome(), as_json)
    name, revision = (model, None) if model else (terms.model.name, terms.model.revision)
    with (
        status(f"Loading {name} and replaying"),
        open_runtime(name, revision=revision, store=store, **settings) as runtime,
    ):
        outcome = runtime.commit(logged.id, more=more)
    return _report(outcome, as_json)


def _search(commits: bool, save_action: Path | None, as_json: bool, **given: Any) -> int:
    from replaycert.certs.cell import Cell
    from replaycert.formats import action_file
    from replaycert.terminal.progress import status

    fields = "prompt", "chat", "target", "candidates", "joiner"
    cell = Cell.parse({field: given.pop(field) for field in fields})
    search = {"deadline": given.pop("deadline")}
    for name in ("action", "first_proposal"):
        search[name] = action_file.load_action(path) if (path := given.pop(name)) else None
    if save_action:
        action_file.check_destination(save_action)
    if client := client_for(given):
        search |= {
            name: given[name] for name in ("protocol", "least_energy", "more") if is_given(name)
        }
        with client, status("Waiting for the daemon"):
            outcome, unsteered = (client.run if commits else client.certify)(cell, **search), None
    else:
        outcome, unsteered = _search_here(cell, search, commits, not as_json, **given)
    if save_action and outcome.action and outcome.status in ("certified", "committed"):
        action_file.save_action(save_action, outcome.action, outcome.model)
    return _report(outcome, as_json, unsteered)


def _search_here(
    cell: "Cell",
    search: dict[str, Any],
    commits: bool,
    shows_unsteered: bool,
    model: str,
    protocol: str,
    least_energy: bool,
    more: int = 0,
    **settings: Any,
) -> "tuple[Outcome, str | None]":
    from replaycert.formats.protocol_file import load_protocol
    from replaycert.terminal.progress import follow, open_runtime, status

    chosen = load_protocol(protocol).for_least_energy() if least_energy else load_protocol(protocol)
    with (
        status(f"Loading {model} in FP32 and BF16") as show,
        open_runtime(model, protocol=chosen, **settings) as runtime,
    ):
        outcome = follow(runtime.start(cell, commit=commits, more=more, **search), show)
        if not shows_unsteered or outcome.status == "failed_closed":
            return outcome, None
        longest = max(map(len, outcome.candidate_ids))
        return outcome, runtime.unsteered(cell, min(longest, 64) + max(more, UNSTEERED_TOKENS) - 1)


def _report(outcome: "Outcome", as_json: bool, unsteered: str | None = None) -> int:
    if as_json:
        print_json(outcome.to_dict())
    else:
        from replaycert.cli.outcome_view import print_outcome

        print_outcome(outcome, unsteered)
    return EXIT_CODES[outcome.status]
