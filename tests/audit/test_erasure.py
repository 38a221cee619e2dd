"""What an erasure removes, what it leaves, and how the log reads afterwards."""

import random
import secrets
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from replaycert import Cell, EvidenceError, Rule, verify_log
from replaycert.audit import quotes
from replaycert.audit.backup import back_up
from replaycert.audit.erasure import Eraser
from replaycert.audit.ledger import Ledger
from replaycert.audit.period import now
from replaycert.audit.store import DATABASE, Store
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.entries import Attempt, Erasure
from replaycert.errors import RolledBack, RunErased, StoreError
from replaycert.verify.index import IndexCheck
from replaycert.wire.encoding import is_private
from tests import records
from tests.cells import PROMPT
from tests.reading.logs import AS_VERSION_2, DAY, POLICY, at, edit, listed, three_days
from tests.records import asking, bytes_in
from tests.rules.asking import ROOMY
from tests.verify import second_verifier


def erase(ledger, run_id):
    eraser = Eraser(ledger)
    eraser.erase_run(run_id)
    return eraser.finish()


def private_blobs(store, run_id):
    with closing(Store(store)) as opened:
        run = StoredRun.of(opened, run_id)
        held = ((each, *blob) for each in run.entries for blob in run.blobs.held(each))
        return {name: data for e, kind, name, data in held if is_private(kind, e.version)}


def signed_erasure(ledger, *runs):
    with ledger.writing() as batch:
        batch.entries.append(Erasure(step=ledger.store.steps("erasure"), time=1, runs=runs))


def test_no_byte_of_a_real_run_is_left(model, store, cli, tmp_path):
    from replaycert import Runtime

    rule = Rule(never=("grey",), max_tokens=24)
    with Runtime(model, store=store, protocol=ROOMY) as runtime:
        gone = runtime.run(Cell(prompt=f"owl owl owl {PROMPT}", id="Ticket-Zq7", rule=rule))
        kept = runtime.run(Cell(prompt=PROMPT, rule=Rule(one_of=["red"])))
    blobs = private_blobs(store, gone.run_id)
    secret = [b"owl owl owl", b"Ticket-Zq7", gone.text.encode(), *blobs.values()]
    salts = [data[:40] for data in blobs.values()]
    assert all(each in bytes_in(store) for each in secret[:3])
    done = cli("log", "erase", "--id", "Ticket-Zq7", "--store", store)
    assert done.code == 0, done.err
    assert gone.run_id in done.out
    assert "backups, exports" in done.out
    assert not any(each in bytes_in(store) for each in secret + salts)
    with closing(sqlite3.connect(store / "log.sqlite3")) as db:
        left = {name for (name,) in db.execute("SELECT digest FROM blobs") if any(name[:16])}
    assert left == private_blobs(store, kept.run_id).keys()
    found = verify_log(store, allow_erased=True, replay=True)
    assert (found.erased, sum(found.replayed.values())) == (1, 1)

    (tmp_path / "p.toml").write_text('name = "p"\n[rule]\nnever = ["red"]')
    assert cli("policy", "try", tmp_path / "p.toml", "--store", store).code == 0
    assert "(erased)" in cli("log", "show", gone.run_id, "--store", store).out
    assert cli("log", "report", "--out", tmp_path / "page.html", "--store", store).code == 0
    rows = cli("log", "list", "--store", store, "--json").json["runs"]
    assert [(row["erased"], row["prompt"]) for row in rows] == [(True, None), (False, PROMPT)]


def test_no_stale_copy_is_left_however_runs_interleave(ledger, store):
    chance, marks = random.Random(0), {}
    ledger.store.select("PRAGMA synchronous = OFF")
    for number in range(150):
        mark = secrets.token_hex(8)
        prompt = f"{mark} " * chance.choice([1, 5, 30, 400])
        marks[asking(ledger, prompt, f"id{mark}")] = mark.encode()
        if number % 3 == 2:
            run_id = chance.choice(sorted(marks))
            erase(ledger, run_id)
            assert marks.pop(run_id) not in bytes_in(store)
    assert all(mark in bytes_in(store) for mark in marks.values())
    assert verify_log(store, allow_erased=True).erased == 50


