"""`verify`."""

from dataclasses import dataclass
from pathlib import Path

import click

from replaycert.cli.receipt import verify_file
from replaycert.cli.utility_option import import_utility
from replaycert.terminal import options
from replaycert.terminal.output import NEGATIVE, SUCCESS, print_json
from replaycert.terminal.records import with_records
from replaycert.terminal.startup import import_engine


@dataclass(frozen=True)
class VerifyOptions:
    key: str | None
    since: Path | None
    allow_redacted: bool
    allow_erased: bool
    protocols: tuple[str, ...]
    policies: tuple[Path, ...]
    utilities: tuple[str, ...]
    replay: bool
    runs: tuple[str, ...]
    sample: int | None
    stock: bool
    model: str | None
    revision: str | None
    device: str
    request: Path | None
    checkpoint: Path | None


@click.command()
@click.argument("folder", metavar="STORE_OR_EXPORT_OR_RECEIPT", type=click.Path(path_type=Path))
@click.option("--key", help="The verifier key that `log key` printed, or a file that holds it.")
@click.option("--since", type=options.FILE, help="An earlier checkpoint that the log must extend.")
@click.option("--allow-redacted", is_flag=True, help="Accept an export that withholds its text.")
@click.option("--allow-erased", is_flag=True, help="Accept runs that the log says were erased.")
@click.option(
    "--protocol",
    "protocols",
    metavar="NAME",
    multiple=True,
    help="Fail unless every run is under this protocol. Repeat it to accept any of several.",
)
@click.option(
    "--policy",
    "policies",
    type=options.FILE,
    multiple=True,
    help="Fail unless every run is bound to this policy. Repeat it to accept any of several.",
)
@click.option(
    "--utility",
    "utilities",
    metavar="FILE.py:CLASS",
    multiple=True,
    help="Run this Utility of a user's own, or MODULE:CLASS, on the logged scores. Repeatable.",
)
@click.option(
    "--replay", is_flag=True, help="Also run the stored actions, and studies' steps, on the model."
)
@click.option(
    "--run", "runs", metavar="RUN_ID", multiple=True, help="Replay only this run. Repeatable."
)
@click.option(
    "--sample",
    metavar="N",
    type=click.IntRange(min=1),
    help="Replay only N runs, drawn at random here, and say what that would have caught.",
)
@click.option("--stock", is_flag=True, help="Replay on stock kernels, as a check of ours.")
@click.option("--request", type=options.FILE, help="The JSON request that a receipt must answer.")
@click.option(
    "--checkpoint",
    type=options.FILE,
    help="A later checkpoint, if --key is newer than a receipt or an export.",
)
@options.logged_model
@options.device
@options.output
@with_records
def verify(folder: Path, asked: VerifyOptions, as_json: bool) -> int:
    """Check a store, an export or a receipt. Only a replay needs a model, torch or a network.

    \b
    Example:
      replaycert verify evidence/ --key "$(replaycert log key)" --since last-week.checkpoint
      replaycert verify receipt.json --key log.key --request request.json
    """
    from replaycert.protocols.verification import require_full_install, verify_log
    from replaycert.terminal.progress import status

    key = options.text_or_file(asked.key)
    later = options.read_text(asked.checkpoint) if asked.checkpoint else None
    if folder.exists() and not folder.is_dir():
        if asked.utilities:
            raise click.UsageError("--utility needs scores, and a receipt holds none")
        return verify_file(folder, key, asked.request, later, as_json)
    if asked.request:
        raise click.UsageError(f"--request goes with a receipt, and {folder} is none")
    since = options.read_text(asked.since) if asked.since else None
    replays = asked.replay or bool(asked.runs or asked.sample)
    if asked.model and not replays:
        raise click.UsageError("--model goes with --replay")
    if asked.revision and not replays:
        raise click.UsageError("--revision goes with --replay")
    if asked.stock and not replays:
        raise click.UsageError("--stock goes with --replay")
    if replays:
        require_full_install()
        import_engine()
    with status(f"Verifying {folder}"):
        found = verify_log(
            folder,
            key=key,
            since=since,
            checkpoint=later,
            allow_redacted=asked.allow_redacted,
            allow_erased=asked.allow_erased,
            protocol=asked.protocols or None,
            policy=asked.policies or None,
            utilities=[import_utility(each) for each in asked.utilities],
            replay=asked.replay,
            run=asked.runs or None,
            sample=asked.sample,
            model=asked.model,
            revision=asked.revision,
            device=asked.device,
            stock=asked.stock,
        )
    if as_json:
        print_json(found.to_dict())
    else:
        from replaycert.cli.verify_view import print_verification

        print_verification(found)
    return SUCCESS if found.status == "verified" else NEGATIVE
