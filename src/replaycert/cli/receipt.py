"""`log receipt`, and `verify` of what it writes."""

import shlex
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from replaycert.cli.log_options import open_store
from replaycert.errors import BadInput
from replaycert.file_access import read_head, trying_to
from replaycert.terminal import options
from replaycert.terminal.output import SUCCESS, print_facts, print_json, printable

if TYPE_CHECKING:
    from replaycert.certs.statement import NamedProtocol
    from replaycert.verify.receipt import VerifiedReceipt

FOR_RECEIPTS = {"--key", "--request", "--checkpoint", "--json", "--verbose"}
RECEIPT_HEAD = b'{\n "receipt": '
DATABASE_HEAD = b"SQLite format 3\0"


@click.command()
@click.argument("run_id")
@click.option("--out", metavar="FILE", type=options.FILE, required=True, help="The file to write.")
@options.store
@options.output
def receipt(run_id: str, out: Path, store: Path | None, as_json: bool) -> None:
    """Write one small file that proves a run's reply, and holds no prompt or rule.

    \b
    Example:
      replaycert log receipt 5f0c2a91 --out receipt.json
    """
    from replaycert.audit.private_file import write_private
    from replaycert.audit.receipt import make_receipt
    from replaycert.audit.stored_run import StoredRun

    with open_store(store) as opened:
        run = StoredRun.find(opened, run_id)
        data, key = make_receipt(opened, run).to_bytes(), str(opened.verifier())
    with trying_to("write", out):
        _refuse_to_replace(out)
        write_private(out, data)
    if as_json:
        return print_json({"receipt": str(out), "run_id": run.id, "key": key})
    click.echo(printable(f"Wrote {out}, {len(data):,} bytes. To check it:"))
    return click.echo(printable(f"  replaycert verify {shlex.quote(str(out))} --key {key}"))


def _refuse_to_replace(out: Path) -> None:
    """Any file but an earlier receipt, since it may be a key, a backup or the request."""
    if out.is_file() and read_head(out, len(RECEIPT_HEAD)) not in (b"", RECEIPT_HEAD):
        raise BadInput(f"{out} is not a receipt, and would be overwritten. Name another with --out")


def verify_file(
    file: Path, key: str | None, request: Path | None, later: str | None, as_json: bool
) -> int:
    from replaycert.protocols.verification import verify_receipt

    _refuse_a_database(file)
    _refuse_options_for_logs(file)
    if key is None:
        raise BadInput(f"{file} is a file, so it is taken for a receipt, and that needs --key")
    found = verify_receipt(file, key=key, request=request, checkpoint=later)
    if as_json:
        print_json(found.to_dict())
    else:
        _print_receipt(found)
    return SUCCESS


def _refuse_a_database(file: Path) -> None:
    """A sound backup must not be called a bad receipt."""
    with suppress(OSError):  # reading it as a receipt says why
        if file.is_file() and read_head(file, len(DATABASE_HEAD)) == DATABASE_HEAD:
            raise BadInput(
                f"{file} is a database. Name the store's folder, or for a backup, a folder that "
                "holds it as log.sqlite3"
            )


def _refuse_options_for_logs(file: Path) -> None:
    """A demand that is passed over would look as if it had been met."""
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") == ParameterSource.COMMANDLINE
        if is_given and isinstance(option, click.Option) and FOR_RECEIPTS.isdisjoint(option.opts):
            raise click.UsageError(f"{option.opts[0]} needs a store or an export, not {file}")


def _held_to(protocol: "NamedProtocol") -> list[tuple[str, str]]:
    from replaycert.certs.custom_utility import CustomUtility
    from replaycert.certs.utility import KINDS

    name = protocol.shipped_name or "not a shipped one, and perhaps laxer:"
    utility = protocol.utility
    if isinstance(utility, CustomUtility):
        said, caveat = f"{utility}, a user's own", KINDS[utility.extends].caveat
    else:
        said, caveat = utility, KINDS[utility].caveat
    return [
        ("protocol", f"{name} {protocol.digest.hex()[:16]}"),
        ("Utility", f"{said}: {caveat}" if caveat else said),
    ]


def _print_receipt(found: "VerifiedReceipt") -> None:
    reply, policy = found.reply, found.policy
    ended = datetime.fromtimestamp(found.time // 1000, UTC)
    outcome = found.outcome + (f" ({found.reason})" if found.reason else "")
    facts = [
        ("log", found.origin),
        ("run", f"{found.run_id}, {outcome}"),
        ("time", f"{ended:%Y-%m-%d %H:%M:%S} UTC"),
        ("model", f"{found.model.name}, weights {found.model.weights.hex()[:16]}"),
        *_held_to(found.protocol),
        ("policy", f"{policy.name or 'unnamed'} {policy.digest.hex()[:16]}" if policy else "none"),
    ]
    if found.request_checked:
        facts.append(("request", "the one that was given"))
    texts = [
        ("reasoning", reply.reasoning),
        ("reply", reply.content),
        *(("call", f"{call.name} {call.arguments}") for call in reply.calls),
        ("continuation, not certified", reply.continuation),
        ("appended, not the model's", reply.appended),
        ("fallback, not the model's", reply.fallback),
    ]
    facts += [(label, text) for label, text in texts if text]
    if found.outcome != "committed":
        has_begun = reply.content or reply.reasoning
        given = "only the beginning of a reply" if has_begun else "none of the model's text"
        facts.append(("ending", f"{given} was given"))
    elif reply.ending is None and not reply.content:
        facts.append(("ending", "the target was not released"))
    elif reply.ending == "limit":
        facts.append(("ending", "cut off at max_tokens"))
    else:
        facts.append(("ending", "the reply is whole"))
    click.echo(f"{found.status}: the log's key recorded this reply")
    print_facts(*facts, *(("not checked", what) for what in found.not_checked))