@pytest.mark.parametrize("where", ["free pages", "an earlier release's pages"])
def test_copies_that_sqlite_left_behind_go_too(where, store, cli):
    with closing(Ledger(store)) as ledger:
        run_id = asking(ledger, "zebra-secret")
    if where == "free pages":
        copies = "CREATE TABLE t AS SELECT printf('%.90000c', 'x') || data FROM blobs"
        edit(store, "PRAGMA secure_delete = OFF", copies, "DROP TABLE t")
    else:
        copy = "INSERT INTO open_runs VALUES ('zebra-secret', '')"
        edit(
            store,
            "PRAGMA secure_delete = OFF",
            *AS_VERSION_2,
            copy,
            "DELETE FROM open_runs WHERE 1",
        )
    assert cli("log", "erase", "--run", run_id, "--store", store).code == 0
    assert b"zebra-secret" not in bytes_in(store)
    assert verify_log(store, allow_erased=True).erased == 1


def test_a_shared_blob_goes_with_its_last_run(ledger, store):
    first, second = records.committed(ledger), records.committed(ledger)
    assert erase(ledger, first).sharing == [second]
    assert verify_log(store, allow_erased=True).erased == 1
    assert erase(ledger, second).sharing == []
    assert records.SUBJECT.salt not in bytes_in(store)
    records.committed(ledger)
    assert verify_log(store, allow_erased=True).runs == {"committed": 3}
    assert erase(ledger, first).already_erased == [first]


@pytest.mark.parametrize("searches", [0, 8])
def test_later_runs_that_quote_it_are_named(searches, ledger, monkeypatch):
    monkeypatch.setattr(quotes, "MOST_SEARCHES", searches)
    said = "My name is Ada Lovelace"
    asking(ledger, said)
    run_id, quoting = asking(ledger, said), asking(ledger, f"{said.upper()}. And then?")
    asking(ledger, "My name is somebody else")
    assert erase(ledger, run_id).quoting == [quoting]


def test_an_open_run_is_kept_and_a_certificate_is_lost(ledger, store):
    still_open = ledger.start(records.TERMS, records.SUBJECT).id
    assert erase(ledger, still_open).kept == {still_open: "open"}
    certified = records.certified(ledger)
    assert erase(ledger, certified).erased == [certified]
    with pytest.raises(RunErased):
        ledger.commit(certified, records.FINAL)
    assert verify_log(store, allow_erased=True).runs == {"open": 1, "certified": 1}


def test_a_run_of_a_study_is_kept_with_what_it_shares(ledger, store, cli):
    alone = records.committed(ledger)
    of_a_study = ledger.start(records.TERMS, records.SUBJECT, Attempt("2" * 32, 0, 0))
    of_a_study.interrupt()
    refused = cli("log", "erase", "--run", of_a_study.id, "--store", store)
    assert (refused.code, "belongs to a study" in refused.err) == (2, True)
    done = cli("log", "erase", "--until", "2100-01-01", "--store", store, "--json")
    assert (done.code, done.json["erased"]) == (3, [alone])
    assert (done.json["kept"], done.json["sharing"]) == ({of_a_study.id: "study"}, [of_a_study.id])
    assert StoredRun.of(ledger.store, of_a_study.id).subject.salt == records.SUBJECT.salt


def test_an_erased_run_with_no_policy_fails_a_demanded_one(ledger, store, tmp_path):
    erase(ledger, records.committed(ledger))
    (tmp_path / "p.toml").write_text(POLICY)
    with pytest.raises(EvidenceError, match="bound to no policy"):
        verify_log(store, allow_erased=True, policy=tmp_path / "p.toml")


def restore_from_before_an_erasure(store, backup):
    """Of two runs that the backup holds, one of them still open, and one that it does not."""
    with closing(Ledger(store)) as ledger:
        ended, kept = asking(ledger, "zebra-secret"), asking(ledger, "other")
        was_open = ledger.start(records.TERMS, records.SUBJECT)
        back_up(ledger.store, backup)
        was_open.interrupt()
        for run_id in (ended, was_open.id, asking(ledger, "later")):
            erase(ledger, run_id)
    shutil.copy(backup, store / DATABASE)
    assert b"zebra-secret" in bytes_in(store)
    return [ended, was_open.id], kept


