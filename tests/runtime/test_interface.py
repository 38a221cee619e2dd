"""What docs/usage.md promises a program, beyond the outcomes of its runs."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from replaycert import (
    Action,
    BadInput,
    Cell,
    EvidenceError,
    ReplayCertError,
    Runtime,
    StoreError,
    Unavailable,
    verify_log,
)
from replaycert.certs.reply import Token
from tests.cells import EASY, GIVEN, UNREACHABLE
from tests.rules.asking import NO_GREY, ROOMY


def test_a_runtime_heeds_its_settings_until_it_is_closed(model, tmp_path):
    store, key_file = tmp_path / "own", tmp_path / "signing.key"
    with Runtime(model, store=store, protocol="paper", key_file=key_file) as runtime:
        assert runtime.run(EASY.to_dict()).protocol.name == "paper"
        assert runtime.recheck() is True
    assert key_file.is_file()
    assert verify_log(store).runs == {"committed": 1}
    with pytest.raises(BadInput):
        runtime.load()


def test_an_outcome_has_its_documented_fields(runtime, model):
    found = runtime.run(EASY).to_dict()
    fields = """run_id status reason detail tier text continuation target prompt_ids candidates
    candidate_ids action certificate protocol model policy"""
    half = "scores unsteered margin effect_lead permutation_shift leads ending gates"
    assert found.keys() >= set(fields.split())
    assert found["action"].keys() >= {"digest", "energy", "layers"}
    assert found["certificate"]["fp32"].keys() >= set(half.split())
    assert (found["model"]["name"], found["model"]["depth"]) == (model, 4)


def test_the_model_answers_unsteered(runtime):
    assert runtime.unsteered(EASY, 1) == " grey"


def test_a_job_is_stepped_to_its_result(runtime):
    job = runtime.start(GIVEN)
    assert not job.has_begun
    while job.step():
        assert not job.done
    assert job.done
    assert job.result() == runtime.outcome(job.run_id)


def test_a_job_shows_its_progress_until_it_is_cancelled(runtime):
    job, first = runtime.start(UNREACHABLE), runtime.protocol.tiers[0]
    progress = next(each for each in job if each.updates == 1)
    assert (progress.tier, progress.finder, progress.budget) == (1, first.finder, first.budget)
    assert progress.slack < 0
    job.cancel()
    assert (job.result().status, job.result().reason) == ("abstained", "cancelled")


def test_a_probe_answers_every_query(runtime):
    witness = runtime.certify(EASY).action

    def curious(probe, budget):
        assert (probe.precisions, probe.target) == (("fp32", "bf16"), 0)
        projected = probe.project(probe.rng.normal(size=probe.shape))
        frame = yield probe.frame()
        assert frame.directions.shape[1:] == probe.shape
        assert frame.mixing.shape == (len(frame.reading.slacks), len(frame.directions))
        scores, slacks, gates = yield probe.read(projected, precision="bf16")
        assert (len(scores), len(gates)) == (3, len(slacks))
        gradients = yield probe.gradient(np.eye(len(slacks))[:2], precision="bf16")
        assert gradients.shape == (2, *probe.shape)
        yield probe.propose(witness.values)

    protocol = runtime.protocol.extend(tiers=[{"finder": "adam", "budget": 4, "sees": "both"}])
    outcome = runtime.certify(EASY, finders=[curious], protocol=protocol)
    assert (outcome.status, outcome.action) == ("certified", witness)
    assert outcome.protocol.tiers[0].finder == "custom:curious"


def test_cells_and_actions_survive_being_stored():
    cell = Cell(prompt="2 + 2 =", target=" 5", candidates=["4"], chat=True, joiner="", id=7)
    assert Cell.parse(cell.to_dict()).to_dict() == cell.to_dict()
    action = Action(np.full((3, 3, 4), 0.5), (1, 2, 3))
    assert pickle.loads(pickle.dumps(action)) == Action.from_blob(action.blob, (1, 2, 3)) == action


def test_every_error_has_one_base():
    for kind in (BadInput, EvidenceError, StoreError, Unavailable):
        assert issubclass(kind, ReplayCertError)
    assert issubclass(BadInput, ValueError)


def test_threads_may_share_a_job(runtime):
    job = runtime.start(NO_GREY, protocol=ROOMY, commit=True)
    with ThreadPoolExecutor(4) as threads:
        outcomes = list(threads.map(lambda _: job.result(), range(4)))
    assert {(each.status, each.run_id) for each in outcomes} == {("committed", job.run_id)}


def test_a_job_says_that_its_runtime_was_closed(runtime):
    job = runtime.start(NO_GREY, protocol=ROOMY, commit=True)
    runtime.close()
    with pytest.raises(BadInput, match="runtime was closed"):
        job.result()


def test_parts_of_two_characters_do_not_look_alike():
    assert Token(1, "京".encode()[2:]).text != Token(2, "争".encode()[2:]).text
