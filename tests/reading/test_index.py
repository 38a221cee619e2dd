import shutil
from contextlib import closing

import pytest

from replaycert import EvidenceError, verify_log
from replaycert.audit.ledger import Ledger
from replaycert.audit.run_index import RunRow
from replaycert.audit.store import Store
from replaycert.verify.index import IndexCheck
from tests import records
from tests.reading.logs import AS_VERSION_2, edit, listed

OTHER = "printf('%032d', 0)"
CHANGES = {
    "position": 1,
    "id": OTHER,
    "time": 1,
    "status": "'rejected'",
    "energy": 0,
    "steps": 99,
    "policy": "NULL",
    "policy_digest": "NULL",
    "study": OTHER,
    "model": "'x'",
    "weights": "'x'",
    "token": "'x'",
    "token_id": OTHER,
}
AS_IF_FRESH = "DELETE FROM indexed", "INSERT INTO indexed SELECT count(*) FROM entries"
COPY = "INSERT INTO runs SELECT {}, id, time, status, energy, steps, policy, policy_digest,"
COPY += " study, model, weights, token, token_id FROM runs LIMIT 1"


@pytest.mark.parametrize(
    "statement",
    [
        *(
            f"UPDATE runs SET {c} = {CHANGES[c]} WHERE position = 0"
            for c in RunRow.__struct_fields__
        ),
        "UPDATE runs SET status = 'open', energy = NULL, steps = NULL WHERE status = 'certified'",
        "UPDATE runs SET status = 'nonsense'",
        "DELETE FROM runs WHERE status = 'abstained'",
        *(COPY.format(position) for position in (-1, 1, 10**6)),
        f"INSERT INTO studies VALUES ({OTHER})",
        "INSERT INTO studies SELECT id FROM runs LIMIT 1",
    ],
)
def test_verify_checks_the_whole_index_both_ways(statement, desk, tmp_path):
    store = shutil.copytree(desk.folder / "store", tmp_path / "copy")
    edit(store, statement, *AS_IF_FRESH)
    with pytest.raises(EvidenceError, match="`index`"):
        verify_log(store)


def test_a_study_cannot_be_dropped_from_the_index(v1):
    edit(v1 / "store", "DELETE FROM studies WHERE rowid = 1")
    with pytest.raises(EvidenceError, match="index of studies"):
        verify_log(v1 / "store")


def test_a_store_may_grow_while_it_is_verified(ledger, store, monkeypatch):
    run_id, finish = records.certified(ledger), IndexCheck.finish

    def after_more_writes(check):
        ledger.commit(run_id, records.FINAL)
        records.committed(ledger)
        finish(check)

    monkeypatch.setattr(IndexCheck, "finish", after_more_writes)
    assert verify_log(store).runs == {"certified": 1}


def test_reading_an_old_store_never_writes(v1, cli, tmp_path):
    before, reading = (v1 / "store/log.sqlite3").read_bytes(), ("--store", v1 / "store")
    assert len(listed(cli, *reading, "--status", "committed")) == 4
    assert cli("log", "export", tmp_path / "period", *reading, "--since", "2020-01-01").code == 0
    assert (v1 / "store/log.sqlite3").read_bytes() == before


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_old_store_gains_its_index_at_its_next_write(is_damaged, store, cli):
    with closing(Ledger(store)) as ledger:
        earlier = [records.committed(ledger), records.certified(ledger)]
    edit(store, *AS_VERSION_2)
    assert listed(cli) == earlier
    if is_damaged:
        edit(store, "UPDATE entries SET data = x'00' WHERE position = 0")
    with closing(Ledger(store)) as ledger:
        later = records.committed(ledger)
    with closing(Store(store)) as opened:
        assert opened.index.has_runs
    assert listed(cli, "--steered") == [*earlier[is_damaged:], later]
    assert cli("verify", store).code == (4 if is_damaged else 0)


def test_a_store_may_be_migrated_while_it_is_opened(ledger, store, monkeypatch):
    edit(store, *AS_VERSION_2)
    version = Store.version

    def and_then_a_write(opening):
        monkeypatch.setattr(Store, "version", version)
        before = version(opening)
        records.committed(ledger)
        return before

    monkeypatch.setattr(Store, "version", and_then_a_write)
    assert verify_log(store).runs == {"committed": 1}


def test_deleted_rows_hide_no_run_and_come_back_at_the_next_write(ledger, store, cli):
    earlier = [records.committed(ledger), records.committed(ledger)]
    edit(store, "DELETE FROM runs WHERE position = 0")
    assert (listed(cli), cli("verify", store).code) == (earlier, 0)
    later = records.committed(ledger)
    assert ledger.store.index.has_runs
    assert (listed(cli), cli("verify", store).code) == ([*earlier, later], 0)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE runs SET energy = 9",
        f"INSERT INTO studies VALUES ({OTHER})",
        f"INSERT INTO attempts VALUES ({OTHER}, 0, 0, {OTHER})",
        "DELETE FROM open_runs",
        "INSERT INTO open_runs SELECT id, 'gone' FROM runs WHERE status = 'committed'",
    ],
)
def test_reindex_repairs_what_verify_faults_and_signs_nothing(statement, ledger, store, cli):
    ids = [records.committed(ledger), ledger.start(records.TERMS, records.SUBJECT).id]
    checkpoint = ledger.store.checkpoint()
    edit(store, statement)
    faulted = cli("verify", store)
    assert (faulted.code, "`log reindex`" in faulted.err) == (4, True)
    assert cli("log", "reindex", "--json").json == {"runs": 2}
    assert (listed(cli), cli("verify", store).code) == (ids, 0)
    assert ledger.store.checkpoint() == checkpoint