def test_a_restore_erases_again_what_was_erased_since(store, tmp_path, cli):
    gone, kept = restore_from_before_an_erasure(store, tmp_path / "backup")
    done = cli("log", "accept-restore", "--store", store, "--json")
    assert b"zebra-secret" not in bytes_in(store)
    assert (done.code, done.json["erased_again"]) == (0, gone)
    assert verify_log(store, allow_erased=True).erased == 2
    with closing(Ledger(store)) as ledger:
        assert StoredRun.of(ledger.store, kept).subject.cell.prompt == "other"


def test_nothing_is_served_from_a_restore_that_was_cut_off(store, tmp_path, cli, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is full")

    restore_from_before_an_erasure(store, tmp_path / "backup")
    with monkeypatch.context() as patched:
        patched.setattr(Store, "erase_blobs", fail)
        assert cli("log", "accept-restore", "--store", store).code == 4
    with pytest.raises(RolledBack, match="accept-restore"):
        Ledger(store)
    assert "Erased 2 run(s) again" in cli("log", "accept-restore", "--store", store).out
    assert b"zebra-secret" not in bytes_in(store)
    Ledger(store).close()


def test_a_restore_on_a_new_machine_says_that_it_knows_of_no_erasure(store, tmp_path, cli):
    restore_from_before_an_erasure(store, tmp_path / "backup")
    done = cli("log", "accept-restore", "--store", store, "--state", tmp_path / "new")
    assert (done.code, "repeat any erasure" in done.out) == (0, True)


@pytest.mark.parametrize("data", ["x'00'", "CAST(replace(data, 'default', 'defaulT') AS BLOB)"])
def test_a_damaged_entry_keeps_only_its_own_run(data, ledger, store, cli):
    first, damaged, last = three_days(ledger)[:3]  # they share their subject
    edit(store, f"UPDATE entries SET data = {data} WHERE id = '{damaged}' AND step = 0")
    done = cli("log", "erase", "--until", DAY, "--store", store, "--json")
    assert [each in ledger.store.blobs.erased for each in (first, last)] == [True, True]
    assert (done.code, list(done.json["failed"])) == (4, [damaged])
    alone = cli("log", "erase", "--run", damaged, "--store", store)
    assert (alone.code, damaged in alone.out) == (4, True)


def test_until_takes_what_started_before_it(ledger, store, cli):
    ids = three_days(ledger)
    assert cli("log", "erase", "--until", DAY, "--store", store, "--json").json["erased"] == ids[:3]


@pytest.mark.parametrize(
    ("statement", "flags"),
    [
        ("UPDATE runs SET time = 1", ("--until", "2020-01-01")),
        ("UPDATE texts SET cell = CAST('x' AS BLOB)", ("--id", "x")),
    ],
)
def test_the_index_alone_erases_nothing(statement, flags, ledger, store, cli):
    run_id = records.committed(ledger)
    edit(store, statement)
    assert cli("log", "erase", *flags, "--store", store).code == 4
    assert StoredRun.of(ledger.store, run_id).outcome().text == "a"


@pytest.mark.parametrize(
    "flags", [(), ("--id", "x"), ("--run", "0" * 8), ("--until", "x"), ("--id", "x", "--run", "y")]
)
def test_bad_input_is_refused(flags, ledger, store, cli):
    assert cli("log", "erase", *flags, "--store", store).code == 2


def test_a_damaged_run_is_erased_as_far_as_it_can_be_found(ledger, store):
    run_id = asking(ledger, "zebra-secret")
    lost = StoredRun.of(ledger.store, run_id).decision.trajectory
    edit(store, f"DELETE FROM blobs WHERE digest = x'{lost.hex()}'")
    assert erase(ledger, run_id).damaged == [run_id]


def test_verify_needs_the_flag_and_excuses_no_other_run(ledger, store, cli):
    gone, other = asking(ledger, "one"), asking(ledger, "two")
    erase(ledger, gone)
    refused = cli("verify", store)
    assert (refused.code, "--allow-erased" in refused.err) == (4, True)
    allowed = cli("verify", store, "--allow-erased")
    assert (allowed.code, "were erased" in allowed.out) == (0, True)
    subject = StoredRun.of(ledger.store, other).terms.subject
    edit(store, f"DELETE FROM blobs WHERE digest = x'{subject.hex()}'")
    with pytest.raises(EvidenceError, match="`blob`"):
        verify_log(store, allow_erased=True)
    edit(store, f"INSERT INTO erasures SELECT '{other}', position FROM erasures")
    with pytest.raises(EvidenceError, match="`blob`"):
        verify_log(store, allow_erased=True)
    assert cli("log", "show", other, "--store", store).code == 4


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM erasures",
        "INSERT INTO erasures VALUES ('x', 0)",
        "UPDATE texts SET text = CAST('back' AS BLOB)",
    ],
)
def test_the_indexes_of_an_erasure_are_checked_and_rebuilt(statement, ledger, store, cli):
    erase(ledger, asking(ledger, "long " * 50_000))
    edit(store, statement)
    with pytest.raises(EvidenceError, match="`index`"):
        verify_log(store, allow_erased=True)
    assert cli("log", "reindex", "--store", store).code == 0
    assert verify_log(store, allow_erased=True).erased == 1
    assert len(bytes_in(store)) < 200_000


