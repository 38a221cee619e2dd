"""An abstention says where it missed, to which token, by how much, and which limit bound."""

import re

import pytest

from replaycert import Cell
from replaycert.certs.events import ProbeCall
from tests.cells import HASTY, PROMPT, gives_up, logged
from tests.rules.asking import NO_GREY, ROOMY, ask

WHERE = r"At its closest, at step (\d+) the token '(.+)' won by ([\d.]+) in (FP32|BF16); (.*)"


def cause_of(outcome):
    assert (outcome.status, outcome.reason) == ("abstained", "exhausted")
    step, token, amount, precision, bound = re.search(WHERE, outcome.detail).groups()
    return int(step), token, float(amount), precision.lower(), bound


@pytest.mark.parametrize(
    ("limits", "bound"),
    [({"write": 0.002}, "`write` 0.002"), ({"reply_energy": 1e-5}, "`reply_energy` 1e-05")],
)
def test_under_a_rule(limits, bound, runtime):
    protocol = ROOMY.extend(limits=limits)
    outcome = runtime.run(ask(one_of=["grey"]), protocol=protocol, finders=["short-solve"])
    step, token, amount, precision, limit = cause_of(outcome)
    assert (step, token, limit) == (1, " one", f"it stood at the limit {bound}")
    assert amount == pytest.approx(-getattr(outcome.certificate, precision).leads[1], abs=0.006)


def test_when_nothing_was_written(runtime):
    step, token, _, _, limit = cause_of(runtime.run(NO_GREY, finders=[gives_up]))
    assert (step, token, limit) == (0, " grey", "nothing had been written")


def test_a_lead_that_is_too_narrow_is_not_called_a_loss(runtime):
    protocol = ROOMY.extend(gates={"margin": 50})
    outcome = runtime.run(ask(never=["red"], max_tokens=2), protocol=protocol, finders=[gives_up])
    assert re.search(r"at step 0 the token ' red' was only [\d.]+ behind", outcome.detail)


def test_a_target_of_one_token_names_the_limit_of_its_own_step(runtime):
    outcome = runtime.run(Cell(prompt=PROMPT, target="~", joiner=""), protocol=HASTY)
    step, _, amount, _, limit = cause_of(outcome)
    assert (step, limit) == (0, "it stood at the limit `write` 0.05 and `prompt_energy` 0.006")
    assert amount > 0
    assert "0.021" not in outcome.detail


@pytest.mark.slow
def test_a_long_target_abstains_quickly_and_points_to_one_of(runtime, store):
    sentence = "the big red fox is no small old owl of the north sea"
    outcome = runtime.run(Cell(prompt=PROMPT, target=sentence), protocol="default")
    cause_of(outcome)
    assert "this one has 13. To steer every token, give it as `one_of`" in outcome.detail
    _, events = logged(store, outcome.run_id)
    assert sum(isinstance(event, ProbeCall) for event in events) < 60
    assert runtime.run(ask(one_of=[sentence], max_tokens=14)).text == sentence
