"""A push to the hub changes nothing for work that has begun."""

import json
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

from replaycert import BadInput, Cohort, EvidenceError, Runtime, explain, verify_log
from replaycert.certs.entries import Attempt
from replaycert.certs.protocol import DEFAULT
from replaycert.protocols.cohort.judge import CohortJudge
from replaycert.protocols.cohort.plan import Arm, CohortPlan
from tests import records
from tests.cells import EASY, GIVEN, log_size
from tests.commands import every_command
from tests.protocols.frame.studies import COHORT, EITHER_STUDY, begin, run_check, run_cohort

NAME = "lab/tiny"
GIVEN_FLAGS = "--prompt", GIVEN.prompt, "--target", GIVEN.target, "--json"


@pytest.fixture
def first(hub, model):
    return hub.push(NAME, model, tag="v1")


@pytest.fixture
def push(hub, model_of):
    return lambda: hub.push(NAME, model_of(seed=1), tag="v2")


def revisions(store):
    return {model.revision for model in verify_log(store).models}


def fetched_weights(hub):
    return {commit for commit, file in hub.downloads if file == "model.safetensors"}


def test_every_command_with_a_model_takes_a_revision():
    options = [{each.name for each in command.params} for _, command in every_command()]
    with_model = [names for names in options if "model" in names]
    assert len(with_model) > 15
    assert all("revision" in names for names in with_model)


@pytest.mark.slow
@EITHER_STUDY
def test_a_study_resumes_at_its_revision(study, hub, first, push, out, store):
    begin(study, out, model=NAME)
    push()
    assert study(out, model=NAME).status in ("pass", "fail")
    assert fetched_weights(hub) == {first}
    assert len(verify_log(store).studies) == 1


@pytest.mark.slow
def test_a_study_with_no_folder_is_found_even_if_the_head_is_unusable(hub, first, store, tmp_path):
    begin(run_check, None, model=NAME)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/config.json").write_text("{}")
    hub.push(NAME, tmp_path / "broken")
    report = run_check(None, model=NAME)
    assert [each.study_id for each in verify_log(store).studies] == [report.study_id]
    with pytest.raises(BadInput, match="unsupported"):  # the next is new, and begins at the head
        run_check(None, model=NAME)


@pytest.mark.slow
def test_a_seal_keeps_the_commit_that_its_branch_stood_for(first, push, out, store, cli, tmp_path):
    cells = tmp_path / "cells.jsonl"
    cells.write_text(json.dumps(GIVEN.to_dict()))
    flags = cells, "--out", out, "--model", NAME
    assert cli("cohort", "seal", *flags, "--revision", "main").code == 0
    push()
    for verb in ("seal", "run"):
        refused = cli("cohort", verb, *flags, "--revision", "v2")
        assert f"began on the revision {first} of {NAME}, not on v2" in refused.err
        assert (refused.code, log_size(store)) == (2, 1)
    assert cli("cohort", "run", *flags).code == 0
    assert revisions(store) == {first}
    for same in ("v1", first, first[:8]):
        assert cli("cohort", "run", *flags, "--revision", same).code == 0


def test_a_seal_with_no_revision_leaves_it_to_the_first_run(first, push, out, store):
    push()
    Cohort([GIVEN], out, model=NAME).seal()
    with pytest.raises(BadInput, match="sealed with no revision"):
        Cohort([GIVEN], out, model=NAME, revision="v1").seal()
    Cohort([GIVEN], out, model=NAME, revision="v1").run()
    assert revisions(store) == {first}


def test_a_runtime_at_another_revision_is_refused(first, push, out, store):
    begin(run_check, out, model=NAME)
    second = push()
    with Runtime(NAME) as runtime, pytest.raises(BadInput, match=f"holds the revision {second}"):
        run_check(out, model=runtime)
    with pytest.raises(BadInput, match="Leave out --revision"):
        run_check(out, model=NAME, revision=second)


def test_the_verifier_holds_runs_to_the_sealed_revision():
    plan = CohortPlan(model="model", revision="a" * 40, cells=1, arms=(Arm("cohort", DEFAULT),))
    terms = replace(records.TERMS, protocol=DEFAULT)
    with pytest.raises(EvidenceError, match="not the sealed revision"):
        CohortJudge(plan, None).admit(Attempt("0" * 32, 0, 0), terms, None)


@pytest.mark.slow
@pytest.mark.usefixtures("one_arbitrary_target")
def test_commit_replay_and_explain_use_the_logged_revision(hub, first, push, store, cli):
    push()
    certified = cli("certify", *GIVEN_FLAGS, "--model", NAME, "--revision", "v1").json
    assert certified["model"]["revision"] == first
    assert cli("commit", certified["run_id"], "--model", NAME).code == 0
    with Runtime(NAME, revision=first) as runtime:
        steered = runtime.certify(EASY)
    assert explain(steered.run_id, model=NAME, others=["grey"], controls=1).status == "measured"
    assert verify_log(store, replay=True, model=NAME).replayed == {"exact": 2}
    assert fetched_weights(hub) == {first}
    refused = cli("commit", steered.run_id, "--revision", "v2")
    assert (refused.code, f"at the revision {first}" in refused.err) == (2, True)
    refused = cli("verify", store, "--replay", "--revision", "v2")
    assert (refused.code, "no run in this log" in refused.err) == (2, True)


@pytest.mark.slow
def test_an_adapter_resumes_and_replays_on_the_same_base(first, push, model, out, store, tmp_path):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    settings = peft.LoraConfig(r=2, target_modules=["q_proj"])
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings)
    adapted.peft_config["default"].base_model_name_or_path = NAME
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    begin(run_cohort, out, model=tmp_path / "adapter")
    push()
    assert run_cohort(out, model=tmp_path / "adapter").committed == len(COHORT)
    assert revisions(store) == {f"+{first}"}
    assert set(verify_log(store, replay=True).replayed) == {"exact"}


@EITHER_STUDY
def test_a_folder_that_changed_is_refused_and_spoils_nothing(study, model, model_of, out, store):
    folder = shutil.copytree(model, out.with_name("model"))
    begin(study, out, model=folder)
    entries = log_size(store)
    shutil.copytree(model_of(seed=1), folder, dirs_exist_ok=True)
    with pytest.raises(BadInput, match=r"the model has changed since .* the weights digest"):
        study(out, model=folder)
    assert log_size(store) == entries


def test_a_revision_is_refused_where_it_means_nothing(first, model, out, store, cli):
    for arguments, message in [
        (("run", *GIVEN_FLAGS, "--model", NAME), "has no revision 'v9'"),
        (("run", *GIVEN_FLAGS, "--server", "http://127.0.0.1"), "operator chooses --revision"),
        (("verify", store), "--revision goes with --replay"),
    ]:
        refused = cli(*arguments, "--revision", "v9")
        assert (refused.code, message in refused.err + refused.out) == (2, True)
    with pytest.raises(BadInput, match="has no revision 'v9'"):
        Cohort([GIVEN], out, model=NAME, revision="v9").seal()
    assert not out.exists()


def test_what_resolves_a_revision_for_a_seal_imports_no_torch(out):
    program = f"""
import sys, replaycert, replaycert.model.files
replaycert.Cohort([{GIVEN.to_dict()}], {str(out)!r}, model="m")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