@pytest.mark.parametrize("fault", ["unknown", "open", "twice", "committed later", "of a study"])
def test_a_signed_erasure_must_be_in_order(fault, ledger, store):
    run_id, check = records.certified(ledger), "erasure"
    if fault == "unknown":
        signed_erasure(ledger, "0" * 32)
    elif fault == "open":
        signed_erasure(ledger, ledger.start(records.TERMS, records.SUBJECT).id)
    elif fault == "twice":
        signed_erasure(ledger, run_id, run_id)
    elif fault == "of a study":
        start = replace(StoredRun.of(ledger.store, run_id).start, run_id="1" * 32)
        with ledger._writing() as batch:
            batch.entries.append(replace(start, attempt=Attempt("2" * 32, 0, 0)))
        signed_erasure(ledger, start.id)
    else:
        commit, check = StoredRun.of(ledger.store, records.committed(ledger)).commit, "commit_once"
        signed_erasure(ledger, run_id)
        with ledger._writing() as batch:
            batch.entries.append(replace(commit, run_id=run_id, time=now()))
    with pytest.raises(EvidenceError, match=f"`{check}`"):
        verify_log(store, allow_erased=True)
    edit(store, "DELETE FROM erasures")  # so that the ledger can close its open run


@pytest.mark.parametrize("extent", ["whole", "redacted", "run", "day"])
def test_an_export_carries_the_erasure(extent, ledger, store, cli, tmp_path):
    with at(f"{DAY}T09:00"):
        gone, _ = asking(ledger, "zebra-secret"), asking(ledger, "another")
    with at("2026-03-16T09:00"):
        outside = asking(ledger, "later")
    erase(ledger, outside)
    erase(ledger, gone)
    flags = {"redacted": ["--redact"], "run": ["--run", gone], "day": ["--day", DAY]}
    out, key = tmp_path / "out", str(ledger.store.verifier())
    done = cli("log", "export", out, "--store", store, *flags.get(extent, []))
    assert (done.code, "--allow-erased" in done.out) == (0, True), done.err
    redacted = extent == "redacted"
    with pytest.raises(EvidenceError, match="--allow-erased"):
        verify_log(out, key=key, allow_redacted=redacted)
    found = verify_log(out, key=key, allow_redacted=redacted, allow_erased=True)
    assert found.erased == (2 if extent in ("whole", "redacted") else 1)
    assert listed(cli, "--store", out, "--key", key)[0] == gone
    if extent in ("whole", "run", "day"):
        assert second_verifier.verify(out, key)[gone] == "erased"


def test_a_run_may_be_erased_while_the_store_is_verified(ledger, store, monkeypatch):
    waiting, see = [asking(ledger, "one"), asking(ledger, "two")][1:], IndexCheck.see

    def after_an_erasure(*arguments):
        if waiting:
            erase(ledger, waiting.pop())
        see(*arguments)

    monkeypatch.setattr(IndexCheck, "see", after_an_erasure)
    assert verify_log(store, allow_erased=True).erased == 1
