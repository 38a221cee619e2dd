"""Forgeries that are consistent, so that only the model can show them."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from replaycert import BadInput, EvidenceError, Runtime, load_protocol, verify_log
from replaycert.engine import environment, loading, target_executor
from replaycert.engine.engine import Engine
from replaycert.engine.portable import PortableBackend
from replaycert.model.tokens import Tokens
from replaycert.runtime import final_replay, reproducer
from tests.cells import EASY, GIVEN, gives_up


@pytest.fixture
def elsewhere(monkeypatch):
    """From here on, the environment is no longer the recorded one, though the bits stay."""
    own = Engine.environment
    other = lambda *given: replace(own(*given), attention="other")  # noqa: E731
    return lambda: monkeypatch.setattr(Engine, "environment", other)


def other_ids(*_):
    return 40, 41


def misreport(patch, change, precisions=("fp32", "bf16"), within=target_executor):
    """Make the executor record other numbers than it measured."""
    replay_target = target_executor.replay_target

    def invented(*arguments, **keywords):
        real = replay_target(*arguments, **keywords)
        run = [each for each in precisions if getattr(real, each).scores]
        return real._replace(**{each: change(getattr(real, each)) for each in run})

    patch.setattr(within, "replay_target", invented)


def inflate(patch, by, precisions=("fp32", "bf16")):
    """Make the executor record the target's score as higher than it is."""

    def higher(real):
        scores = (real.scores[0] + by, *real.scores[1:])
        return replace(real, scores=scores, reordered=real.reordered and scores)

    misreport(patch, higher, precisions)


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "other"), [("portable", "stock"), ("stock", "portable")])
def test_an_honest_log_replays_exactly_here_and_tolerantly_elsewhere(
    kernels, other, runtime, store, monkeypatch
):
    monkeypatch.setenv("REPLAYCERT_MATMUL", kernels)
    own = torch.get_num_threads()
    torch.set_num_threads(own + 1)
    runtime.run(EASY, finders=[gives_up, "pullback"], more=4)
    torch.set_num_threads(own)
    runtime.run(GIVEN)
    runtime.run(EASY, finders=[gives_up])
    runtime.run(EASY, deadline=1e-9)
    assert verify_log(store, replay=True).replayed == {"exact": 4}
    monkeypatch.setenv("REPLAYCERT_MATMUL", other)
    found = verify_log(store, replay=True)
    # The run that met its deadline recorded no number that could differ.
    assert (found.status, found.replayed) == ("verified", {"tolerant": 3, "exact": 1})


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_the_same_bits_are_exact_in_any_environment(
    kernels, runtime, store, monkeypatch, elsewhere
):
    monkeypatch.setenv("REPLAYCERT_MATMUL", kernels)
    recorded = runtime.run(EASY, more=2).certificate.environment
    elsewhere()
    assert recorded != runtime._engine.environment()
    assert verify_log(store, replay=True).replayed == {"exact": 1}


def test_a_portable_run_is_bound_to_no_version_of_a_library(runtime, store, monkeypatch):
    run_id = runtime.certify(EASY).run_id
    with pytest.MonkeyPatch.context() as patch:
        inflate(patch, 1e-9, ["bf16"])
        runtime.certify(EASY)
    monkeypatch.setattr(environment.transformers, "__version__", "99.0")
    monkeypatch.setattr(loading, "SOFTWARE", "transformers 99.0")
    assert runtime.commit(run_id).status == "committed"
    with pytest.raises(EvidenceError, match=r"made with torch .* and this is transformers 99"):
        verify_log(store, replay=True)


def test_stock_kernels_check_ours_within_the_drift_bounds(runtime, store, cli):
    runtime.run(EASY, more=2)
    assert cli("verify", store, "--replay", "--json").json["replayed"] == {"exact": 1}
    done = cli("verify", store, "--replay", "--stock", "--json")
    assert (done.code, done.json["replayed"]) == (0, {"tolerant": 1})
    assert cli("verify", store, "--stock").code == 2


def test_stock_kernels_catch_a_fault_that_ours_would_repeat(runtime, store, monkeypatch):
    logsumexp = PortableBackend.logsumexp
    monkeypatch.setattr(PortableBackend, "logsumexp", lambda *given: logsumexp(*given) * 1.01)
    runtime.certify(EASY)
    assert verify_log(store, replay=True).replayed == {"exact": 1}
    with pytest.raises(EvidenceError, match="FP32 scores moved"):
        verify_log(store, replay=True, stock=True)


