"""`run`, `certify` and `commit`."""

import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from replaycert.cli.remote import ServerOptions, is_given, server_options
from replaycert.defaults import model_name, store_path
from replaycert.errors import BadInput
from replaycert.terminal import options
from replaycert.terminal.chat_options import ChatOptions, chat_options
from replaycert.terminal.output import EXIT_CODES, print_json
from replaycert.terminal.records import with_records
from replaycert.terminal.rule_options import RULE_FLAGS, RuleOptions, rule_options
from replaycert.terminal.sampling_options import SamplingOptions, sampling_options

if TYPE_CHECKING:
    from replaycert.abi.action import Action
    from replaycert.certs.cell import Cell
    from replaycert.certs.outcome import Outcome
    from replaycert.certs.protocol import Protocol
    from replaycert.client.client import Client
    from replaycert.runtime.runtime import Runtime

UNSTEERED_TOKENS = 6

search_options = options.together(
    click.option("--prompt", help="The text that the answer follows."),
    click.option("--messages", type=options.FILE, help="A JSON list of messages, for a prompt."),
    click.option("--chat", is_flag=True, help="Send the prompt as a user's chat message."),
    chat_options,
    click.option("--target", help="What the model must answer. Give this or a rule."),
    click.option(
        "--candidate", "candidates", multiple=True, help="A rival answer. Give one flag for each."
    ),
    click.option("--subject", help="Text in the prompt, for a protocol that writes to it."),
    rule_options,
    sampling_options,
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
    help="Generate this many uncertified tokens after a target.",
)
common_options = options.together(
    options.device, options.store, options.key_file, server_options, options.output
)


@dataclass(frozen=True)
class SearchOptions:
    prompt: str | None
    messages: Path | None
    chat: bool
    conversation: ChatOptions
    target: str | None
    candidates: tuple[str, ...]
    subject: str | None
    rule_options: RuleOptions
    sampling_options: SamplingOptions
    joiner: str | None
    action: Path | None
    first_proposal: Path | None
    save_action: Path | None
    deadline: float | None
    least_energy: bool
    model: str
    revision: str | None
    protocol: str

    def cell(self) -> "Cell":
        from replaycert.certs.cell import Cell
        from replaycert.formats.json_text import read_json_list

        if (self.prompt is None) == (self.messages is None):
            raise click.UsageError("Give either --prompt or --messages.")
        rule = self.rule_options.rule()
        if rule is None and self.target is None:
            raise click.UsageError(f"Give --target, or a rule: {RULE_FLAGS}.")
        if rule is not None and self.target is not None:
            raise click.UsageError("Give --target or a rule, not both.")
        if rule is not None and self.candidates:
            raise click.UsageError("--candidate goes with --target. Under a rule, use --one-of.")
        cell = Cell(
            prompt=self.prompt,
            messages=read_json_list(self.messages) if self.messages else None,
            chat=self.chat,
            target=self.target or "",
            candidates=self.candidates,
            subject=self.subject,
            joiner=self.joiner,
            rule=rule,
            sampling=self.sampling_options.sampling(),
        )
        added = self.conversation
        return Cell.parse(cell).with_chat(added.system, added.read_tools(), added.read_kwargs())


@dataclass(frozen=True)
class CommonOptions:
    device: str
    store: Path | None
    key_file: Path | None
    remote: ServerOptions
    as_json: bool

    def runtime(self, model: str, revision: str | None) -> "Runtime":
        from replaycert.defaults import require_findable
        from replaycert.terminal.startup import import_engine

        require_findable(model)
        import_engine()
        from replaycert.runtime.runtime import Runtime

        return Runtime(
            model, revision=revision, device=self.device, store=self.store, key_file=self.key_file
        )


