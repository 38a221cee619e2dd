"""`verify`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options
from replaycert.terminal.output import NEGATIVE, SUCCESS, print_facts, print_json
from replaycert.terminal.records import with_records
from replaycert.terminal.startup import import_engine

if TYPE_CHECKING:
    from replaycert.verify.report import InForce, PolicyInForce, StudyFound, Verification


@dataclass(frozen=True)
class VerifyOptions:
    key: str | None
    since: Path | None
    allow_redacted: bool
    protocols: tuple[str, ...]
    policies: tuple[Path, ...]
    replay: bool
    stock: bool
    model: str | None
    revision: str | None
    device: str


@click.command()
@click.argument("folder", metavar="STORE_OR_EXPORT", type=options.FOLDER)
@click.option("--key", help="The verifier key that `log key` printed, or a file that holds it.")
@click.option("--since", type=options.FILE, help="An earlier checkpoint that the log must extend.")
@click.option("--allow-redacted", is_flag=True, help="Accept an export that withholds its text.")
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
    "--replay", is_flag=True, help="Also run the stored actions, and studies' steps, on the model."
)
@click.option("--stock", is_flag=True, help="Replay on stock kernels, as a check of ours.")
@options.logged_model
@options.device
@options.output
@with_records
def verify(folder: Path, asked: VerifyOptions, as_json: bool) -> int:
    """Check a store or an export. Without --replay this needs no model, torch or network.

    \b
    Example:
      replaycert verify evidence/ --key "$(replaycert log key)" --since last-week.checkpoint
    """
    from replaycert.protocols.verification import require_full_install, verify_log
    from replaycert.terminal.progress import status

    key = options.text_or_file(asked.key)
    since = options.read_text(asked.since) if asked.since else None
    if asked.model and not asked.replay:
        raise click.UsageError("--model goes with --replay")
    if asked.revision and not asked.replay:
        raise click.UsageError("--revision goes with --replay")
    if asked.stock and not asked.replay:
        raise click.UsageError("--stock goes with --replay")
    if asked.replay:
        require_full_install()
        import_engine()
    with status(f"Verifying {folder}"):
        found = verify_log(
            folder,
            key=key,
            since=since,
            allow_redacted=asked.allow_redacted,
            protocol=asked.protocols or None,
            policy=asked.policies or None,
            replay=asked.replay,
            model=asked.model,
            revision=asked.revision,
            device=asked.device,
            stock=asked.stock,
        )
    if as_json:
        print_json(found.to_dict())
    else:
        _print(found)
    return SUCCESS if found.status == "verified" else NEGATIVE


def _print(found: "Verification") -> None:
    def counts(counted: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counted.items()) or "none"

    facts = [("log", found.origin), ("runs", counts(found.runs))]
    if found.period:
        facts.append(("period", f"runs that started {found.period}, as its exporter says"))
    if found.interrupted:
        facts.append(("", f"{found.interrupted:,} failed closed only by being cut off"))
    if found.replayed:
        facts.append(("replayed", counts(found.replayed)))
    studies = {study.study_id for study in found.studies}
    for name in found.inconclusive:
        what = "ends otherwise" if name in studies else "misses a gate"
        facts.append(("inconclusive", f"{name} {what} here, within drift"))
    for study in found.studies:
        facts += _describe_study(study)
    for model in found.models:
        facts.append(("model", f"{model.name}, weights {model.weights.hex()[:16]}"))
    for in_force in found.protocols:
        facts += _describe(in_force)
    for policy in found.policies:
        facts += _describe_policy(policy)
    unbound = sum(found.runs.values()) - sum(policy.runs for policy in found.policies)
    if found.policies and unbound:
        facts.append(("policy", f"none, {unbound:,} run(s)"))
    facts += [("not checked", what) for what in found.not_checked]
    click.echo(f"{found.status}: {found.entries:,} of {found.size:,} entries")
    print_facts(*facts)


def _describe_study(study: "StudyFound") -> list[tuple[str, str]]:
    verdict = study.status + (f" ({', '.join(study.reasons)})" if study.reasons else "")
    protocol = f", protocol {study.protocol}" if study.protocol else ""
    caveats = {
        "row(s) were left out before sealing": study.skipped,
        "run(s) were logged as cut off, and tried again": study.retried,
        "run(s) or step(s) had no rehash of the weights after them": study.not_rehashed,
    }
    replayed = [("", f"its steps were measured again: {study.replayed}")] if study.replayed else []
    return [
        ("study", f"{study.study_id}: {study.kind} with {study.cells:,} sealed cells, {verdict}"),
        ("", f"{study.model}{protocol}; Pass needs {study.needs}"),
        *(("", f"{count:,} {what}") for what, count in caveats.items() if count),
        *replayed,
    ]


def _describe_policy(found: "PolicyInForce") -> list[tuple[str, str]]:
    from replaycert.cli.reply_view import brief_rule

    return [
        ("policy", f"{found.name} {found.digest.hex()[:16]}, {found.runs:,} run(s)"),
        ("", brief_rule(found.policy.rule) if found.policy else "its rule is withheld"),
    ]


def _describe(in_force: "InForce") -> list[tuple[str, str]]:
    from replaycert.certs.utility import Utility

    protocol, gates = in_force.protocol, in_force.protocol.gates
    named = [gate for gate in Utility.kind_of(protocol).gates if hasattr(gates, gate)]
    thresholds = ", ".join(f"{gate} {getattr(gates, gate):g}" for gate in named)
    limits = f"write {protocol.limits.write:g}, energy {protocol.limits.energy:g}"
    uses = f"{in_force.runs:,} run(s)"
    if in_force.studies:
        uses += f", {in_force.studies:,} study(ies)"
    facts = [
        ("protocol", f"{protocol.name} {in_force.digest.hex()[:16]}, {uses}"),
        ("", f"{protocol.utility}: {thresholds}; {limits}"),
    ]
    if Utility.kind_of(protocol).decodes:
        for_replies = f"write {protocol.limits.write:g}, energy {protocol.limits.reply_energy:g}"
        facts.append(("", f"under a rule: margin {gates.margin:g}; {for_replies}"))
    return facts + [("", f"LAXER THAN STANDARD: {setting}") for setting in in_force.laxer]
