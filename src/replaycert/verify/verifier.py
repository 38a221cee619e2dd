"""The verifier's steps, in order:

1. The checkpoint is signed by the key.
2. The entries are those that it signs, and extend the earlier checkpoint if one is given.
   Those of a period are a whole range of the log, with an edge on each side of the period.
3. Every entry is canonical, and every run's and study's verdict follows from its evidence.
   No entry's time is before an earlier one's. A store's indexes say what its entries do.
4. If a way to run the model is given, it gives what the runs and the studies' steps recorded,
   or what the runs that were named or drawn did.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.entry_range import Coverage
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.time_order import TimeOrder
from replaycert.certs.entries import (
    Entry,
    Erasure,
    Observation,
    RunEntry,
    Seal,
    Start,
    StudyEntry,
    read_entry,
)
from replaycert.certs.laxer import laxer_settings
from replaycert.certs.protocol import Protocol
from replaycert.certs.study import Step
from replaycert.certs.terms import ModelIdentity
from replaycert.errors import BadInput, EvidenceError
from replaycert.rules.policy import Policy
from replaycert.verify.erasures import erased_by
from replaycert.verify.index import IndexCheck
from replaycert.verify.log_entries import LogEntries
from replaycert.verify.policies import Policies
from replaycert.verify.replays import LoggedStudy, Replayer, ReplayLevel, check_reproduction
from replaycert.verify.report import ProtocolInForce, Verification
from replaycert.verify.runs import RunVerifier
from replaycert.verify.sample import Replayable
from replaycert.verify.signed_log import open_log
from replaycert.verify.studies import Studies
from replaycert.verify.study_kind import SealedCells, StudyKind, read_plan
from replaycert.verify.utilities import GivenUtility, LoggedUtilities

Entries = Callable[[], Iterator[tuple[int, bytes]]]

NOT_CHECKED = {
    "key": "whose key this is: it was taken from the store itself (--key)",
    "since": "that the key holder has not rewritten or truncated the log (--since)",
    "one run": "the rest of the log, where this run could have later entries or a study",
    "unproved": "that no run of the period, and no later entry of one, was left out",
    "so far": "that the period has no later runs: this checkpoint has no entry from after it",
    "restored": "the runs of the period that were lost when the log was put back from a backup",
    "stretch": "that times are in order outside this range of the log, as a whole export shows",
    "period": "any study, and the runs that started outside the period",
    "sample": "the numbers of runs that were neither named nor drawn, and of studies' steps",
    "redacted": "the text that was withheld, and so whether a study ran the cells that it sealed",
    "erased": "the text and the evidence of the runs that were erased. Their verdicts are as "
    "they state them",
    "erased policy": "a policy all of whose runs were erased, which is matched only by its name",
    "model": "that a model gives the recorded numbers, or the text the recorded ids (--replay)",
    "gates": "the gates and the run audit, which are as the runs state them: their numbers, "
    "actions and replies are withheld",
    "studies": "the plans and the verdicts of studies whose evidence is withheld",
    "rules": "that replies keep their rules, and their actions the limits: both are withheld",
    "masks": "the masks and the token bytes of rules, which only --replay computes again",
    "leads": "the leads of replies under masks that are gone. Their tokens were replayed",
    "snapshots": "the digests of snapshots in formats 1 and 2, which are of a layout that is gone",
    "tolerant": "the last bits of numbers, and uncertified text, from other environments",
    "failed": "the numbers of runs that failed closed or are open, unless they were only cut off "
    "after releasing a segment",
    "invalid": "the numbers in the steps of studies that are Invalid",
    "search": "the probe calls, measurements and times, which are the writer's own record",
}


@dataclass(frozen=True, kw_only=True)
class Demands:
    key: Verifier | None = None
    since: bytes | None = None
    later: bytes | None = None
    """A checkpoint that leads back from `key` to the one that signed an earlier export."""
    allow_redacted: bool = False
    allow_erased: bool = False
    protocols: tuple[Protocol, ...] = ()
    """If any are given, every run and study must be under one of them."""
    policies: tuple[Policy, ...] = ()
    """If any are given, there must be runs, and each must be shown to be bound to one of them."""
    utilities: tuple[GivenUtility, ...] = ()
    """Users' own, whose conditions are to be derived again."""
    replayer: Replayer | None = None
    named: tuple[str, ...] = ()
    sample: int = 0
    """If there are either, only the runs `named` are replayed, and so many others at random."""


