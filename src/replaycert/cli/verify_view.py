"""What `verify` found, for a person to read."""

from math import floor

import click

from replaycert.abi.abi import PAPER_POSITIONS
from replaycert.audit.entry_range import completeness_in_words
from replaycert.audit.period import spell_time
from replaycert.certs.utility import Utility
from replaycert.cli.reply_view import brief_rule
from replaycert.reading.wording import standard_of
from replaycert.terminal.output import print_facts
from replaycert.verify.report import (
    PolicyInForce,
    ProtocolInForce,
    ReplaySample,
    StudyFound,
    Verification,
)


def print_verification(found: Verification) -> None:
    def counts(counted: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counted.items()) or "none"

    facts = [("log", found.origin), ("runs", counts(found.runs))]
    if found.complete:
        facts.append(("period", f"runs that started {found.period}"))
        facts.append(("", completeness_in_words(found.complete, found.reaches)))
    if len(found.keys) > 1:
        facts.append(("key", f"rotated {len(found.keys) - 1:,} time(s), and now {found.keys[-1]}"))
    for restore in found.restores:
        lost = f"a signed log of {restore.lost_size:,} entries was given up for an older copy"
        facts.append(("RESTORED", f"at {spell_time(restore.time)}, {lost}"))
    if found.erased:
        facts.append(("ERASED", f"{found.erased:,} of the runs, which were not checked"))
    if found.interrupted:
        facts.append(("", f"{found.interrupted:,} failed closed only by being cut off"))
    if found.partial:
        facts.append(("", f"{found.partial:,} released only the beginning of a reply"))
    if found.replayed or found.sample:
        facts.append(("replayed", counts(found.replayed)))
    if found.sample:
        facts += _describe_sample(found.sample)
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
    for own in found.utilities:
        derived = f"; derived again: {', '.join(own.checked)}" if own.checked else ""
        facts.append(("Utility", f"{own.utility} is a user's own{derived}"))
    for policy in found.policies:
        facts += _describe_policy(policy)
    unbound = sum(found.runs.values()) - sum(policy.runs for policy in found.policies)
    if found.policies and unbound:
        facts.append(("policy", f"none, {unbound:,} run(s)"))
    facts += [("not checked", what) for what in found.not_checked]
    click.echo(f"{found.status}: {found.entries:,} of {found.size:,} entries")
    print_facts(*facts)


def _describe_sample(sample: ReplaySample) -> list[tuple[str, str]]:
    facts = [("named", run_id) for run_id in sample.named]
    facts += [("drawn", run_id) for run_id in sample.drawn]
    replayed = len(sample.named) + len(sample.drawn)
    facts.append(("sample", f"{replayed:,} of {sample.replayable:,} run(s) that can be replayed"))
    if replayed < sample.replayable and not sample.drawn:
        facts.append(("", "none was drawn at random, so this says nothing of the others"))
    for catch in sample.catches:
        false_runs = f"{catch.false_runs:,} or more false run(s) ({100 * catch.share:.3g}%)"
        chance = "for certain"
        if catch.false_runs <= sample.replayable - replayed:
            chance = f"with a chance of at least {min(floor(1000 * catch.chance), 999) / 10}%"
        facts.append(("", f"{false_runs} would have been caught {chance}"))
    outside = {"erased": sample.erased, "open or failed closed": sample.without_numbers}
    for why, count in outside.items():
        if count:
            facts.append(("", f"it says nothing of {count:,} run(s) that are {why}"))
    return facts


def _describe_study(study: StudyFound) -> list[tuple[str, str]]:
    verdict = study.status + (f" ({', '.join(study.reasons)})" if study.reasons else "")
    protocol = f", protocol {study.protocol}" if study.protocol else ""
    needs = "as signed, since its plan is withheld"
    if study.needs is not None:
        needs = standard_of(study.status, study.needs)
    caveats = {
        "row(s) were left out before sealing": study.skipped,
        "run(s) were logged as cut off, and tried again": study.retried,
        "run(s) or step(s) had no rehash of the weights after them": study.not_rehashed,
    }
    replayed = [("", f"its steps were measured again: {study.replayed}")] if study.replayed else []
    return [
        ("study", f"{study.study_id}: {study.kind} with {study.cells:,} sealed cells, {verdict}"),
        ("", f"{study.model}{protocol}; {needs}"),
        *(("", f"{count:,} {what}") for what, count in caveats.items() if count),
        *replayed,
    ]


def _describe_policy(found: PolicyInForce) -> list[tuple[str, str]]:
    return [
        ("policy", f"{found.name} {found.digest.hex()[:16]}, {found.runs:,} run(s)"),
        ("", brief_rule(found.policy.rule) if found.policy else "its rule is withheld"),
    ]


def _describe(in_force: ProtocolInForce) -> list[tuple[str, str]]:
    protocol, gates = in_force.protocol, in_force.protocol.gates
    named = [gate for gate in Utility.kind_of(protocol).gates if hasattr(gates, gate)]
    own = ["its own conditions"] if protocol.custom else []
    thresholds = ", ".join([*(f"{gate} {getattr(gates, gate):g}" for gate in named), *own])
    limits = f"write {protocol.limits.write:g}, energy {protocol.limits.energy:g}"
    uses = f"{in_force.runs:,} run(s)"
    if in_force.studies:
        uses += f", {in_force.studies:,} study(ies)"
    facts = [
        ("protocol", f"{protocol.name} {in_force.digest.hex()[:16]}, {uses}"),
        ("", f"{protocol.utility}: {thresholds}; {limits}"),
    ]
    if protocol.layers:
        facts.append(("", f"writes at the blocks {', '.join(map(str, protocol.layers))}"))
    takes_rules = protocol.utility == "emit" and protocol.positions == PAPER_POSITIONS
    if takes_rules:
        for_replies = f"write {protocol.limits.write:g}, energy {protocol.limits.reply_energy:g}"
        facts.append(("", f"under a rule: margin {gates.margin:g}; {for_replies}"))
    return facts + [("", f"LAXER THAN STANDARD: {setting}") for setting in in_force.laxer]
