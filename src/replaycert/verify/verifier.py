"""The verifier's steps, in order:

1. The checkpoint is signed by the key.
2. The entries are those that it signs, and extend the earlier checkpoint if one is given.
3. Every entry is canonical, and every run's and study's verdict follows from its evidence.
4. If a way to reproduce runs is given, the model gives what they recorded.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from replaycert.audit.blobs import Blobs
from replaycert.audit.checkpoint import Checkpoint, Verifier
from replaycert.audit.export import PROOFS
from replaycert.audit.proofs import RUN_PROOFS
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.audit.tiles import Tiles
from replaycert.certs.entries import MAX_BLOB_BYTES, Entry, RunEntry, Start, read_entry
from replaycert.certs.protocol import Protocol
from replaycert.certs.terms import ModelIdentity
from replaycert.errors import BadInput, EvidenceError
from replaycert.verify.replays import Level, Reproduce, check_reproduction
from replaycert.verify.report import InForce, Verification, laxer_settings
from replaycert.verify.runs import Runs
from replaycert.verify.studies import Studies
from replaycert.verify.study_kind import StudyKind
from replaycert.verify.tree import signed_entries

Entries = Callable[[], Iterator[tuple[int, bytes]]]

NOT_CHECKED = {
    "key": "whose key this is: it was taken from the store itself (--key)",
    "since": "that the key holder has not rewritten or truncated the log (--since)",
    "one run": "the rest of the log, where this run could have later entries or a study",
    "redacted": "the text that was withheld, and so whether a study ran the cells that it sealed",
    "model": "that a model gives the recorded numbers, or the text the recorded ids (--replay)",
    "rules": "that replies keep their rules, and their actions the limits: both are withheld",
    "masks": "the masks and the token bytes of rules, which only --replay computes again",
    "tolerant": "the last bits of numbers, and uncertified text, from other environments",
    "failed": "the numbers of runs that failed closed or are open",
    "steps": "that a model gives the numbers in the steps of studies other than cohorts",
    "search": "the probe calls, measurements and times, which are the writer's own record",
}


@dataclass(frozen=True, kw_only=True)
class Demands:
    key: Verifier | None = None
    since: bytes | None = None
    allow_redacted: bool = False
    protocols: tuple[Protocol, ...] = ()
    """If any are given, every run and study must be under one of them."""
    reproduce: Reproduce | None = None


def verify(folder: Path, kinds: Sequence[StudyKind], demands: Demands) -> Verification:
    """Raises `EvidenceError`, naming the check and the entry, if anything does not hold."""
    with _open(folder, demands.key) as (log, key):
        checkpoint = key.open(log.checkpoint())
        since = _earlier(key, demands.since)
        if isinstance(log, Store):
            log.require_all_signed(key)
        entries, is_one_run = _proved(log, checkpoint, since)
        blobs = Blobs(lru_cache(maxsize=2)(log.blob))
        runs = Runs(blobs, demands.allow_redacted)
        studies = Studies(
            kinds, blobs, runs.is_withheld, partial(_require_protocol, demands.protocols)
        )
        protocols: Counter[Protocol] = Counter()
        models: dict[ModelIdentity, None] = {}
        count, has_rules = 0, False
        for index, data in entries():
            try:
                entry = read_entry(data)
                if isinstance(entry, RunEntry):
                    runs.see(entry, data)
                if isinstance(log, Store):
                    log.require_indexed(index, entry)
                if not is_one_run:
                    studies.see(entry)
                if isinstance(entry, Start):
                    _require_protocol(demands.protocols, entry.terms.protocol)
                    protocols[entry.terms.protocol] += 1
                    models[entry.terms.model] = None
                    has_rules = has_rules or entry.terms.rule is not None
            except EvidenceError as error:
                raise error.at(index) from error
            count += 1
        levels: dict[str, Level] = {}
        if demands.reproduce:
            if runs.withheld:
                raise BadInput("a redacted export cannot be replayed: its prompts are withheld")
            levels = _replay(entries, blobs, demands.reproduce)
    unchecked = {
        "key": demands.key is None,
        "since": demands.since is None,
        "one run": is_one_run,
        "redacted": runs.withheld > 0,
        "rules": runs.has_unchecked_replies,
        "masks": demands.reproduce is None and has_rules,
        "model": demands.reproduce is None,
        "tolerant": any(level != "exact" for level in levels.values()),
        "failed": demands.reproduce is not None and len(levels) < runs.statuses.total(),
        "steps": demands.reproduce is not None and studies.has_steps,
        "search": True,
    }
    inconclusive = tuple(run_id for run_id, level in levels.items() if level == "inconclusive")
    return Verification(
        status="inconclusive" if inconclusive else "verified",
        origin=checkpoint.origin,
        size=checkpoint.size,
        entries=count,
        runs=dict(+runs.statuses),
        interrupted=runs.interrupted,
        studies=tuple(studies.found.values()),
        protocols=tuple(_in_force(protocol, count) for protocol, count in protocols.items()),
        models=tuple(models),
        replayed=dict(Counter(map(str, levels.values()))),
        inconclusive=inconclusive,
        not_checked=tuple(NOT_CHECKED[what] for what, applies in unchecked.items() if applies),
    )


@contextmanager
def _open(folder: Path, key: Verifier | None) -> Iterator[tuple[Store | Tiles, Verifier]]:
    is_export = any((folder / part).exists() for part in ("checkpoint", "tile", "blobs", PROOFS))
    if is_export:
        if key is None:
            raise BadInput("an export needs --key: a key found inside it would prove nothing")
        yield Tiles(folder), key
    elif (folder / DATABASE).exists():
        with closing(Store(folder)) as store:
            yield store, key or store.verifier()
    else:
        raise BadInput(
            f"{folder} is neither a store nor an export. A study's evidence is in its store"
        )


def _earlier(key: Verifier, note: bytes | None) -> Checkpoint | None:
    try:
        return None if note is None else key.open(note)
    except EvidenceError as error:
        if error.check == "checkpoint":
            raise BadInput(
                f"--since needs what `log checkpoint` printed; this is {error.detail}"
            ) from error
        raise EvidenceError("since", f"in the earlier checkpoint, {error.detail}") from error


def _proved(
    log: Store | Tiles, checkpoint: Checkpoint, since: Checkpoint | None
) -> tuple[Entries, bool]:
    """Nothing is interpreted until all of it is known to be signed."""
    if isinstance(log, Store) or not (log.folder / PROOFS).exists():
        deque(signed_entries(log, checkpoint, since), maxlen=0)
        return partial(signed_entries, log, checkpoint, again=True), False
    if since:
        raise BadInput("--since needs a whole log, and this export holds one run")
    proofs = RUN_PROOFS.read(log.require("inclusion", PROOFS, MAX_BLOB_BYTES), 1)
    deque(proofs.checked(checkpoint), maxlen=0)
    return partial(proofs.checked, checkpoint), True


def _require_protocol(wanted: tuple[Protocol, ...], found: Protocol) -> None:
    if wanted and found not in wanted:
        raise EvidenceError("protocol", f"its protocol, {found.name!r}, is not the one given")


def _replay(entries: Entries, blobs: Blobs, reproduce: Reproduce) -> dict[str, Level]:
    by_run: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
    for index, data in entries():
        entry = read_entry(data)
        if isinstance(entry, RunEntry):
            by_run[entry.id][index] = entry
    levels = {}
    for indexed in by_run.values():
        run = StoredRun(list(indexed.values()), blobs)
        if run.decision and run.decision.verdict.status != "failed_closed":
            try:
                levels[run.id] = check_reproduction(run, reproduce(run))
            except EvidenceError as error:
                raise error.at(max(indexed)) from error
    return levels


def _in_force(protocol: Protocol, runs: int) -> InForce:
    return InForce(protocol, protocol.digest, runs, laxer_settings(protocol))