@pytest.mark.parametrize(
    ("by", "precision", "moves"), [(1e-9, "bf16", False), (0.01, "fp32", True), (3.0, "bf16", True)]
)
def test_invented_scores_are_caught(by, precision, moves, runtime, store, cli, elsewhere):
    with pytest.MonkeyPatch.context() as patch:
        inflate(patch, by, [precision])
        assert runtime.run(EASY).status == "committed"
    assert cli("verify", store).code == 0
    if moves:
        elsewhere()
    done = cli("verify", store, "--replay", "--json")
    assert (done.code, done.json["check"]) == (4, "replay")


def test_a_gate_that_misses_within_drift_is_inconclusive(runtime, store, cli, elsewhere):
    found = runtime.certify(EASY)
    fp32, bf16 = found.certificate.fp32.margin, found.certificate.bf16.margin
    precision = "fp32" if fp32 < bf16 else "bf16"
    tight = load_protocol("default").extend(gates={"margin": min(fp32, bf16) + 1e-4})
    with pytest.MonkeyPatch.context() as patch:
        inflate(patch, 2e-4, [precision])
        outcome = runtime.certify(EASY, action=found.action, protocol=tight)
    elsewhere()
    done = cli("verify", store, "--replay", "--json")
    assert (done.code, done.json["status"]) == (3, "inconclusive")
    assert done.json["inconclusive"] == [outcome.run_id]


def test_text_that_does_not_match_its_ids_is_caught(runtime, store):
    subject = Tokens.subject

    def relabelled(*arguments, **keywords):
        return replace(subject(*arguments, **keywords), cell=replace(EASY, prompt="the sea is"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokens, "subject", relabelled)
        runtime.run(EASY)
    assert verify_log(store).runs == {"committed": 1}
    with pytest.raises(EvidenceError, match="tokens"):
        verify_log(store, replay=True)


@pytest.mark.parametrize(
    ("owner", "name", "forged"),
    [(final_replay, "generate", other_ids), (final_replay, "Release", None)],
    ids=["other ids", "other text"],
)
def test_a_forged_continuation_is_caught(owner, name, forged, runtime, store):
    real = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, forged or (lambda *a: replace(real(*a), continuation=" lie")))
        runtime.run(EASY, more=2)
    with pytest.raises(EvidenceError, match="release"):
        verify_log(store, replay=True)


def test_a_model_that_has_moved_is_named_with_model(model, model_of, store, tmp_path):
    with Runtime(shutil.copytree(model, tmp_path / "model")) as runtime:
        runtime.run(EASY)
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(model_of(seed=1), tmp_path / "model")
    with pytest.raises(BadInput, match="not the logged"):
        verify_log(store, replay=True)
    assert verify_log(store, replay=True, model=model).replayed == {"exact": 1}


def test_a_model_that_no_run_used_is_not_taken_for_checked(runtime, store, model_of):
    runtime.certify(EASY)
    with pytest.raises(BadInput, match="no run in this log was made on"):
        verify_log(store, replay=True, model=model_of("gpt2"))


@pytest.mark.parametrize("part", ["leads", "ending", "unsteered"])
def test_every_recorded_number_is_held_to_its_drift_bound(part, runtime, store, elsewhere):
    def invented(real):
        value = getattr(real, part)
        moved = value + 0.01 if part == "ending" else tuple(each + 0.01 for each in value)
        return replace(real, **{part: moved})

    action = runtime.certify(EASY).action
    with pytest.MonkeyPatch.context() as patch:
        misreport(patch, invented)
        runtime.certify(EASY, action=action)
    elsewhere()
    with pytest.raises(EvidenceError, match=r"FP32 \w+ moved by 0\.01"):
        verify_log(store, replay=True)


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("`exact_zero` does not hold", {"zero_differences": 1}),
        ("`permutation` does not hold", {"reordered": (0.0, 0.0, 0.0)}),
        ("moved by inf", {"scores": ()}),
    ],
)
def test_a_hard_gate_that_misses_here_is_no_drift(
    cause, changes, runtime, store, elsewhere, monkeypatch
):
    runtime.certify(EASY)
    elsewhere()
    misreport(monkeypatch, lambda real: replace(real, **changes), within=reproducer)
    with pytest.raises(EvidenceError, match=cause):
        verify_log(store, replay=True)
