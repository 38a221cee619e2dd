"""Stores that were damaged, edited, put back or replaced, and places where none can be kept."""

import os
import random
import shutil
import sqlite3
from base64 import b64encode
from contextlib import closing

import pytest

from replaycert import BadInput, EvidenceError, ReplayCertError, StoreError, verify_log
from replaycert.audit.export import export
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.errors import RolledBack
from replaycert.protocols.frame.sealed_study import SealedStudy
from tests import records
from tests.cells import log_size
from tests.protocols.cohort.test_forged_cohorts import ID, attempt, seal
from tests.reading.logs import edit
from tests.records import FINAL, SUBJECT, TERMS

TABLES = "head", "entries", "nodes", "blobs", "studies", "attempts", "runs"


@pytest.fixture
def filled(store, tmp_path):
    """A copy with a study, a run that has committed, and one that is open. Gives the second."""
    with records.on_another_machine(), closing(Ledger(store)) as ledger:
        seal(ledger)
        attempt(ledger)
        run_id = records.committed(ledger)
        ledger.start(TERMS, SUBJECT)
        shutil.copytree(store, tmp_path / "copy")
    return tmp_path / "copy", run_id


def all_that_is_read(folder):
    with closing(Store(folder)) as store:
        ids = [*store.ids(), *store.index.studies()]
        digests = [name for (name,) in store.select("SELECT digest FROM blobs")]
        return (
            [store.select(f"SELECT * FROM {table}") for table in TABLES],
            [(store.ids(each[:6]), store.entries_of(each), store.steps(each)) for each in ids],
            list(map(store.blob, digests)),
            store.index.attempts(ID),
            list(store.index.open_runs()),
        )


def test_a_flipped_bit_fails_verify_or_changes_nothing_that_is_read(filled):
    folder, _ = filled
    whole, expected = (folder / DATABASE).read_bytes(), all_that_is_read(folder)
    with closing(Store(folder)) as store:
        key = str(store.verifier())
    rng, refused = random.Random(0), 0
    in_use = [at for at, byte in enumerate(whole) if byte]  # most of so small a file is empty
    for at in rng.sample(range(len(whole)), 200) + rng.sample(in_use, 800):
        flipped = bytearray(whole)
        flipped[at] ^= 1 << rng.randrange(8)
        (folder / DATABASE).write_bytes(flipped)
        try:
            verify_log(folder, key=key)
        except ReplayCertError:
            refused += 1
        else:
            assert all_that_is_read(folder) == expected, at
    assert 700 < refused < 1000


def hide_the_commit(folder, run_id):
    """Flip one bit of its key in SQLite's own index, which leaves the table as it was."""
    with closing(sqlite3.connect(folder / DATABASE)) as db:
        [(page,)] = db.execute("SELECT rootpage FROM sqlite_schema WHERE name LIKE '%x_entries_1'")
        [(size,)] = db.execute("PRAGMA page_size")
    data = bytearray((folder / DATABASE).read_bytes())
    at = data.index(run_id.encode() + b"\x03", (page - 1) * size, page * size)
    data[at + 31] ^= 0x80
    (folder / DATABASE).write_bytes(data)


@pytest.mark.parametrize("checked_whole", [2**30, 0])
def test_an_index_that_hides_a_commit_fails_verify_and_authorises_no_second(
    checked_whole, filled, monkeypatch
):
    monkeypatch.setattr("replaycert.audit.store.CHECKED_WHOLE_BYTES", checked_whole)
    folder, run_id = filled
    hide_the_commit(folder, run_id)
    with pytest.raises(EvidenceError, match="SQLite finds the store damaged"):
        verify_log(folder)
    with closing(Ledger(folder)) as ledger:
        assert StoredRun.of(ledger.store, run_id).verdict.status == "certified"
        size = log_size(folder)
        with pytest.raises(EvidenceError, match="hides an entry"):
            ledger.commit(run_id, FINAL)
        assert log_size(folder) == size


@pytest.mark.parametrize(
    ("change", "check"),
    [("id = 'x'", "index"), ("id = 'x', data = x'00'", "root")],
    ids=["filed elsewhere", "and overwritten"],
)
def test_nor_does_an_edited_table(change, check, ledger, store):
    run_id = records.committed(ledger)
    edit(store, f"UPDATE entries SET {change} WHERE step = 3")
    with pytest.raises(EvidenceError) as refused:
        ledger.commit(run_id, FINAL)
    assert (refused.value.check, log_size(store)) == (check, 4)


def test_a_run_with_a_gap_in_its_index_is_not_committed(ledger, store):
    run_id = records.certified(ledger)
    edit(store, "UPDATE entries SET id = 'x' WHERE step = 1")
    with pytest.raises(EvidenceError, match="misfiles"):
        ledger.commit(run_id, FINAL)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM studies",
        "INSERT INTO studies VALUES ('{run}')",
        "DELETE FROM attempts",
        "INSERT INTO attempts VALUES ('{study}', 0, 1, '{run}')",
        "DELETE FROM open_runs",
        "INSERT INTO open_runs VALUES ('{run}', 'gone')",
        "INSERT INTO open_runs VALUES ('none', 'gone')",
        "INSERT INTO nodes VALUES (9, 0, x'00')",
    ],
)
def test_every_index_is_checked_against_the_entries(statement, filled):
    folder, run_id = filled
    assert verify_log(folder).status == "verified"
    edit(folder, statement.format(run=run_id, study=ID))
    with pytest.raises(EvidenceError) as refused:
        verify_log(folder)
    assert refused.value.check == ("root" if "nodes" in statement else "index")


