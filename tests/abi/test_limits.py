import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaycert import Action, BadInput
from replaycert.abi.abi import Abi
from replaycert.abi.limits import Limits
from replaycert.abi.projection import project


def with_norms(norms):
    values = np.zeros((3, 3, 4))
    values[..., 0] = norms
    return Action(values)


@pytest.mark.parametrize(
    ("depth", "layers"), [(32, (8, 16, 24)), (28, (7, 14, 21)), (30, (7, 15, 22))]
)
def test_ports_sit_at_the_quarters(depth, layers):
    assert Abi.of(None, depth, 8).layers == layers


@pytest.mark.parametrize(
    ("norms", "limits", "broken"),
    [
        ([[0.0501, 0, 0], [0] * 3, [0] * 3], Limits(), "write"),
        ([[0.045] * 3, [0] * 3, [0] * 3], Limits(), "prompt_energy"),
        ([[0] * 3, [0.04] * 3, [0.04] * 3], Limits(answer_energy=0.009), "answer_energy"),
        ([[0.04] * 3] * 3, Limits(energy=0.014), "energy"),
    ],
)
def test_each_limit_is_named(norms, limits, broken):
    [sentence] = limits.exceeded_by(with_norms(norms))
    assert sentence.startswith(f"{broken} is")


def test_limits_have_no_tolerance():
    edge = np.float32(0.05)  # 0.05000000075
    assert Limits().exceeded_by(with_norms([[edge, 0, 0]] * 3))
    assert not Limits().exceeded_by(with_norms([[np.nextafter(edge, 0), 0, 0]] * 3))


def test_the_cohort_limit_rejects_no_single_action():
    action = with_norms([[0.044] * 3, [0.0499] * 3, [0.0499] * 3])
    assert action.energy > 0.018
    assert not Limits().exceeded_by(action)


def test_nan_is_over_every_limit():
    assert len(Limits().exceeded_by(with_norms(np.nan))) == 4


@given(st.integers(0, 2**32), st.floats(1e-4, 10))
def test_projection_is_the_nearest_action_inside_the_limits(seed, scale):
    rng = np.random.default_rng(seed)
    point, other = rng.normal(size=(2, 3, 3, 8)) * scale * rng.random((2, 3, 3, 1))
    nearest, inside = project(point, Limits()), project(other, Limits())
    assert not Limits().exceeded_by(Action(nearest))
    assert Action(nearest).energy < 0.018
    assert np.vdot(point - nearest, inside - nearest) <= 1e-9  # true only of the projection


def test_an_action_cannot_be_changed_once_named():
    values = np.zeros((3, 3, 4), np.float32)
    action = Action(values)
    values += 1
    assert action.is_zero
    with pytest.raises(ValueError, match="read-only"):
        action.values[0] = 1
    with pytest.raises(AttributeError):
        action.values = values


@pytest.mark.parametrize("shape", [(9, 4), (5, 3, 4), (0, 3, 4), (3, 0, 4), (3, 257, 4)])
def test_an_action_of_another_shape_is_refused(shape):
    with pytest.raises(BadInput, match=r"\[phase, port, hidden\]"):
        Action(np.zeros(shape))


def test_the_subject_and_the_last_token_share_the_energy_of_the_prompt():
    values = np.zeros((4, 2, 1))
    values[:2] = 0.04
    positions = "subject", "last", "answer"
    [sentence] = Limits().exceeded_by(Action(values), positions=positions)
    assert sentence.startswith("prompt_energy is 0.006")
    nearest = Action(project(values, Limits(), positions))
    assert nearest.energy == pytest.approx(0.006, rel=1e-4)
    assert not Limits().exceeded_by(nearest, positions=positions)