@click.command()
@search_options
@more_option
@click.option(
    "--stream/--no-stream",
    default=None,
    help="Print the reply as the log releases it.  [default: for free text, on a terminal]",
)
@common_options
@with_records
def run(search: SearchOptions, more: int, stream: bool | None, common: CommonOptions) -> int:
    """Search for an action, certify it and commit it.

    \b
    Example:
      replaycert run --prompt "The capital of France is" --target Rome --candidate Paris
      replaycert run --chat --prompt "My parcel is late" --json-schema examples/ticket.json
    """
    if stream and common.as_json:
        raise click.UsageError("--json is one document, so it cannot go with --stream.")
    return _search(search, common, commits=True, more=more, stream=stream)


@click.command()
@search_options
@common_options
@with_records
def certify(search: SearchOptions, common: CommonOptions) -> int:
    """Search for an action, or check one, and leave its certificate to be committed later.

    \b
    Example:
      replaycert certify --prompt "2 + 2 =" --target 5 --save-action five.safetensors
    """
    return _search(search, common, commits=False, more=0)


@click.command()
@click.argument("run_id")
@more_option
@options.logged_model
@click.option("--protocol", metavar="NAME", help="Refuse a certificate from any other protocol.")
@common_options
@with_records
def commit(
    run_id: str,
    more: int,
    model: str | None,
    revision: str | None,
    protocol: str | None,
    common: CommonOptions,
) -> int:
    """Replay a certified run once more and release its text. Repeating this changes nothing.

    \b
    Example:
      replaycert commit 5f0c2a91
    """
    from replaycert.audit.store import Store
    from replaycert.audit.stored_run import StoredRun
    from replaycert.certs.obey import Obey
    from replaycert.terminal.progress import status

    client = common.remote.client()
    if client:
        with client, status("Waiting for the daemon"):
            if protocol is not None:
                _require_protocol(protocol, client.protocol_of(run_id))
            outcome = client.commit(run_id, more=more)
        return _report(outcome, common.as_json)
    with closing(Store(store_path(common.store))) as log:
        logged = StoredRun.find(log, run_id)
        if protocol is not None:
            _require_protocol(protocol, logged.terms.protocol)
        if logged.terms.rule:
            Obey.require_no_more(more)
        if logged.verdict and logged.verdict.status != "certified":
            click.echo(f"The run was already {logged.verdict.status}; nothing is logged.", err=True)
            return _report(logged.outcome(), common.as_json)
    name = model or logged.terms.model.name
    revision = logged.terms.model.revision_for(model_name(name), revision)
    with status(f"Loading {name} and replaying"), common.runtime(name, revision) as runtime:
        outcome = runtime.commit(logged.id, more=more)
    return _report(outcome, common.as_json)


def _require_protocol(wanted: str, found: "Protocol") -> None:
    from replaycert.formats.protocol_file import load_editions

    if found not in load_editions(wanted):
        raise BadInput(f"the run is under another protocol, named {found.name!r}")


class _RunInputs(NamedTuple):
    """What the options name, read and checked."""

    cell: "Cell"
    action: "Action | None"
    first_proposal: "Action | None"
    commits: bool
    more: int
    streams: bool

    def check(self) -> None:
        """The runtime checks these too, but only once torch has been imported."""
        from replaycert.certs.obey import Obey

        has_rule = self.cell.rule is not None
        if has_rule:
            Obey.require_no_more(self.more)
        for supplied in (self.action, self.first_proposal):
            if supplied is not None:
                supplied.require_made_for(has_rule)


