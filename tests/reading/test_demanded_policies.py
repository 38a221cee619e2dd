import shutil

import pytest

from replaycert import BadInput, EvidenceError, verify_log
from replaycert.audit.tiles import blob_path
from tests import records
from tests.cells import logged
from tests.reading.logs import POLICY


def test_verify_lists_the_policies_in_force(desk, cli):
    named = f"desk {desk.chat.policy.digest.hex()[:16]}, 4 run(s)"
    for source, rule in (("whole", "never 'grey'"), ("redacted", "its rule is withheld")):
        out = cli("verify", desk.folder / source, "--key", desk.key, "--allow-redacted").out
        assert named in out
        assert rule in out


@pytest.mark.parametrize("change", [("desk", "disk"), ("Ask", "Try"), ("grey", "gray"), ("4", "5")])
def test_the_policy_must_be_one_of_those_given(change, desk, cli, tmp_path):
    (other := tmp_path / "other.toml").write_text(POLICY.replace(*change))
    verify = "verify", desk.folder / "whole", "--key", desk.key, "--json"
    assert cli(*verify, "--policy", other).json["check"] == "policy"
    assert cli(*verify, "--policy", desk.folder / "desk.toml", "--policy", other).code == 0


def test_it_fails_where_it_cannot_check(desk, tmp_path):
    partly = shutil.copytree(desk.folder / "whole", tmp_path / "partly")
    entries, _ = logged(desk.folder / "store", desk.chat.run_id)
    (partly / blob_path(entries[-1].release)).unlink()
    for folder, cause in ((desk.folder / "redacted", "cannot be checked"), (partly, "is missing")):
        with pytest.raises(EvidenceError, match=cause):
            verify_log(folder, key=desk.key, allow_redacted=True, policy=desk.folder / "desk.toml")


def test_an_unbound_run_fails(desk, ledger, store):
    records.committed(ledger)
    with pytest.raises(EvidenceError, match="bound to no policy"):
        verify_log(store, policy=[desk.folder / "desk.toml"])


def test_a_log_with_no_runs_fails(ledger, store, tmp_path):
    (policy := tmp_path / "desk.toml").write_text(POLICY)
    assert verify_log(store).status == "verified"
    with pytest.raises(EvidenceError, match="holds no run"):
        verify_log(store, policy=policy)


def test_a_study_fails(desk, cli, store, model, tmp_path):
    (cells := tmp_path / "cells.jsonl").write_text('{"prompt": "the sky is", "target": "red"}')
    assert cli("cohort", "seal", cells, "--model", model, "--out", tmp_path / "out").code == 0
    with pytest.raises(EvidenceError, match="no policy binds the study"):
        verify_log(store, policy=desk.folder / "desk.toml")


def test_any_of_several_protocols_is_accepted(ledger, store, cli):
    records.committed(ledger)
    assert cli("verify", store, "--protocol", "default", "--protocol", "paper").code == 0
    assert verify_log(store, protocol=["paper", "default"]).status == "verified"
    with pytest.raises(EvidenceError, match="`protocol`"):
        verify_log(store, protocol=["paper"])
    with pytest.raises(BadInput, match="is empty"):
        verify_log(store, protocol=[])
