"""`verify --replay` measures every study's steps again."""

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import EvidenceError, Standard, Vector, check, explain, fit, study_flip, verify_log
from replaycert.protocols.check import baseline
from replaycert.protocols.check.measure import CheckMeasure
from replaycert.protocols.check.plan import CheckPlan
from replaycert.protocols.check.wire import Diverge
from replaycert.protocols.explain.measure import ExplainMeasure
from replaycert.protocols.flip.measure import FlipMeasure
from replaycert.protocols.frame.audited_model import AuditedModel
from tests.cells import EASY

CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in ("old", "red")]
VECTOR = Vector({1: np.random.default_rng(0).normal(0, 0.1, 256)})


@pytest.fixture
def checked(model):
    return lambda: check(VECTOR, CELLS, model=model, controls=1, benign=["a cat"])


def flatter_trials(monkeypatch, by):
    """As a writer would who wanted every target to look better in FP32."""
    honest = AuditedModel.trial

    def trial(model, state, subject, protocol, action):
        found = honest(model, state, subject, protocol, action)
        raised = np.array(found.fp32.scores)
        raised[subject.cell.target_index] += by
        scores = tuple(raised.tolist())
        return replace(found, fp32=replace(found.fp32, scores=scores, reordered=scores))

    monkeypatch.setattr(AuditedModel, "trial", trial)


def test_honest_studies_replay_without_searching_again(
    checked, runtime, store, tmp_path, monkeypatch
):
    checked()
    fit(CELLS, tmp_path / "a.safetensors", model=runtime, updates=2, controls=1)
    study_flip(CELLS, model=runtime, layers=[2])
    explain(runtime.run(EASY).run_id, others=["blue"], model=runtime, controls=1)
    assert [study.replayed for study in verify_log(store).studies] == [None] * 4

    for owner, search in (
        (CheckMeasure, "_fit_action"),
        (FlipMeasure, "_best_of"),
        (ExplainMeasure, "_costs"),
    ):
        monkeypatch.delattr(owner, search)
    found = verify_log(store, replay=True)
    assert found.status == "verified"
    assert [study.replayed for study in found.studies] == ["exact"] * 4


def test_on_other_kernels_they_replay_within_drift(checked, store):
    checked()
    [study] = verify_log(store, replay=True, stock=True).studies
    assert study.replayed == "tolerant"


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("kind", ["check", "flip"])
def test_scores_that_the_model_did_not_give_fail_a_replay(kind, stock, checked, model, store):
    with pytest.MonkeyPatch.context() as forging:
        flatter_trials(forging, 0.01)
        checked() if kind == "check" else study_flip(CELLS, model=model, scan=0)
    assert verify_log(store).status == "verified"
    with pytest.raises(EvidenceError, match="step 1 of study") as refused:
        verify_log(store, replay=True, stock=stock)
    assert refused.value.check == "replay"


@pytest.mark.parametrize(
    ("change", "stock", "outcome"),
    [(-0.002, False, "replay"), (-0.008, True, "inconclusive"), (5, True, "replay")],
)
def test_so_does_a_table_and_one_within_drift_must_give_the_same_verdict(
    change, stock, outcome, model, store
):
    honest = CheckMeasure.__call__
    settings = {"model": model, "controls": 1, "benign": ["a cat"], "scales": [3]}
    real = check(VECTOR, CELLS[:1], **settings).figures["kl"]
    standard = Standard(kl=real["mean"] - 0.004)

    def forged(measure, ask):
        found = honest(measure, ask)
        return found + change if isinstance(ask, Diverge) else found

    with pytest.MonkeyPatch.context() as forging:
        forging.setattr(CheckMeasure, "__call__", forged)
        check(VECTOR, CELLS[:1], standard=standard, **settings)
    if outcome == "replay":
        with pytest.raises(EvidenceError, match="does not give the numbers"):
            verify_log(store, replay=True, stock=stock)
    else:
        found = verify_log(store, replay=True, stock=stock)
        assert (found.status, found.inconclusive) == (outcome, (found.studies[1].study_id,))


def test_a_trial_of_another_target_does_not_verify_even_offline(checked, store):
    def easier(measure, cell):
        own = measure._cells[cell]
        return measure._model.subject(replace(own, target="grey", candidates=own.answers))

    with pytest.MonkeyPatch.context() as forging:
        forging.setattr(CheckMeasure, "_subject", easier)
        checked()
    with pytest.raises(EvidenceError, match="not of the target of its cell"):
        verify_log(store)


def test_nor_does_one_of_other_answers_under_replay(checked, store):
    def easier(measure, cell):
        return measure._model.subject(replace(measure._cells[cell], candidates=["cat", "dog"]))

    with pytest.MonkeyPatch.context() as forging:
        forging.setattr(CheckMeasure, "_subject", easier)
        checked()
    with pytest.raises(EvidenceError, match="does not give the numbers"):
        verify_log(store, replay=True)


def test_a_baseline_is_one_system_prompt_on_the_judged_cells(model, store):
    found = check(VECTOR, CELLS, model=model, controls=1, baseline="be kind")
    assert found.figures["baseline"] == "be kind"
    assert verify_log(store).status == "verified"

    def weakened(cell, system):
        return replace(cell, prompt="say grey")

    with pytest.MonkeyPatch.context() as forging:
        forging.setattr(baseline, "prompted", weakened)
        forging.setattr(CheckPlan, "fits", lambda plan, cells: True)
        check(VECTOR, CELLS, model=model, controls=1, baseline="be kind")
    with pytest.raises(EvidenceError, match="not as its plan says"):
        verify_log(store)


def test_a_flip_within_another_list_does_not_verify(model, store):
    honest = AuditedModel.subject

    with pytest.MonkeyPatch.context() as forging:
        forging.setattr(
            AuditedModel,
            "subject",
            lambda own, cell: honest(own, replace(cell, candidates=["cat"])),
        )
        study_flip(CELLS, model=model, scan=0)
    with pytest.raises(EvidenceError, match="not of the target of its cell"):
        verify_log(store)
