"""`verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaycert.terminal import options
from replaycert.terminal.output import NEGATIVE, SUCCESS, print_facts, print_json

if TYPE_CHECKING:
    from replaycert.verify.report import InForce, StudyFound, Verification


@click.command()
@click.argument("folder", metavar="STORE_OR_EXPORT", type=options.FOLDER)
@click.option("--key", help="The verifier key that `log key` printed, or a file that holds it.")
@click.option("--since", type=options.FILE, help="An earlier checkpoint that the log must extend.")
@click.option("--allow-redacted", is_flag=True, help="Accept an export that withholds its text.")
@click.option("--protocol", metavar="NAME", help="Fail unless every run is under this protocol.")
@click.option("--replay", is_flag=True, help="Also run the stored actions on the model.")
@options.logged_model
@options.device
@options.output
def verify(folder: Path, key: str | None, since: Path | None, as_json: bool, **given: Any) -> int:
    """Check a store or an export. Without --replay this needs no model, torch or network.

    \b
    Example:
      replaycert verify evidence/ --key "$(replaycert log key)" --since last-week.checkpoint
    """
    from replaycert.protocols.verification import verify_log
    from replaycert.terminal.progress import status

    key, earlier = options.text_or_file(key), options.read_text(since) if since else None
    if given["model"] and not given["replay"]:
        raise click.UsageError("--model goes with --replay")
    if given["replay"]:
        from replaycert.engine.loading import silence_loading

        silence_loading()
    with status(f"Verifying {folder}"):
        found = verify_log(folder, key=key, since=earlier, **given)
    if as_json:
        print_json(found.to_dict())
    else:
        _print(found)
    return SUCCESS if found.status == "verified" else NEGATIVE


def _print(found: "Verification") -> None:
    def counts(counted: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counted.items()) or "none"

    cut = found.interrupted
    click.echo(f"{found.status}: {found.entries:,} of {found.size:,} entries")
    print_facts(
        ("log", found.origin),
        ("runs", counts(found.runs)),
        *([("", f"{cut:,} failed closed only by being cut off")] if cut else []),
        *([("replayed", counts(found.replayed))] if found.replayed else []),
        *(
            ("inconclusive", f"{run_id} misses a gate here, within drift")
            for run_id in found.inconclusive
        ),
        *(fact for each in found.studies for fact in _describe_study(each)),
        *(("model", f"{m.name}, weights {m.weights.hex()[:16]}") for m in found.models),
        *(fact for each in found.protocols for fact in _describe(each)),
        *(("not checked", what) for what in found.not_checked),
    )


def _describe_study(study: "StudyFound") -> list[tuple[str, str]]:
    verdict = study.status + (f" ({', '.join(study.reasons)})" if study.reasons else "")
    protocol = f", protocol {study.protocol}" if study.protocol else ""
    caveats = {
        "row(s) were left out before sealing": study.skipped,
        "run(s) were logged as cut off, and tried again": study.retried,
        "run(s) or step(s) had no rehash of the weights after them": study.not_rehashed,
    }
    return [
        ("study", f"{study.study_id}: {study.kind} with {study.cells:,} sealed cells, {verdict}"),
        ("", f"{study.model}{protocol}; Pass needs {study.needs}"),
        *(("", f"{count:,} {what}") for what, count in caveats.items() if count),
    ]


def _describe(in_force: "InForce") -> list[tuple[str, str]]:
    from replaycert.certs.utility import Utility

    protocol, gates = in_force.protocol, in_force.protocol.gates
    named = [gate for gate in Utility.kind_of(protocol).gates if hasattr(gates, gate)]
    thresholds = ", ".join(f"{gate} {getattr(gates, gate):g}" for gate in named)
    limits = f"write {protocol.limits.write:g}, energy {protocol.limits.energy:g}"
    return [
        ("protocol", f"{protocol.name} {in_force.digest.hex()[:16]}, {in_force.runs:,} run(s)"),
        ("", f"{protocol.utility}: {thresholds}; {limits}"),
        *(("", f"LAXER THAN STANDARD: {setting}") for setting in in_force.laxer),
    ]
