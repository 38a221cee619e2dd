"""`log backup` makes a consistent copy while the store is written to."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from replaycert import BadInput, verify_log
from replaycert.audit import backup
from replaycert.audit.path_lock import PathLock
from replaycert.audit.store import DATABASE, Store
from tests import records
from tests.audit.test_forks import advised_command, log_a_run
from tests.protocols.cohort.test_forged_cohorts import attempt, seal
from tests.records import SUBJECT, TERMS


@pytest.fixture
def target(tmp_path):
    """Named so that its folder is a store."""
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups" / DATABASE


def between_pieces(monkeypatch, *writes):
    """Each is made after one piece has been copied. It would wait, if the store were held."""
    advance, waiting = backup._BackupCopy.advance, list(writes)

    def advance_and_write(copy):
        has_more = advance(copy)
        if waiting:
            waiting.pop(0)()
        return has_more

    monkeypatch.setattr(backup, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(backup._BackupCopy, "advance", advance_and_write)


def test_writers_go_on_while_it_copies(ledger, target, monkeypatch):
    seal(ledger)
    attempt(ledger)
    ledger.start(TERMS, SUBJECT)
    between_pieces(monkeypatch, *[lambda: records.committed(ledger)] * 3)
    backup.back_up(ledger.store, target)
    assert (list(target.parent.iterdir()), target.stat().st_mode & 0o777) == ([target], 0o600)
    assert verify_log(target.parent) == verify_log(ledger.store.folder)
    with closing(Store(target.parent)) as copy:
        assert copy.index.has_runs


def test_a_run_erased_meanwhile_leaves_no_trace(ledger, target, monkeypatch, cli):
    run_id, _ = records.asking(ledger, "a private text"), records.asking(ledger, "another")

    def erase():
        assert b"a private text" in records.bytes_in(target.parent)  # it has been copied
        assert cli("log", "erase", "--run", run_id).code == 0

    between_pieces(monkeypatch, erase)
    backup.back_up(ledger.store, target)
    assert b"a private text" not in target.read_bytes()
    assert verify_log(target.parent, allow_erased=True).erased == 1


def test_new_blobs_that_take_the_places_of_erased_ones_are_copied(ledger, target, monkeypatch, cli):
    records.asking(ledger, "one")
    cli("log", "erase", "--run", records.asking(ledger, "two"))
    finish = backup._BackupCopy.finish

    def reindex_and_finish(copy):
        cli("log", "reindex")
        records.asking(ledger, "three")
        finish(copy)

    monkeypatch.setattr(backup._BackupCopy, "finish", reindex_and_finish)
    backup.back_up(ledger.store, target)
    assert verify_log(target.parent, allow_erased=True).runs == {"committed": 3}


def test_it_is_restored_as_the_docs_say(store, target, cli):
    log_a_run(store)
    assert cli("log", "backup", target, "--json").json["entries"] == 4
    log_a_run(store)
    shutil.copy(target, store / DATABASE)
    cli(*advised_command(store))
    log_a_run(store)
    assert verify_log(store).runs == {"committed": 2}


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_store_keeps_its_version(version, store, target, cli):
    shutil.copytree(Path(__file__).parents[1] / f"fixtures/v{version}/store", store)
    assert cli("log", "backup", target).code == 0
    assert verify_log(target.parent) == verify_log(store)
    with closing(Store(target.parent)) as copy, closing(Store(store)) as original:
        assert copy.version() == original.version()


def test_it_stays_out_of_the_store_where_erased_text_must_not_be(ledger, store, cli, tmp_path):
    records.committed(ledger)
    (tmp_path / "link").symlink_to(store)
    for inside in (store / "monday", store / "owners" / "monday", tmp_path / "link" / "monday"):
        assert "in the store's folder" in cli("log", "backup", inside).err
        assert not inside.exists()


def test_verify_does_not_call_it_a_bad_receipt(ledger, target, cli):
    records.committed(ledger)
    backup.back_up(ledger.store, target)
    done = cli("verify", target, "--key", ledger.store.verifier())
    assert (done.code, "is a database" in done.err) == (2, True)


def test_it_replaces_nothing_and_copies_no_altered_log(ledger, store, target, cli):
    records.committed(ledger)
    assert "exists" in cli("log", "backup", store / DATABASE).err
    (draft := target.with_name(f".{DATABASE}.partial")).mkdir()
    with closing(PathLock(draft)) as lock, pytest.raises(BadInput, match="another backup"):
        lock.take() and backup.back_up(ledger.store, target)
    ledger.store.select("UPDATE entries SET data = x'00' WHERE position = 1")
    assert cli("log", "backup", target).code == 4
    assert not list(target.parent.iterdir())
