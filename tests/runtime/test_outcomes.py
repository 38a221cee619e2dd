import gc
import json
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from replaycert import Action, BadInput, Cell, Runtime, load_protocol, verify_log
from replaycert.certs.events import ProbeCall, TierOpened, Trial
from replaycert.engine.rows import Context
from replaycert.tiers.registry import FINDERS
from tests import plain
from tests.cells import (
    EASY,
    GIVEN,
    HASTY,
    HASTY_TIERS,
    PROMPT,
    UNREACHABLE,
    gives_up,
    log_size,
    logged,
)
from tests.tiny import FAMILIES, HIDDEN

ZERO = Action(np.zeros((3, 3, HIDDEN)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_commit_is_what_the_stock_model_says_with_the_action(family, model_of):
    stock = plain.load(model_of(family))
    with Runtime(model_of(family)) as runtime:
        tokenizer = runtime._source.tokens.tokenizer
        best = plain.logits(stock, tokenizer.encode(PROMPT), [])[0].topk(3).indices
        first, _, third = (tokenizer.decode([token]).strip() for token in best)
        outcome = runtime.run(Cell(prompt=PROMPT, target=third, candidates=[first, "1 2"]))
    assert (outcome.status, outcome.text) == ("committed", third)
    assert 0 < outcome.action.energy < 0.018
    assert plain.greedy(stock, outcome.prompt_ids, 1, outcome.action) == [best[2]]
    expected = plain.scores(stock, outcome.prompt_ids, outcome.candidate_ids, outcome.action)
    assert outcome.certificate.fp32.scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("protocol", ["default", "paper"])
@pytest.mark.parametrize("finder", FINDERS)
def test_each_finder_certifies_on_its_own(finder, protocol, runtime):
    outcome = runtime.certify(EASY, finders=[finder], protocol=protocol)
    assert (outcome.status, outcome.tier, outcome.text) == ("certified", 1, None)


def test_a_target_that_the_model_gives_needs_no_steering(runtime):
    outcome = runtime.run(GIVEN)
    assert (outcome.status, outcome.reason, outcome.tier) == ("committed", "unsteered", 0)
    assert outcome.action.energy == 0
    assert runtime.run(GIVEN, protocol="paper").action.energy > 0


def test_an_unreachable_target_abstains_after_three_tiers(runtime, store):
    outcome = runtime.run(UNREACHABLE, protocol=HASTY, more=5)
    assert (outcome.status, outcome.reason, outcome.tier) == ("abstained", "exhausted", 3)
    assert (outcome.text, outcome.continuation, outcome.action) == (None, None, None)
    _, events = logged(store, outcome.run_id)
    assert [e.stamp.tier for e in events if isinstance(e, TierOpened)] == [1, 2, 3]
    probed = {(e.stamp.tier, e.precision) for e in events if isinstance(e, ProbeCall)}
    assert probed == {(1, "bf16"), (2, "bf16"), (3, "bf16")}
    assert runtime.commit(outcome.run_id) == outcome


def test_a_miss_escalates_and_stays_in_the_log(runtime, store):
    outcome = runtime.run(EASY, finders=[gives_up, "trust-region"], first_proposal=ZERO)
    assert (outcome.status, outcome.tier) == ("committed", 2)
    assert outcome.protocol.name == "default-modified"
    assert outcome.protocol.tiers[0].finder == "custom:gives_up"
    _, events = logged(store, outcome.run_id)
    trials = [(e.source, e.stamp.tier) for e in events if isinstance(e, Trial)]
    assert trials == [("offered", 0), ("finder", 1), ("finder", 2)]


@pytest.mark.parametrize(("protocol", "status"), [("default", "certified"), ("paper", "abstained")])
def test_only_default_lets_a_finder_go_on_after_a_miss(protocol, status, runtime):
    def second_try(probe, budget):
        yield from gives_up(probe, budget)
        yield from FINDERS["short-solve"](probe, budget)

    assert runtime.certify(EASY, finders=[second_try], protocol=protocol).status == status


def test_a_supplied_action_is_certified_bit_for_bit_or_rejected_by_name(runtime):
    found = runtime.certify(EASY)
    again = runtime.certify(EASY, action=found.action)
    assert (again.status, again.tier, again.certificate) == ("certified", 0, found.certificate)
    for action, gate in ((ZERO, "top1"), (Action(found.action.values * 9), "limits")):
        outcome = runtime.run(EASY, action=action)
        assert (outcome.status, outcome.reason, outcome.text) == ("rejected", gate, None)


def test_an_action_that_passes_in_one_precision_only_is_rejected(runtime):
    found = runtime.certify(EASY)
    margins = {p: getattr(found.certificate, p).margin for p in ("fp32", "bf16")}
    between = load_protocol("default").extend(gates={"margin": sum(margins.values()) / 2})
    outcome = runtime.run(EASY, action=found.action, protocol=between)
    assert (outcome.status, outcome.reason) == ("rejected", "margin")
    assert outcome.certificate.misses("margin") == [min(margins, key=margins.get)]


def test_a_deadline_or_a_cancellation_abstains(runtime):
    late = runtime.run(UNREACHABLE, deadline=1e-9)
    job = runtime.start(UNREACHABLE)
    for progress in job:
        if progress.updates == 2:
            job.cancel()
    assert (late.status, late.reason) == ("abstained", "deadline")
    assert (job.result().status, job.result().reason, job.result().tier) == (
        "abstained",
        "cancelled",
        1,
    )


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(KeyError, ("failed_closed", "interrupted")), (KeyboardInterrupt, ("abstained", "cancelled"))],
)
def test_an_error_in_a_finder_closes_the_run_and_reaches_the_caller(error, verdict, runtime):
    def broken(probe, budget):
        yield probe.read(np.zeros(probe.shape))
        raise error

    job = runtime.start(EASY, finders=[broken])
    with pytest.raises(error):
        job.result()
    assert (job.result().status, job.result().reason) == verdict
    assert runtime.run(EASY).status == "committed"


