import shutil

import pytest

from replaycert import BadInput, Cell, EvidenceError, Rule, verify_log
from replaycert.audit.tiles import blob_path
from replaycert.formats.policy_file import read_policy
from replaycert.runtime.service import Service
from tests import records
from tests.cells import PROMPT, logged
from tests.reading.logs import POLICY
from tests.rules.asking import ROOMY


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


def test_an_erased_run_is_held_to_what_is_left_of_its_policy(model, store, cli, tmp_path):
    texts = {"new": POLICY, "old": POLICY.replace("desk", "old"), "lax": POLICY.replace("ey", "ay")}
    for name, text in texts.items():
        (tmp_path / f"{name}.toml").write_text(text)
    cell, ids = Cell(prompt=PROMPT, rule=Rule(any_text=True, max_tokens=2)), []
    with Service(model, store=store) as service:
        for number, name in enumerate(("old", "new", "new")):
            policy = service.salted(read_policy(tmp_path / f"{name}.toml"), ROOMY)
            request = service.make_request(cell, ROOMY, more=0, policy=policy)
            ids.append(service.begin(request, f"{number}" * 32, None).result().run_id)

    def verify(*names, allow_erased=True):
        files = [tmp_path / f"{name}.toml" for name in names]
        return verify_log(store, policy=files, allow_erased=allow_erased)

    for run_id in ids[:2]:
        assert cli("log", "erase", "--run", run_id, "--store", store).code == 0
    assert any("only by its name" in each for each in verify("old", "new").not_checked)
    with pytest.raises(EvidenceError, match="--allow-erased"):
        verify("old", "new", allow_erased=False)
    with pytest.raises(EvidenceError, match="named 'old', and none"):
        verify("new")
    with pytest.raises(EvidenceError, match="differs"):
        verify("old", "lax")
    assert cli("log", "erase", "--run", ids[2], "--store", store).code == 0
    with pytest.raises(EvidenceError, match="holds no run"):
        verify("old", "new")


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
