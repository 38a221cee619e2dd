"""Logs as a dishonest key holder would write them: any entries, correctly signed."""

import pytest

from replaycert import EvidenceError, verify_log
from replaycert.audit.batch import Batch
from replaycert.audit.checkpoint import Checkpoint, Signer
from replaycert.audit.merkle import Frontier
from replaycert.audit.tiles import blob_path, write_file, write_tiles
from replaycert.certs.entries import RELEASE as RELEASES
from replaycert.certs.entries import CommitAttempt, Decision, Start, write_entry
from replaycert.certs.events import Trial
from replaycert.certs.reply import Writes
from replaycert.certs.summary import summarise
from tests import records
from tests.records import CERTIFIED, COMMITTED, RELEASE, SUBJECT, TERMS
from tests.verify import second_verifier

SIGNER = Signer("forger", bytes(32))
RUN = {"run_id": "a" * 32, "time": 0}
PASSED = summarise(TERMS, records.trial(), records.ACTION)


def forge(folder, *makers, actions=(records.ACTION,)):
    """Write an export, and return the key that it verifies under."""
    batch, tree = Batch(), Frontier()
    for action in actions:
        batch.keep("writes", Writes.blob_of(action, SUBJECT.salt))
    made = [make(batch) for make in makers]
    entries = [each if isinstance(each, bytes) else write_entry(each) for each in made]
    for entry in entries:
        tree.append(entry)
    write_tiles(folder, entries)
    write_file(folder, "checkpoint", SIGNER.sign(Checkpoint("forger", tree.size, tree.root)))
    for name, blob in batch.blobs.items():
        write_file(folder, blob_path(name), blob)
    return str(SIGNER.verifier)


def start(terms=TERMS, subject=SUBJECT, step=0):
    def make(batch):
        batch.keep("subject", subject.blob)
        return Start(**RUN, step=step, terms=terms, attempt=None)

    return make


def decision(*events, verdict=CERTIFIED, step=1, trials=None, terms=TERMS, action=records.ACTION):
    events = events or (records.restored(), records.opened(), records.trial())
    summaries = tuple(summarise(terms, e, action) for e in events if isinstance(e, Trial))
    return lambda batch: Decision(
        **RUN,
        step=step,
        trajectory=batch.keep_trajectory(events),
        verdict=verdict,
        trials=summaries if trials is None else trials,
    )


def commit(events=None, verdict=COMMITTED, release=RELEASE, step=2):
    events = [records.final()] if events is None else events
    return lambda batch: CommitAttempt(
        **RUN,
        step=step,
        trajectory=batch.keep_trajectory(events),
        verdict=verdict,
        release=release and batch.keep("release", RELEASES.write(release, 1)),
    )


def refusals(folder, *makers):
    """The check that each verifier names."""
    key = forge(folder, *makers)
    with pytest.raises(EvidenceError) as ours:
        verify_log(folder, key=key)
    with pytest.raises(second_verifier.Refused) as second:
        second_verifier.verify(folder, key)
    return {ours.value.check, second.value.args[0]}
