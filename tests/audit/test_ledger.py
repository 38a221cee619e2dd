import sqlite3
import stat
from contextlib import closing, contextmanager

import pytest

from replaycert import BadInput, EvidenceError, StoreError, verify_log
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import INTERRUPTED
from replaycert.certs.events import Logged
from tests import records
from tests.records import ACTION, SUBJECT, TERMS


def edit(store, *statements):
    with closing(sqlite3.connect(store / "log.sqlite3")) as db, db:
        for statement in statements:
            db.execute(statement)


def test_the_key_and_the_store_are_their_owners_alone(ledger, store):
    assert stat.S_IMODE((store / "signing.key").stat().st_mode) == 0o600
    assert stat.S_IMODE(store.stat().st_mode) == 0o700
    (store / "signing.key").chmod(0o440)  # as an orchestrator mounts a secret
    Ledger(store).close()
    for mode in (0o660, 0o604):
        (store / "signing.key").chmod(mode)
        with pytest.raises(BadInput, match="chmod 600"):
            Ledger(store)


def test_a_key_kept_outside_is_needed_to_write_but_not_to_read(store, tmp_path):
    with closing(Ledger(store, tmp_path / "keys/mine")) as ledger:
        records.committed(ledger)
    assert not (store / "signing.key").exists()
    assert verify_log(store).runs == {"committed": 1}
    with pytest.raises(BadInput, match="--key-file"):
        Ledger(store)
    Ledger(tmp_path / "other").close()
    with pytest.raises(BadInput, match="not the key that signs"):
        Ledger(store, tmp_path / "other/signing.key")


def test_two_stores_under_one_key_have_two_origins(tmp_path):
    for name in "ab":
        Ledger(tmp_path / name, tmp_path / "key").close()
    assert verify_log(tmp_path / "a").origin != verify_log(tmp_path / "b").origin


def test_a_live_run_is_never_closed_by_another_ledger(ledger, store):
    run = ledger.start(TERMS, SUBJECT)
    Ledger(store).close()
    assert verify_log(store).runs == {"open": 1}
    ledger.close()
    with closing(Store(store)) as opened:
        assert StoredRun.find(opened, run.id).verdict == INTERRUPTED


def test_an_interrupt_just_after_a_write_loses_and_repeats_nothing(ledger, store, monkeypatch):
    run = ledger.start(TERMS, SUBJECT)
    run.record([Logged(records.restored()), Logged(records.opened())])
    transaction = ledger.store.transaction

    @contextmanager
    def interrupted():
        with transaction():
            yield
        raise KeyboardInterrupt

    monkeypatch.setattr(ledger.store, "transaction", interrupted)
    run.record([Logged(records.trial(leads=(0.1,)), ACTION)])
    with pytest.raises(KeyboardInterrupt):
        run.save_progress()
    with pytest.raises(KeyboardInterrupt):
        run.decide("cancelled")
    monkeypatch.undo()
    run.decide("cancelled")
    assert len(list(StoredRun.find(ledger.store, run.id).events())) == 3
    assert verify_log(store).runs == {"abstained": 1}


@pytest.mark.parametrize(
    "statement", ["DELETE FROM entries WHERE step = 3", "UPDATE nodes SET hash = zeroblob(32)"]
)
def test_nothing_is_signed_on_top_of_a_changed_tree(statement, ledger, store):
    records.committed(ledger)
    edit(store, statement)
    with pytest.raises(EvidenceError, match="no longer matches"):
        ledger.start(TERMS, SUBJECT)


@pytest.mark.parametrize(
    ("statements", "error", "cause"),
    [
        (["PRAGMA user_version = 99"], BadInput, "version 99. Install a newer release"),
        (["DROP TABLE blobs", "CREATE VIEW blobs AS SELECT 1"], StoreError, "not a ReplayCert"),
        (["UPDATE head SET key = 'x'"], EvidenceError, "key is damaged"),
        (["DELETE FROM head"], EvidenceError, "checkpoint"),
        (["DELETE FROM entries WHERE step = 1"], EvidenceError, "missing"),
        (["UPDATE entries SET data = x'00' WHERE step = 2"], EvidenceError, "entry 2 fails `root`"),
        (["UPDATE blobs SET data = x'90'"], EvidenceError, "not what was logged"),
    ],
)
def test_a_damaged_store_is_refused_by_name(statements, error, cause, ledger, store):
    records.committed(ledger)
    edit(store, *statements)
    with pytest.raises(error, match=cause):
        verify_log(store)
