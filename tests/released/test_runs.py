"""`Runtime`, `Job`, `Probe` and `verify_log`."""

import numpy as np
import pytest

from replaycert import (
    Action,
    BadInput,
    Certificate,
    EvidenceError,
    Job,
    Outcome,
    Probe,
    Runtime,
    Search,
    StoreError,
    load_protocol,
    verify_log,
)
from tests.cells import EASY, GIVEN, UNREACHABLE
from tests.released.frozen import assert_keys, assert_plain

pytestmark = pytest.mark.slow

GATES = "finite", "limits", "exact_zero", "permutation", "top1", "margin", "effect_peak", "emits"


@pytest.fixture
def runtime(model, store):
    with Runtime(model, store=store) as opened:
        yield opened


def test_a_runtime_heeds_its_settings(model, own_store, key_file):
    runtime = Runtime(
        model=model,
        store=own_store,
        protocol="paper",
        device="cpu",
        revision="main",  # a folder has only one
        key_file=key_file,
        cache_bytes=2**24,
    )
    runtime.load()
    assert runtime.protocol == load_protocol("paper")
    assert runtime.run(EASY).protocol.name == "paper"
    assert runtime.recheck() is True
    runtime.close()
    assert key_file.is_file()
    assert verify_log(own_store).runs["committed"] == 1
    with pytest.raises(BadInput):
        runtime.load()


def test_a_run_commits_its_answer(runtime):
    outcome = runtime.run(EASY.to_dict(), deadline=600, more=2)
    assert isinstance(outcome, Outcome)
    assert outcome.status == "committed", outcome.detail
    assert outcome.reason is None
    assert outcome.detail is None
    assert outcome.tier >= 1
    assert outcome.text == "green"
    assert outcome.continuation
    assert outcome.target == "green"
    assert len(outcome.prompt_ids) > 1
    assert outcome.candidates == ("green", "grey", "blue")
    assert [len(ids) for ids in outcome.candidate_ids] == [1, 1, 1]
    assert 0 < outcome.action.energy <= outcome.protocol.limits.energy
    assert runtime.outcome(outcome.run_id) == outcome
    assert_keys("outcome", outcome.to_dict())
    assert_plain(outcome.to_dict())


def test_an_outcome_names_its_model(certified, model):
    assert certified.model.name == model
    assert certified.model.revision is None
    assert certified.model.depth == 4
    assert certified.model.hidden == certified.action.hidden
    assert certified.model.weights.hex() == certified.to_dict()["model"]["weights"]
    assert certified.model.tokenizer.hex() == certified.to_dict()["model"]["tokenizer"]


def test_a_certificate_holds_both_precisions(certified):
    certificate = certified.certificate
    assert isinstance(certificate, Certificate)
    assert certificate.passed
    assert certificate.failed is None
    assert certificate.misses("margin") == []
    assert certificate.fp32.permutation_shift >= 0
    assert Certificate(certificate.fp32, certificate.bf16, certificate.environment) == certificate
    for name in ("torch", "transformers", "device", "cpu", "threads", "attention", "matmul"):
        assert hasattr(certificate.environment, name), name
    for half in (certificate.fp32, certificate.bf16):
        assert np.argmax(half.scores) == 0
        assert np.argmax(half.unsteered) == 1
        assert half.margin == pytest.approx(half.scores[0] - max(half.scores[1:]))
        assert half.effect_lead > 0
        assert half.emits_lead == min(*half.leads, half.ending)
        assert half.gates.keys() >= set(GATES)


def test_a_certificate_is_committed_later_and_once(runtime, certified):
    outcome = runtime.certify(cell=EASY, action=certified.action, deadline=600)
    assert outcome.status == "certified", outcome.detail
    assert outcome.text is None
    committed = runtime.commit(outcome.run_id, more=1)
    assert committed.text == "green"
    assert committed.continuation
    assert runtime.commit(run_id=outcome.run_id[:8]) == committed
    assert runtime.outcome(run_id=outcome.run_id).status == "committed"


def test_an_action_that_misses_is_rejected(runtime, certified):
    outcome = runtime.run(EASY, action=Action(np.zeros_like(certified.action.values)))
    assert outcome.status == "rejected"
    assert outcome.reason == "top1"
    assert outcome.detail
    assert outcome.certificate.failed == "top1"
    assert outcome.certificate.misses(gate="top1") == ["fp32", "bf16"]


@pytest.mark.parametrize("method", ["run", "certify", "start"])
def test_a_first_proposal_spares_the_search(method, runtime, certified):
    mine = runtime.protocol.extend(name="mine")
    call = getattr(runtime, method)
    found = call(cell=EASY, first_proposal=certified.action, finders=["stride"], protocol=mine)
    outcome = found.result() if method == "start" else found
    assert outcome.action == certified.action
    assert outcome.tier == 0
    assert outcome.protocol.name == "mine"
    assert [tier.finder for tier in outcome.protocol.tiers] == ["stride"]


def test_the_model_answers_unsteered(runtime):
    assert runtime.unsteered(EASY, 1).strip() == "grey"
    assert runtime.unsteered(cell=EASY, tokens=2).startswith(" grey")
    assert runtime.run(GIVEN).reason == "unsteered"


