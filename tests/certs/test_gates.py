import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action
from replaycert.certs.gates import Replay, certify
from replaycert.certs.protocol import DEFAULT, PAPER
from replaycert.certs.utility import AnswerShape
from tests.records import ACTION, BF16, FP32, TERMS

ZERO = Action(np.zeros((3, 3, 4)))


def failed(action=ACTION, protocol=DEFAULT, **bf16):
    return certify(replace(TERMS, protocol=protocol), action, FP32, replace(BF16, **bf16)).failed


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("gate", "changes"),
    [
        ("finite", {"scores": ()}),
        ("exact_zero", {"zero_differences": 1}),
        ("top1", {"scores": (-1.0, -1.0)}),
        ("margin", {"scores": (-1.0, -1.199)}),
        ("effect_peak", {"unsteered": (-1.019, -2.0)}),
        ("emits", {"leads": (0.199,)}),
        ("emits", {"leads": ()}),
        ("emits", {"ending": 0.199}),
        ("emits", {"ending": None}),
    ],
)
def test_a_miss_in_one_precision_alone_fails_the_certificate(gate, changes, precision):
    replays = {"fp32": FP32, "bf16": BF16}
    replays[precision] = replace(replays[precision], **changes)
    replays["fp32"] = replace(replays["fp32"], reordered=replays["fp32"].scores)
    certificate = certify(TERMS, ACTION, **replays)
    assert (certificate.failed, certificate.passed) == (gate, False)
    assert certificate.misses(gate) == [precision]


def test_a_threshold_that_is_met_exactly_passes():
    assert failed(scores=(0.0, -0.2), unsteered=(-0.02, -0.2), leads=(0.2,), ending=0.2) is None


@pytest.mark.parametrize(("shift", "gate"), [(1e-6, None), (1.1e-6, "permutation")])
def test_reordering_may_move_a_score_by_a_millionth(shift, gate):
    fp32 = replace(FP32, scores=(0.0, -1.0), reordered=(shift, -1.0))
    assert certify(TERMS, ACTION, fp32, BF16).failed == gate


def test_the_action_itself_is_gated():
    assert failed(Action(np.ones((3, 3, 4)))) == "limits"
    assert failed(Action(np.full((3, 3, 4), np.nan))) == "finite"


def test_the_paper_needs_a_strict_effect_peak_and_no_emission():
    assert failed(protocol=PAPER, unsteered=(-1.001, -2.0), leads=(), ending=None) is None
    assert failed(protocol=PAPER, unsteered=BF16.scores) == "effect_peak"


def test_only_default_waives_the_effect_peak_and_only_for_the_zero_action():
    assert failed(ZERO, unsteered=BF16.scores) is None
    assert failed(ZERO, PAPER, unsteered=BF16.scores) == "effect_peak"
    assert failed(ACTION, unsteered=BF16.scores) == "effect_peak"


def test_a_tie_is_no_emission_even_at_a_threshold_of_zero():
    assert failed(protocol=DEFAULT.extend(gates={"emits": 0}), leads=(0.0,)) == "emits"


def test_a_protocol_can_let_the_answer_run_on():
    assert failed(protocol=DEFAULT.extend(answer_must_end=False), ending=None) is None


def test_a_lone_target_leaves_the_list_gates_not_applicable():
    alone = Replay((-1.0,), (-2.0,), leads=(1.0,), ending=1.0)
    certificate = certify(replace(TERMS, shape=AnswerShape(0, (1,))), ACTION, alone, alone)
    assert certificate.passed
    assert certificate.fp32.margin is None
    waived = {gate for gate, held in certificate.fp32.gates.items() if held is None}
    assert waived == {"permutation", "top1", "margin", "effect_peak"}


def test_the_target_must_lead_its_best_rival():
    scores = -1.0, -9.0, -1.1
    replay = replace(BF16, scores=scores, unsteered=(-9.0, -9.0, -1.1), reordered=scores)
    terms = replace(TERMS, shape=AnswerShape(0, (1, 1, 1)))
    assert certify(terms, ACTION, replay, replay).failed == "margin"


def test_the_reported_emission_is_the_narrowest_step():
    certificate = certify(TERMS, ACTION, replace(FP32, ending=0.5), replace(BF16, ending=None))
    assert (certificate.fp32.emits_lead, certificate.bf16.emits_lead) == (0.5, 1.0)