def verify(folder: Path, kinds: Sequence[StudyKind], demands: Demands) -> Verification:
    """Raises `EvidenceError`, naming the check and the entry, if anything does not hold."""
    with open_log(folder, demands.key, demands.later) as log:
        checkpoint = log.checkpoint
        since = _earlier(checkpoint, log.key, demands.since)
        if isinstance(log.files, Store):
            log.files.require_sound()
            log.files.require_all_signed(log.key)
        erased = erased_by(log.entries(since))  # nothing is interpreted until all is proved
        entries, blobs = partial(log.entries, again=True), log.blobs(erased)
        if blobs.is_redacted and not demands.allow_redacted:
            advice = "If the export is meant to be redacted, pass --allow-redacted"
            raise EvidenceError("blob", f"every private blob is missing. {advice}")
        index_check = None
        if isinstance(log.files, Store):
            index_check = IndexCheck(log.files, blobs, checkpoint.size)
        policies = Policies(blobs, demands.policies)
        utilities = LoggedUtilities(demands.utilities)
        runs = RunVerifier(blobs, utilities=utilities)
        log_entries = LogEntries(checkpoint, is_whole=log.extent == "whole")
        studies = Studies(
            kinds, blobs, partial(_require_protocol, demands.protocols), utilities=utilities
        )
        protocols: Counter[Protocol] = Counter()
        models: dict[ModelIdentity, None] = {}
        order, replayable = TimeOrder(), Replayable()
        count, has_rules = 0, False
        for index, data in entries():
            try:
                entry = read_entry(data)
                log_entries.see(index, entry)
                if isinstance(entry, RunEntry):
                    runs.see(entry, data)
                elif isinstance(entry, Erasure):
                    runs.see_erasure(entry, is_whole_log=log.extent == "whole")
                order.see(entry)
                if demands.replayer:
                    replayable.see(entry)
                if index_check:
                    index_check.see(index, entry)
                if log.extent == "whole":
                    studies.see(entry)
                policies.see(entry)
                if isinstance(entry, Start):
                    _require_protocol(demands.protocols, entry.terms.protocol)
                    protocols[entry.terms.protocol] += 1
                    models[entry.terms.model] = None
                    has_rules = has_rules or entry.terms.rule is not None
            except EvidenceError as error:
                raise error.at(index) from error
            count += 1
        if index_check:
            index_check.finish()
        policies.finish()
        if runs.erased and not demands.allow_erased:
            detail = f"{len(runs.erased):,} run(s) were erased, which could hide a false one"
            raise EvidenceError("erased", f"{detail}. To accept that, pass --allow-erased")
        levels: dict[str, ReplayLevel] = {}
        gone: set[str] = set()
        sample = None
        if demands.replayer:
            if blobs.is_redacted:
                raise BadInput("a redacted export cannot be replayed: its prompts are withheld")
            if demands.named or demands.sample:
                sample = replayable.choose(demands.named, demands.sample, runs.erased)
            chosen = sample.named + sample.drawn if sample else replayable.runs(runs.erased)
            levels, gone = _replay(entries, blobs, demands.replayer, set(chosen), utilities)
            if sample is None:
                _rerun(entries, blobs, kinds, studies, demands.replayer, utilities)
        coverage = log.coverage
    found = tuple(studies.found.values())
    every_level = levels | {each.study_id: each.replayed for each in found if each.replayed}
    unchecked = {
        "key": demands.key is None,
        "since": demands.since is None,
        "one run": log.extent == "one run",
        "redacted": blobs.is_redacted,
        "erased": bool(runs.erased),
        "erased policy": policies.has_only_a_name,
        "gates": runs.has_unchecked_gates,
        "studies": any(study.needs is None for study in found),
        "rules": runs.has_unchecked_replies,
        "masks": demands.replayer is None and has_rules,
        "model": demands.replayer is None,
        "sample": sample is not None and (len(levels) < sample.replayable or bool(found)),
        "leads": "leads" in gone,
        "snapshots": "snapshots" in gone,
        "tolerant": any(level != "exact" for level in every_level.values()),
        "failed": demands.replayer is not None and replayable.without_numbers > 0,
        "invalid": demands.replayer is not None and studies.has_invalid_steps,
        "search": True,
    }
    inconclusive = tuple(name for name, level in every_level.items() if level == "inconclusive")
    return Verification(
        status="inconclusive" if inconclusive else "verified",
        origin=checkpoint.origin,
        size=checkpoint.size,
        entries=count,
        runs=dict(+runs.statuses),
        interrupted=runs.interrupted,
        partial=runs.partial,
        erased=len(runs.erased),
        studies=found,
        protocols=_in_force(protocols, studies.protocols),
        utilities=utilities.found,
        policies=policies.in_force,
        period=log.period,
        complete=coverage.complete if coverage else None,
        reaches=coverage.latest if coverage else None,
        restores=tuple(log_entries.restores),
        keys=_keys_of(checkpoint, log.key),
        models=tuple(models),
        replayed=dict(Counter(map(str, levels.values()))),
        sample=sample,
        inconclusive=inconclusive,
        not_checked=(
            *log.not_checked,
            *not_checked_of_period(coverage),
            *utilities.not_checked(),
            *(NOT_CHECKED[what] for what, applies in unchecked.items() if applies),
        ),
    )