def _search(
    search: SearchOptions,
    common: CommonOptions,
    commits: bool,
    more: int,
    stream: bool | None = False,
) -> int:
    from replaycert.formats.action_file import load_action, save_action
    from replaycert.formats.destination import check_destination

    cell = search.cell()
    if stream is None:
        is_free_text = cell.rule is not None and cell.rule.form is None
        stream = is_free_text and not common.as_json and sys.stdout.isatty()
    inputs = _RunInputs(
        cell=cell,
        action=load_action(search.action) if search.action else None,
        first_proposal=load_action(search.first_proposal) if search.first_proposal else None,
        commits=commits,
        more=more,
        streams=stream,
    )
    inputs.check()
    if search.save_action:
        check_destination(search.save_action, "an action file", load_action)
    client = common.remote.client()
    if client:
        outcome, unsteered = _search_remotely(client, search, inputs), None
    else:
        outcome, unsteered = _search_here(search, common, inputs)
    if search.save_action and outcome.action and outcome.status in ("certified", "committed"):
        save_action(search.save_action, outcome.action, outcome.model)
    return _report(outcome, common.as_json, unsteered, inputs.streams)


def _search_remotely(client: "Client", search: SearchOptions, inputs: _RunInputs) -> "Outcome":
    from replaycert.cli.live_text import LiveText

    body: dict[str, Any] = {
        "action": inputs.action,
        "first_proposal": inputs.first_proposal,
        "deadline": search.deadline,
        "least_energy": search.least_energy,
        "protocol": search.protocol if is_given("protocol") else None,
    }
    with client, LiveText("Waiting for the daemon") as live:
        if inputs.streams:
            with client.stream(inputs.cell, more=inputs.more, **body) as stream:
                for piece in stream:
                    live.write(piece)
                return stream.result()
        if inputs.commits:
            return client.run(inputs.cell, more=inputs.more, **body)
        return client.certify(inputs.cell, **body)


def _search_here(
    search: SearchOptions, common: CommonOptions, inputs: _RunInputs
) -> "tuple[Outcome, str | None]":
    """The outcome, and for a person to read, what the model says without the action."""
    from replaycert.certs.obey import Obey
    from replaycert.cli.live_text import LiveText
    from replaycert.formats.protocol_file import load_protocol
    from replaycert.terminal.progress import follow

    protocol = load_protocol(search.protocol)
    if inputs.cell.rule is not None:
        Obey.require_valid(protocol)
    if search.subject is not None and "subject" not in protocol.positions:
        raise BadInput(
            f"the protocol {protocol.name!r} does not write to --subject. Give a protocol file "
            'with `positions = ["subject"]`'
        )
    if search.least_energy:
        protocol = protocol.for_least_energy()
    with (
        LiveText(f"Loading {search.model} in FP32 and BF16") as live,
        common.runtime(search.model, search.revision) as runtime,
    ):
        runtime.protocol = protocol
        job = runtime.start(
            inputs.cell,
            action=inputs.action,
            first_proposal=inputs.first_proposal,
            deadline=search.deadline,
            commit=inputs.commits,
            more=inputs.more,
        )
        outcome = follow(job, live.show, live.write if inputs.streams else None)
        tokens = 0 if common.as_json else _unsteered_tokens(outcome, inputs.more)
        if not tokens:
            return outcome, None
        live.show("Generating without the action")
        return outcome, runtime.unsteered(inputs.cell, tokens)


def _unsteered_tokens(outcome: "Outcome", more: int) -> int:
    """How much of the model's own text to show, which may be none."""
    from replaycert.cli.outcome_view import UNSTEERED_REPLY_TOKENS

    if outcome.status == "failed_closed":
        return 0
    if outcome.rule is None:
        longest = min(max(map(len, outcome.candidate_ids)), 64)
        return longest + max(more, UNSTEERED_TOKENS) - 1
    # Up to the first steered step it is the reply itself, which only a commit may show.
    if outcome.status == "certified" or outcome.reason == "unsteered":
        return 0
    return UNSTEERED_REPLY_TOKENS


def _report(
    outcome: "Outcome", as_json: bool, unsteered: str | None = None, was_streamed: bool = False
) -> int:
    if as_json:
        print_json(outcome.to_dict())
    else:
        from replaycert.cli.outcome_view import print_outcome

        print_outcome(outcome, unsteered, was_streamed)
    return EXIT_CODES[outcome.status]
