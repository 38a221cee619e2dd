"""The old key signs over to the new, and either verifies across the change."""

import shutil
from contextlib import closing

import pytest

from replaycert import BadInput, Client, EvidenceError, verify_log
from replaycert.audit import writer
from replaycert.audit.checkpoint import Checkpoint, Signer
from replaycert.audit.key_file import KEY_FILE, read_key
from replaycert.audit.ledger import Ledger
from replaycert.audit.store import DATABASE
from replaycert.daemon.store_watch import KEY_ROTATED, StoreWatch
from replaycert.errors import KeyRotated, RolledBack
from replaycert.verify.earlier_key import RETIRED
from tests import records
from tests.audit.test_forks import advised_command, log_a_run, put_back
from tests.cells import GIVEN
from tests.daemon.serving import TOKEN, in_thread
from tests.verify import second_verifier

A, B, C, STRANGER = (Signer(name, name.encode() * 32) for name in "abcx")


def rotate(cli, *options):
    return cli("log", "rotate-key", "--json", *options).json["key"]


def test_every_key_verifies_everything_across_two_rotations(ledger, store, tmp_path, cli):
    keys, saved, derived = [str(ledger.store.verifier())], [], ledger.derive(b"x")
    for number in range(3):
        run_id = records.certified(ledger)
        keys += [rotate(cli)] if number else []
        ledger.commit(run_id, records.FINAL)  # the open ledger follows
        saved.append(tmp_path / f"{number}.checkpoint")
        saved[-1].write_bytes(ledger.store.checkpoint())
    parts = {"whole": [], "run": ["--run", run_id], "period": ["--since", "2020-01-01"]}
    for name, options in parts.items():
        assert cli("log", "export", tmp_path / name, *options).code == 0
    for key in keys:
        for name in ("store", *parts):
            assert cli("verify", tmp_path / name, "--key", key, "--json").json["keys"] == keys
            assert cli("log", "list", "--store", tmp_path / name, "--key", key).code == 0
        for since in saved:
            assert cli("verify", tmp_path / "whole", "--key", key, "--since", since).code == 0
        assert len(second_verifier.verify(tmp_path / "whole", key)) == 3
    assert cli("verify", store, "--key", STRANGER.verifier).code == 4
    assert cli("log", "key").out.strip() == str(read_key(store / KEY_FILE).signer.verifier)
    with closing(Ledger(store)) as again:
        assert again.derive(b"x") == derived


@pytest.mark.parametrize("extent", ["whole", "run", "period"])
def test_the_new_key_verifies_an_earlier_export(extent, ledger, store, tmp_path, cli):
    old, run_id = ledger._signer, records.committed(ledger)
    options = {"whole": [], "run": ["--run", run_id], "period": ["--since", "2020-01-01"]}[extent]
    cli("log", "export", before := tmp_path / "before", *options)
    new = rotate(cli)
    records.committed(ledger)
    cli("log", "export", after := tmp_path / "after", *options)
    assert "--checkpoint" in cli("verify", before, "--key", new).err
    given = "--key", new, "--checkpoint", after / "checkpoint", "--json"
    assert RETIRED in cli("verify", before, *given).json["not_checked"]
    assert RETIRED not in cli("verify", after, *given).json["not_checked"]
    assert cli("verify", store, *given).code == 2
    later = ledger.store.checkpoint()
    then, now = (old.verifier.open(each) for each in ((before / "checkpoint").read_bytes(), later))
    forgeries = [
        ("signature", STRANGER.sign(then)),
        ("checkpoint", old.sign(then._replace(origin="another log"))),
        ("rotation", old.sign(now._replace(handovers=()))),
        ("checkpoint", ledger._signer.sign(now._replace(root=bytes(32)))),
    ]
    for check, forged in forgeries:
        (before / "checkpoint").write_bytes(forged)
        with pytest.raises(EvidenceError) as refused:
            verify_log(before, key=new, checkpoint=later.decode())
        assert refused.value.check == check


def test_a_retired_key_signs_nothing_later_that_verifies(ledger, store, tmp_path, cli):
    old, before = ledger._signer, shutil.copytree(store, tmp_path / "before")
    new = rotate(cli)
    records.committed(ledger)
    with pytest.raises(EvidenceError, match="retired"), ledger.store.transaction():
        ledger.store.append(old, [], {})
    with pytest.raises(BadInput, match="is not the key"):
        Ledger(store, before / KEY_FILE)
    cli("log", "export", export := tmp_path / "export")
    signed = old.verifier.open(ledger.store.checkpoint())
    for forged in (signed, signed._replace(handovers=())):
        (export / "checkpoint").write_bytes(old.sign(forged))
        for key in (str(old.verifier), new):
            with pytest.raises(EvidenceError):
                verify_log(export, key=key)
            with pytest.raises(second_verifier.Refused):
                second_verifier.verify(export, key)
    assert cli("verify", store, "--since", export / "checkpoint").code == 4
    with records.on_another_machine():  # a fork that leaves the rotation out
        log_a_run(before)
        log_a_run(before)
    (tmp_path / "saved").write_bytes(ledger.store.checkpoint())
    assert cli("verify", before, "--key", new).code == 4
    assert cli("verify", before, "--since", tmp_path / "saved").code == 4
    note = (export / "checkpoint").read_bytes()
    ledger.store.select("UPDATE head SET key = ?, checkpoint = ?", str(old.verifier), note)
    with pytest.raises(RolledBack):  # nor does a writer go back to that key
        records.committed(ledger)


