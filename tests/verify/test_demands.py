"""What an auditor asks of `verify`, and what it admits that it has not checked."""

import shutil
from contextlib import closing

import pytest

from replaycert import BadInput, EvidenceError, verify_log
from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.export import export
from replaycert.audit.ledger import Ledger
from replaycert.verify.verifier import NOT_CHECKED
from tests import records
from tests.cells import EASY
from tests.verify.forging import SIGNER, commit, decision, forge, start


def unchecked(folder, **demands):
    found = verify_log(folder, **demands).not_checked
    return {name for name, text in NOT_CHECKED.items() if text in found}


def test_it_says_what_it_left_unchecked(ledger, store, tmp_path):
    run_id, key = records.certified(ledger), str(ledger.store.verifier())
    export(ledger.store, one := tmp_path / "one", run_id)
    export(ledger.store, shut := tmp_path / "shut", redact=True)
    since, always = ledger.store.checkpoint().decode(), {"model", "search"}
    assert unchecked(store) == always | {"key", "since"}
    assert unchecked(store, key=key, since=since) == always
    assert unchecked(one, key=key) == always | {"since", "one run"}
    withheld = always | {"redacted", "gates"}
    assert unchecked(shut, key=key, since=since, allow_redacted=True) == withheld
    with pytest.raises(BadInput, match="needs a whole log"):
        verify_log(one, key=key, since=since)
    with pytest.raises(BadInput, match="a checkpoint's text"):
        verify_log(store, since=one / "checkpoint")
    with pytest.raises(BadInput, match="cannot be replayed"):
        verify_log(shut, key=key, allow_redacted=True, replay=True)


def test_a_replay_says_what_it_left_unchecked(runtime, ledger, store, monkeypatch):
    runtime.certify(EASY)
    always = {"key", "since", "search"}
    assert unchecked(store, replay=True) == always
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    runtime.certify(EASY)
    ledger.start(records.TERMS, records.SUBJECT).decide("interrupted")
    assert unchecked(store, replay=True) == always | {"tolerant", "failed"}


def test_it_counts_entries_and_interrupted_runs(ledger, store):
    records.committed(ledger)
    ledger.start(records.TERMS, records.SUBJECT).decide("interrupted")
    found = verify_log(store, protocol="default")
    assert (found.entries, found.interrupted) == (found.size, 1)


def test_a_store_is_checked_against_the_key_given_and_not_its_own(ledger, store, tmp_path):
    records.committed(ledger)
    with closing(Ledger(tmp_path / "other")) as other:
        with pytest.raises(EvidenceError, match="signature"):
            verify_log(store, key=str(other.store.verifier()))
        with pytest.raises(EvidenceError, match="earlier checkpoint"):
            verify_log(store, since=other.store.checkpoint().decode())
    with pytest.raises(BadInput, match="what `log checkpoint` printed"):
        verify_log(store, since="a shopping list")


def test_an_earlier_checkpoint_must_be_of_the_same_log(tmp_path):
    key = forge(tmp_path, start())
    ours = SIGNER.verifier.open((tmp_path / "checkpoint").read_bytes())
    theirs = SIGNER.sign(Checkpoint("other", ours.size, ours.root)).decode()
    with pytest.raises(EvidenceError, match="of another log"):
        verify_log(tmp_path, key=key, since=theirs)


@pytest.mark.parametrize("last", [commit(), commit(release=None)], ids=["valid", "invalid"])
def test_entries_that_the_checkpoint_does_not_sign_are_not_even_read(last, tmp_path):
    key = forge(tmp_path / "signed", start(), decision(), commit(step=3))
    forge(tmp_path / "swapped", start(), decision(), last)
    shutil.copy(tmp_path / "signed/checkpoint", tmp_path / "swapped")
    with pytest.raises(EvidenceError, match="not those that the checkpoint signs"):
        verify_log(tmp_path / "swapped", key=key)