def not_checked_of_period(coverage: Coverage | None) -> list[str]:
    if coverage is None:
        return []
    unchecked: dict[str, bool] = {
        coverage.complete: coverage.complete != "proved",
        "stretch": coverage.complete != "unproved",
        "period": True,
    }
    return [NOT_CHECKED[what] for what, applies in unchecked.items() if applies]


def _earlier(latest: Checkpoint, key: Verifier, note: bytes | None) -> Checkpoint | None:
    try:
        return None if note is None else latest.open_earlier(note, key)
    except EvidenceError as error:
        if error.check == "checkpoint":
            raise BadInput(
                f"--since needs what `log checkpoint` printed; this is {error.detail}"
            ) from error
        raise EvidenceError("since", f"in the earlier checkpoint, {error.detail}") from error


def _keys_of(checkpoint: Checkpoint, key: Verifier) -> tuple[str, ...]:
    return (str(checkpoint.first_key(key)), *(each.new for each in checkpoint.handovers))


def _require_protocol(wanted: tuple[Protocol, ...], found: Protocol | None) -> None:
    if wanted and found is None:
        detail = "the study's protocol is withheld. Ask for an export that is not redacted"
        raise EvidenceError("protocol", detail)
    if wanted and found and found not in wanted:
        raise EvidenceError("protocol", f"its protocol, {found.name!r}, is not the one given")


def _replay(
    entries: Entries, blobs: Blobs, replayer: Replayer, chosen: set[str], utilities: LoggedUtilities
) -> tuple[dict[str, ReplayLevel], set[str]]:
    """Each run's level, and the keys in `NOT_CHECKED` of what could not be computed again."""
    by_run: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
    for index, data in entries():
        entry = read_entry(data)
        if isinstance(entry, RunEntry) and entry.id in chosen:
            by_run[entry.id][index] = entry
    levels, gone = {}, set()
    for indexed in by_run.values():
        run = StoredRun(list(indexed.values()), blobs)
        utilities.see_protocol(run.terms.protocol)
        try:
            here = replayer.reproduce(run)
            levels[run.id] = check_reproduction(run, here)
        except EvidenceError as error:
            raise error.at(max(indexed)) from error
        if here.shortfalls is not None:
            gone.add("leads")
        if run.terms.version < 3:
            gone.add("snapshots")
    return levels, gone


def _rerun(
    entries: Entries,
    blobs: Blobs,
    kinds: Sequence[StudyKind],
    studies: Studies,
    replayer: Replayer,
    utilities: LoggedUtilities,
) -> None:
    by_study: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
    for index, data in entries():
        entry = read_entry(data)
        if isinstance(entry, StudyEntry) and studies.has_sound_steps(entry.id):
            by_study[entry.id][index] = entry
    for study_id, indexed in by_study.items():
        [seal] = [entry for entry in indexed.values() if isinstance(entry, Seal)]
        events = (blobs.study_event(e) for e in indexed.values() if isinstance(e, Observation))
        study = LoggedStudy(
            id=study_id,
            sealed_at=seal.time,
            plan=read_plan(kinds, blobs, seal),
            cells=list(SealedCells(blobs, seal)),
            steps=[event for event in events if isinstance(event, Step)],
        )
        utilities.see_protocol(study.plan.judged_under, study.plan.adds_select)
        try:
            studies.note(study_id, replayed=replayer.rerun(study))
        except EvidenceError as error:
            raise error.at(max(indexed)) from error


def _in_force(runs: Counter[Protocol], studies: Counter[Protocol]) -> tuple[ProtocolInForce, ...]:
    return tuple(
        ProtocolInForce(each, each.digest, runs[each], laxer_settings(each), studies[each])
        for each in runs | studies
    )
