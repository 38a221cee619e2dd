"""Threads that wait for the store share one durable write, and no failure."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from replaycert import verify_log
from replaycert.audit.run_audit import RunAudit
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.errors import StoreError
from tests.replies import Script

SCRIPT = Script()
WORDS = "cat", "owl", "fox", "sea"


def begin(ledger, text):
    run = ledger.start(SCRIPT.terms, SCRIPT.subject)
    run.record([SCRIPT.restored(), SCRIPT.segment(text)])
    return run


def at_once(ledger, calls):
    """Each call's error or None, and how many transactions were committed.

    All are waiting before any may write.
    """
    writer, statements = ledger._writer, []
    ledger.store._db.set_trace_callback(statements.append)
    with ThreadPoolExecutor(len(calls)) as threads:
        with writer._turn:
            futures = [threads.submit(call) for call in calls]
            while len(writer._queue) < len(calls):
                assert not any(future.done() for future in futures)
                time.sleep(0.001)
        errors = [future.exception() for future in futures]
    return errors, statements.count("COMMIT")


def released(ledger, run):
    return StoredRun.of(ledger.store, run.id).partial_text


def test_the_segments_of_several_threads_share_one_durable_write(ledger, store):
    runs = [begin(ledger, word) for word in WORDS]
    assert at_once(ledger, [run.save_progress for run in runs]) == ([None] * 4, 1)
    assert [released(ledger, run) for run in runs] == [f" {word}" for word in WORDS]
    assert verify_log(store).partial == 4


def test_so_do_starts_and_decisions(ledger, store):
    first, second = begin(ledger, "cat"), begin(ledger, "owl")
    calls = [first.save_progress, lambda: second.decide("cancelled"), lambda: begin(ledger, "fox")]
    assert at_once(ledger, calls) == ([None] * 3, 1)
    assert verify_log(store).runs == {"open": 2, "abstained": 1}


@pytest.mark.parametrize("failing", range(len(WORDS)))
def test_a_segment_that_the_store_refuses_loses_no_other(failing, ledger, store, monkeypatch):
    runs, append = [begin(ledger, word) for word in WORDS], Store.append

    def refusing(self, signer, entries, blobs):
        append(self, signer, entries, blobs)
        if entries[0].id == runs[failing].id:
            raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "append", refusing)
        errors, _ = at_once(ledger, [run.save_progress for run in runs])
    assert [n for n, error in enumerate(errors) if error] == [failing]
    due = [None if n == failing else f" {word}" for n, word in enumerate(WORDS)]
    assert [released(ledger, run) for run in runs] == due

    for run in runs:
        run.record([SCRIPT.segment("is")])
        run.save_progress()
    assert [released(ledger, run) for run in runs] == [f" {word} is" for word in WORDS]
    assert verify_log(store).runs == {"open": 4}


def test_no_segment_follows_a_run_that_was_closed(ledger, store):
    run = begin(ledger, "cat")
    run.interrupt()
    run.save_progress()
    found = verify_log(store)
    assert (found.interrupted, found.partial) == (1, 0)


def test_a_segment_that_the_validator_refuses_is_not_released(ledger, store):
    run = begin(ledger, "a red")
    run.save_progress()
    run.record([SCRIPT.segment("dog")])
    run.save_progress()
    run.decide("exhausted")
    outcome = StoredRun.of(ledger.store, run.id).outcome()
    assert (outcome.reason, released(ledger, run)) == ("validator", " a red")
    assert "`never`" in outcome.detail
    assert verify_log(store).runs == {"abstained": 1}


def test_an_interrupt_within_the_audit_leaves_a_log_that_verifies(ledger, store, monkeypatch):
    run, see = begin(ledger, "cat"), RunAudit.see

    def interrupted(*arguments):
        see(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunAudit, "see", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run.save_progress()
    run.decide("cancelled")
    assert verify_log(store).runs == {"abstained": 1}