def test_a_job_is_stepped(runtime, certified):
    job = runtime.start(EASY, action=certified.action)
    assert isinstance(job, Job)
    assert not job.has_begun
    assert job.witness is None
    while job.step():
        assert not job.done
    assert job.has_begun
    assert job.done
    assert job.witness is not None
    assert job.result() == runtime.outcome(job.run_id)


def test_a_job_shows_its_progress_until_it_is_cancelled(runtime):
    job = runtime.start(UNREACHABLE)
    progress = next(each for each in job if each.updates == 1)
    tier, finder, updates, budget, slack = progress
    assert tier == progress.tier == 1
    assert finder == progress.finder == runtime.protocol.tiers[0].finder
    assert updates == progress.updates == 1
    assert budget == progress.budget == runtime.protocol.tiers[0].budget
    assert slack == progress.slack < 0
    assert job.progress == progress
    assert not job.is_stopping()
    job.cancel()
    assert job.is_stopping()
    assert job.result().status == "abstained"
    assert job.result().reason == "cancelled"


def test_a_job_abstains_at_its_deadline(runtime):
    assert runtime.start(UNREACHABLE, deadline=0.001).result().reason == "deadline"


def steepest(probe: Probe, budget: int) -> Search:
    action = np.zeros(probe.shape)
    for _ in range(budget):
        reading = yield probe.read(action)
        if reading.slacks.min() > 0.2:
            yield probe.propose(action)
        gradient = yield probe.gradient(reading.slacks == reading.slacks.min())
        action = probe.project(action + 0.02 * gradient / np.linalg.norm(gradient))


def test_a_finder_of_ones_own_is_certified(runtime):
    outcome = runtime.run(EASY, finders=[steepest])
    assert outcome.status == "committed", outcome.detail
    assert outcome.protocol.tiers[0].finder == "custom:steepest"


def test_a_probe_answers_every_query(runtime, certified):
    def curious(probe, budget):
        assert isinstance(probe, Probe)
        assert budget == 4
        assert probe.shape == certified.action.values.shape
        assert probe.precisions == ("fp32", "bf16")
        assert probe.target == 0
        projected = probe.project(action=probe.rng.normal(size=probe.shape))
        assert 0 < np.square(projected).sum() <= probe.limits.energy

        reading, directions, mixing = frame = yield probe.frame()
        assert frame.reading is reading
        assert frame.directions.shape == (len(directions), *probe.shape)
        assert frame.mixing is mixing
        assert mixing.shape == (len(reading.slacks), len(directions))

        scores, slacks, gates = reading = yield probe.read(projected, "fp32")
        assert reading.scores is scores
        assert scores.shape == (3,)
        assert len(reading.gates) == len(slacks)
        assert "margin" in gates
        gradient = yield probe.gradient(np.ones(len(slacks)), "fp32")
        assert gradient.shape == probe.shape

        yield probe.read(action=projected, precision="bf16")
        gradients = yield probe.gradient(weights=np.eye(len(slacks))[:2], precision="bf16")
        assert gradients.shape == (2, *probe.shape)

        yield probe.propose(np.zeros(probe.shape))  # a miss, after which the finder goes on
        yield probe.propose(action=certified.action.values)

    protocol = runtime.protocol.extend(tiers=[{"finder": "adam", "budget": 4, "sees": "both"}])
    outcome = runtime.certify(EASY, finders=[curious], protocol=protocol)
    assert outcome.status == "certified", outcome.detail
    assert outcome.action == certified.action


def test_a_log_is_verified_and_replayed(runtime, certified, model, store, cli):
    runtime.certify(GIVEN)
    earlier = cli("log", "checkpoint").out
    runtime.run(EASY, action=certified.action)
    found = verify_log(
        folder=store,
        key=cli("log", "key").out,
        since=earlier,
        allow_redacted=False,
        protocol="default",
        replay=True,
        model=model,
        device="cpu",
    )
    assert found.status == "verified"
    assert earlier.startswith(found.origin)
    assert found.entries == found.size > 0
    assert found.runs["certified"] == found.runs["committed"] == 1
    assert found.interrupted == 0
    assert found.studies == ()
    assert found.protocols[0].protocol == runtime.protocol
    assert found.protocols[0].digest == runtime.protocol.digest
    assert found.protocols[0].runs == 2
    assert found.protocols[0].laxer == ()
    assert found.models == (certified.model,)
    assert sum(found.replayed.values()) == 2
    assert found.inconclusive == ()
    assert len(found.not_checked) < len(verify_log(store).not_checked)
    assert_keys("verification", found.to_dict())
    assert_plain(found.to_dict())


def test_a_log_under_another_protocol_fails_the_demand(runtime, store):
    runtime.run(GIVEN)
    with pytest.raises(EvidenceError) as caught:
        verify_log(store, protocol="paper")
    assert caught.value.check == "protocol"


def test_a_damaged_store_is_an_error(model, store):
    Runtime(model, store=store).close()
    for database in store.glob("*.sqlite3"):
        database.write_text("This is no database.\n" * 100)
    with pytest.raises(StoreError):
        Runtime(model, store=store)