def link(old, new, position, origin="log"):
    return old.hand_over(origin, position, new.verifier)


@pytest.mark.parametrize(
    ("signer", "handovers"),
    [
        (B, [link(STRANGER, B, 1)._replace(old=str(A.verifier))]),
        (B, [link(A, B, 1, origin="another log")]),
        (B, [link(A, B, 1)._replace(position=2)]),
        (B, [link(A, B, 9)]),
        (C, [link(A, B, 1), link(STRANGER, C, 2)]),
        (C, [link(A, B, 2), link(B, C, 2)]),
        (A, [link(A, B, 1), link(B, A, 2)]),
    ],
)
def test_a_broken_chain_of_keys_is_refused(signer, handovers):
    note = signer.sign(Checkpoint("log", 9, bytes(32), tuple(handovers)))
    with pytest.raises(EvidenceError) as refused:
        A.verifier.open(note)
    assert refused.value.check == "rotation"
    with pytest.raises(second_verifier.Refused, match="rotation"):
        second_verifier.open_checkpoint(note, str(A.verifier))


def test_every_changed_byte_of_a_rotated_checkpoint_is_refused():
    note = C.sign(Checkpoint("log", 9, bytes(32), (link(A, B, 1), link(B, C, 2))))
    assert A.verifier.open(note).size == 9
    for at in range(len(note)):
        with pytest.raises(EvidenceError):
            A.verifier.open(note[:at] + bytes([note[at] ^ 1]) + note[at + 1 :])


def test_a_writer_without_the_new_key_stops_until_it_has_it(store, tmp_path, cli):
    with closing(Ledger(store, tmp_path / "mounted")) as ledger:
        shutil.copy(tmp_path / "mounted", tmp_path / "copy")
        rotate(cli, "--key-file", tmp_path / "copy")
        with pytest.raises(KeyRotated, match="mounted holds that key"):
            records.committed(ledger)
        (watch := StoreWatch(ledger)).look()
        assert watch.fault == KEY_ROTATED
        shutil.copy(tmp_path / "copy", tmp_path / "mounted")
        records.committed(ledger)
    assert verify_log(store).runs == {"committed": 1}


def test_two_stores_that_share_a_key_file_rotate_apart(tmp_path, cli):
    stores, key_file = [tmp_path / "one", tmp_path / "two"], tmp_path / "key"
    for rotated in stores:
        for store in stores:
            log_a_run(store, key_file)
        rotate(cli, "--store", rotated, "--key-file", key_file)
    for store in stores:
        log_a_run(store, key_file)
        assert len(verify_log(store).keys) == 2


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_restore_does_not_bring_a_retired_key_back_into_use(whole_folder, store, tmp_path, cli):
    log_a_run(store)
    copy, [old] = shutil.copytree(store, tmp_path / "copy"), verify_log(store).keys
    new = rotate(cli)
    if whole_folder:
        put_back(copy, store)
    else:
        shutil.copy(copy / DATABASE, store)
    assert cli("log", "rotate-key").code == 4
    now = cli(*advised_command(store), "--json").json["key"]
    log_a_run(store)
    assert verify_log(store, key=old).keys == (old, now)
    assert (now == new) != whole_folder


def test_no_more_rotations_are_made_than_can_be_read(ledger, cli, monkeypatch):
    monkeypatch.setattr(writer, "MAX_ROTATIONS", 1)
    assert [cli("log", "rotate-key").code for _ in range(2)] == [0, 2]


def test_a_daemon_and_its_clients_follow_and_then_refuse_the_old_key(model, store, cli):
    with in_thread(model, store) as http:
        old = read_key(store / KEY_FILE).signer
        with Client(http.url, TOKEN, key=str(old.verifier)) as client:
            first, saved = client.run(GIVEN), client.checkpoint()
            new = rotate(cli)
            assert client.run(GIVEN).status == first.status
            with Client(http.url, TOKEN, key=new) as late:
                assert late.outcome(first.run_id).status == first.status
                assert late.checkpoint(since=saved) == client.checkpoint(since=saved)
            opened = http.service.ledger.store
            forged = old.sign(old.verifier.open(opened.checkpoint())._replace(handovers=()))
            opened.select("UPDATE head SET key = ?, checkpoint = ?", str(old.verifier), forged)
            with pytest.raises(EvidenceError, match="not signed by"):
                client.outcome(first.run_id)
