"""A log that was put back is not signed until the operator accepts that, which is logged."""

import re
import shlex
import shutil
from contextlib import closing

import pytest

from replaycert import BadInput, EvidenceError, verify_log
from replaycert.audit.export import export
from replaycert.audit.high_water import FALLBACK, HighWater
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import DATABASE
from replaycert.certs.entries import Restore
from replaycert.errors import RolledBack
from tests import records
from tests.verify import second_verifier


def log_a_run(store, key_file=None):
    with closing(Ledger(store, key_file)) as ledger:
        return records.committed(ledger)


def put_back(copy, store):
    shutil.rmtree(store)
    shutil.copytree(copy, store)


def restored(store, key_file=None):
    """The whole folder goes back from 8 entries to 4. Gives the copy."""
    log_a_run(store, key_file)
    copy = shutil.copytree(store, store.with_name("copy"))
    log_a_run(store, key_file)
    put_back(copy, store)
    return copy


def advised_command(store, key_file=None):
    with pytest.raises(RolledBack, match="no longer holds") as refused:
        Ledger(store, key_file)
    return shlex.split(re.search("`replaycert (.*)`", str(refused.value))[1])


@pytest.mark.parametrize("key_name", [None, "a key"])
def test_a_restore_is_refused_until_the_advised_command_logs_it(key_name, store, tmp_path, cli):
    key_file = tmp_path / key_name if key_name else None
    restored(store, key_file)
    command = advised_command(store, key_file)
    assert verify_log(store).size == 4
    done = cli(*command, "--json").json
    assert (done["accepted"], done["size"], done["lost_size"]) == (True, 4, 8)
    assert not cli(*command, "--json").json["accepted"]
    log_a_run(store, key_file)
    found = verify_log(store)
    assert ([each.lost_size for each in found.restores], found.runs) == ([8], {"committed": 2})
    assert "RESTORED" in cli("verify", store).out
    assert cli("log", "reindex", "--json").json == {"runs": 2}
    assert cli("log", "export", tmp_path / "export").code == 0
    assert len(second_verifier.verify(tmp_path / "export", done["key"])) == 2
    assert cli("log", "list", "--store", tmp_path / "export", "--key", done["key"]).code == 0


def test_one_acceptance_does_not_excuse_a_later_restore(store, tmp_path, cli):
    first = restored(store)
    cli(*advised_command(store))
    second = shutil.copytree(store, tmp_path / "second")
    with closing(Ledger(store)) as ledger:
        records.certified(ledger)  # 8 entries, which is no more than was accepted
    for copy in (second, first):
        put_back(copy, store)
        assert cli(*advised_command(store), "--json").json["accepted"]
        log_a_run(store)


def test_an_acceptance_counts_for_every_user_of_the_store(store, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_STATE", str(tmp_path / "service"))
    restored(store)
    shutil.copytree(tmp_path / "service", tmp_path / "operator")
    assert cli("log", "accept-restore", "--state", tmp_path / "operator").code == 0
    log_a_run(store)


def test_a_store_may_move_but_only_one_copy_of_it_may_grow(store, tmp_path):
    log_a_run(store)
    moved = store.rename(tmp_path / "moved")
    copy = shutil.copytree(moved, tmp_path / "copy")
    log_a_run(moved)
    with records.on_another_machine():
        log_a_run(copy)
        log_a_run(copy)  # longer, and diverging
    advised_command(copy)


def test_a_running_writer_remembers_what_the_mark_forgot_and_needs_a_restart(
    store, tmp_path, cli, monkeypatch
):
    monkeypatch.setenv("REPLAYCERT_STATE", str(tmp_path / "state"))
    with closing(Ledger(store)) as ledger:
        shutil.copy(store / DATABASE, tmp_path / "old")
        records.committed(ledger)
        (tmp_path / "old").replace(store / DATABASE)
        shutil.rmtree(tmp_path / "state")
        with pytest.raises(RolledBack, match="accept-restore"):
            ledger.try_writing(grows=False)
        assert cli(*advised_command(store)).code == 0
        with pytest.raises(RolledBack, match="Start it again"):
            records.committed(ledger)
    log_a_run(store)
    assert verify_log(store).runs == {"committed": 1}


@pytest.mark.parametrize("spoil", [lambda _: b"", lambda data: data[:-9], lambda _: b"0 3\nabc"])
def test_a_torn_mark_locks_nothing_and_is_repaired(spoil, store, tmp_path):
    log_a_run(store)
    copy = shutil.copytree(store, tmp_path / "copy")
    mark = HighWater(verify_log(store).origin, store).path
    mark.write_bytes(spoil(mark.read_bytes()))
    log_a_run(store)
    advised_command(copy)


def test_the_mark_goes_to_the_users_folder_or_else_beside_the_store(
    store, tmp_path, monkeypatch, caplog
):
    monkeypatch.delenv("REPLAYCERT_STATE")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    (tmp_path / "no folder").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "no folder"))
    restored(store)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert str(tmp_path / FALLBACK) in advised_command(store)
    log_a_run(tmp_path / "other")
    assert len(list((tmp_path / "home/.local/state/replaycert").iterdir())) == 1
    assert not caplog.text
    monkeypatch.setenv("HOME", str(tmp_path / "no folder"))
    (tmp_path / "home" / FALLBACK).touch()
    log_a_run(tmp_path / "home/store")
    assert "no folder outside the store" in caplog.text
    monkeypatch.setenv("REPLAYCERT_STATE", str(tmp_path / "no folder"))
    with pytest.raises(BadInput, match="REPLAYCERT_STATE"):
        Ledger(store)


def test_a_restore_that_is_misnumbered_is_refused(ledger, store, tmp_path):
    with ledger.writing() as batch:
        batch.entries.append(Restore(step=1, time=0, lost_size=1, lost_root=bytes(32)))
    with pytest.raises(EvidenceError, match="skips or repeats its restore 0"):
        verify_log(store)
    export(ledger.store, tmp_path / "export")
    with pytest.raises(second_verifier.Refused, match="order"):
        second_verifier.verify(tmp_path / "export", str(ledger.store.verifier()))