def test_an_edited_index_does_not_make_the_next_writer_spoil_the_log(filled):
    folder, run_id = filled
    edit(folder, f"INSERT INTO open_runs VALUES ('{run_id}', 'gone'), ('none', 'gone')")
    Ledger(folder).close()
    assert verify_log(folder).runs == {"committed": 2, "failed_closed": 1}
    edit(folder, "DELETE FROM attempts")
    with closing(Store(folder)) as store, pytest.raises(EvidenceError, match="lacks a run"):
        SealedStudy(store, ID).judge()


def test_a_checkpoint_with_large_cosignatures_may_be_kept_in_the_store(
    ledger, store, tmp_path, cli
):
    records.committed(ledger)
    lines = (f"— witness{n} {b64encode(bytes([n]) * 49_860).decode()}\n" for n in range(16))
    note = ledger.store.checkpoint() + "".join(lines).encode()
    (store / "checkpoint").write_bytes(note)
    key = str(ledger.store.verifier())
    export(ledger.store, tmp_path / "export")
    (tmp_path / "export/checkpoint").write_bytes(note)
    records.committed(ledger)
    done = cli("verify", store, "--key", key, "--since", store / "checkpoint", "--json")
    assert (done.code, done.json["size"]) == (0, 8)
    assert verify_log(tmp_path / "export", key=key).size == 4


def replace_by_rename(copy, store):
    shutil.copy(copy, store / "new")
    (store / "new").replace(store / DATABASE)


def overwrite(copy, store):
    with closing(sqlite3.connect(copy)) as old, closing(sqlite3.connect(store / DATABASE)) as own:
        old.backup(own)


@pytest.mark.parametrize("put_back", [replace_by_rename, overwrite])
@pytest.mark.parametrize("grows_again", [False, True])
def test_a_writer_stops_at_a_log_that_was_put_back_until_the_longer_one_is(
    put_back, grows_again, ledger, store, tmp_path
):
    run_id = records.certified(ledger)
    shutil.copytree(store, tmp_path / "shorter")
    if grows_again:
        with records.on_another_machine(), closing(Ledger(tmp_path / "shorter")) as other:
            records.committed(other)
    ledger.commit(run_id, FINAL)
    shutil.copytree(store, tmp_path / "longer")
    put_back(tmp_path / "shorter" / DATABASE, store)
    for write in (lambda: ledger.commit(run_id, FINAL), lambda: ledger.start(TERMS, SUBJECT)):
        with pytest.raises(RolledBack, match="no longer holds the 4 entries"):
            write()
    put_back(tmp_path / "longer" / DATABASE, store)
    records.committed(ledger)
    assert verify_log(store).runs == {"committed": 2}


def test_a_file_that_is_no_store_is_not_taken_for_one(ledger, store, tmp_path):
    (store / DATABASE).rename(tmp_path / "away")
    with pytest.raises(StoreError, match="No such file"):
        records.committed(ledger)
    (store / DATABASE).touch()
    with pytest.raises(StoreError, match="was replaced"):
        records.committed(ledger)
    (tmp_path / "away").replace(store / DATABASE)
    records.committed(ledger)


def test_deleting_a_lock_file_closes_no_live_run(ledger, store):
    ledger.start(TERMS, SUBJECT)
    shutil.rmtree(store / "owners")
    for _ in range(2):
        Ledger(store).close()
    assert verify_log(store).runs == {"open": 1}


def test_with_no_writer_alive_a_run_whose_lock_file_is_lost_is_closed(filled):
    shutil.rmtree(filled[0] / "owners")
    Ledger(filled[0]).close()
    assert verify_log(filled[0]).interrupted == 1


def test_a_commit_asks_macos_for_a_full_sync(ledger):
    assert ledger.store.select("PRAGMA fullfsync") == [(1,)]


def test_a_store_needs_no_hard_links(store, monkeypatch):
    def refused(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refused)
    with closing(Ledger(store)) as ledger:
        records.committed(ledger)
    assert sorted(path.name for path in store.iterdir()) == [DATABASE, "owners", "signing.key"]


def test_an_old_sqlite_and_windows_are_refused_by_name(ledger, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "sqlite_version_info", (3, 36, 0))
        with pytest.raises(BadInput, match=r"needs SQLite 3\.37"):
            verify_log(store)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        with pytest.raises(BadInput, match="on Windows"):
            Ledger(store)


def test_a_writer_that_could_not_close_its_runs_is_seen_to_have_ended(ledger, store, monkeypatch):
    def full(*_):
        raise StoreError("the disk is full")

    other = Ledger(store)
    other.start(TERMS, SUBJECT)
    monkeypatch.setattr(other.store, "append", full)
    with pytest.raises(StoreError):
        other.close()
    ledger.recover()
    assert verify_log(store).interrupted == 1
    assert len(list((store / "owners").iterdir())) == 1