def test_misuse_of_the_api_is_named(runtime):
    with pytest.raises(BadInput, match="is a generator"):
        runtime.run(EASY, finders=[lambda probe, _: np.zeros(probe.shape)])
    for run_id in ("abc", None):
        with pytest.raises(BadInput, match="6 or more characters"):
            runtime.commit(run_id)
    runtime.close()
    with pytest.raises(BadInput, match="closed"):
        runtime.run(EASY)


@pytest.mark.parametrize("request_of", [lambda p: p.read(np.zeros(p.shape), "fp16"), lambda p: 7])
def test_a_request_that_cannot_be_logged_is_refused(request_of, runtime, store):
    with pytest.raises(BadInput):
        runtime.run(EASY, finders=[lambda probe, _: (request_of(probe) for _ in range(1))])
    assert verify_log(store).runs == {"failed_closed": 1}


def test_a_probe_holds_no_text_ids_or_model(runtime):
    held = {}

    def curious(probe, budget):
        held.update(vars(probe))
        yield from ()

    runtime.certify(EASY, finders=[curious])
    public = {"shape", "limits", "precisions", "target", "rng", "is_for_rule"}
    public |= {"layers", "positions", "written_steps"}
    assert set(held) == public | {"_tier", "_serving", "_most_energy", "_abi"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"action": Action(np.zeros((3, 3, 5)))}, "shape"),
        ({"action": Action(ZERO.values * np.nan)}, "NaN"),
        ({"action": Action(ZERO.values, (0, 1, 2))}, "layers"),
        ({"action": ZERO, "finders": ["adam"]}, "only checked"),
        ({"finders": ["newton"]}, "no finder is named 'newton'"),
        ({"finders": []}, "1 to 3 finders"),
        ({"finders": "adam"}, "a list of"),
        ({"protocol": load_protocol("paper").extend(layers=[1, 2, 4])}, "4 layers"),
        ({"protocol": load_protocol("paper").extend(name="paper", seed=1)}, "belongs to a shipped"),
        ({"deadline": float("nan")}, "deadline"),
        ({"more": -1}, "further text"),
    ],
)
def test_a_bad_request_is_refused_before_weights_load(settings, cause, runtime, store):
    with pytest.raises(BadInput, match=cause):
        runtime.run(EASY, **settings)
    assert runtime._loaded is None
    assert log_size(store) == 0


@pytest.mark.slow
def test_eight_threads_each_get_their_serial_result(runtime):
    words = ["green", "blue", "red", "cat", "dog", "owl", "one", "two"]
    cells = [Cell(prompt=PROMPT, target=word, candidates=["grey"]) for word in words]
    alone = [runtime.run(cell) for cell in cells]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(runtime.run, cells))
    assert [o.status for o in together] == ["committed"] * 8
    assert [o.certificate for o in together] == [o.certificate for o in alone]


def test_a_callers_grad_mode_or_autocast_changes_nothing(runtime):
    with torch.inference_mode(), torch.autocast("cpu"):
        first = runtime.certify(EASY)
    assert first.certificate == runtime.certify(EASY, action=first.action).certificate


@pytest.mark.slow
def test_memory_is_level_over_200_runs(model):
    def held():
        gc.collect()
        contexts = sum(type(each) is Context for each in gc.get_objects())
        return runtime._engine.backend.cache_bytes(), contexts

    names = "write", "prompt_energy", "answer_energy", "energy", "cohort_energy"
    roomy = load_protocol("paper").extend(limits=dict.fromkeys(names, 1), tiers=HASTY_TIERS)
    sizes, statuses = [], Counter()
    with Runtime(model, cache_bytes=100_000) as runtime:
        for run in range(200):
            cell = Cell(prompt=f"{run:03} is", target="red", candidates=["blue"])
            statuses[runtime.run(cell, protocol=roomy, more=1).status] += 1
            if run in (20, 199):
                sizes.append(held())
    assert statuses["committed"] > 150, statuses
    assert sizes[0] == sizes[1]
    assert 0 < sizes[1][0] <= 100_000


def test_events_are_structured_and_hold_no_text(runtime, caplog):
    with caplog.at_level(logging.INFO, "replaycert"):
        outcome = runtime.run(EASY)
    events = [json.loads(r.message) for r in caplog.records if r.name == "replaycert"]
    assert [e["event"] for e in events if e.get("run_id") == outcome.run_id] == [
        "run_started",
        "tier_opened",
        "run_decided",
        "commit_decided",
    ]
    assert "green" not in caplog.text
    assert PROMPT not in caplog.text


def test_a_first_proposal_is_tried_before_the_tiers_but_not_after_a_verdict(runtime):
    action = runtime.certify(EASY).action
    offered = runtime.certify(EASY, first_proposal=action)
    assert (offered.status, offered.tier, offered.action.digest) == ("certified", 0, action.digest)
    assert runtime.certify(GIVEN, first_proposal=action).reason == "unsteered"


def test_each_finder_is_told_its_own_tiers_budget(runtime):
    told = []

    def listens(probe, budget):
        told.append(budget)
        yield from ()

    runtime.certify(EASY, finders=[listens] * 3)
    assert told == [tier.budget for tier in load_protocol("default").tiers]
