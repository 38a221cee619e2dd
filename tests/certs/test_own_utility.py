"""What a user's own Utility may be, and what its conditions must come to."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import BadInput, Condition, Emit, Select, Utility, load_protocol
from replaycert.certs.custom_conditions import conditions_of
from replaycert.certs.gates import Replay
from replaycert.certs.laxer import laxer_settings
from replaycert.certs.protocol import DEFAULT, PROTOCOL
from replaycert.certs.utility import AnswerShape
from replaycert.formats.protocol_file import save_protocol
from replaycert.tiers.slacks import Slacks
from tests.own_utilities import Band, InOrder, Likely, yielding

SHAPE = AnswerShape(0, (1, 1, 1))
SCORED = Replay((-1.0, -2.0, -4.0), (-3.0, -2.0, -4.0))


def measured(utility):
    return conditions_of(DEFAULT.extend(utility=utility), SHAPE).measure(SCORED)


def test_the_protocol_holds_its_name_its_base_and_its_parameters():
    band, likely = DEFAULT.extend(utility=Band(most=2)), DEFAULT.extend(utility=Likely)
    assert (band.name, str(band.utility)) == (
        "default-modified",
        'custom:band {"least": 0.5, "most": 2}',
    )
    assert (likely.shipped_utility, likely.utility.parameters) == ("select", '{"chance": 0.6}')
    assert band.digest != DEFAULT.extend(utility=Band).digest
    assert DEFAULT.extend(utility=Select).utility == "select"


def test_the_code_goes_with_a_copy_and_never_with_stored_bytes(tmp_path):
    protocol = DEFAULT.extend(name="own", utility=Band)
    for copied in protocol.for_least_energy(), pickle.loads(pickle.dumps(protocol)):
        assert load_protocol(copied).utility.code == Band()
    save_protocol(tmp_path / "own.toml", protocol)
    for read in load_protocol(tmp_path / "own.toml"), PROTOCOL.read(PROTOCOL.write(protocol, 3), 3):
        assert (read, read.utility.has_code) == (protocol, False)


def test_one_without_our_gates_is_laxer_than_standard():
    [notice] = laxer_settings(DEFAULT.extend(utility=Band))
    assert "custom:band" in notice
    assert laxer_settings(DEFAULT.extend(utility=InOrder)) == ()


class NeedsArguments(Utility):
    name = "needy"

    def __init__(self, weights):
        self._weights = weights


@pytest.mark.parametrize(
    ("utility", "message"),
    [
        (Utility, "a `name` of its own"),
        (type("Unnamed", (Emit,), {}), "a `name` of its own"),
        (yielding(name="Select"), "not a shipped one"),
        (yielding(name="paper"), "not a shipped one"),
        (yielding(name="a\nb"), "A name is 1 to 64"),
        (type("Quiet", (Select,), {"name": "q", "caveat": None}), "sets `caveat`"),
        (type("Loud", (Utility,), {"name": "q", "released_text": print}), "sets `released_text`"),
        (NeedsArguments, "give an instance"),
        (NeedsArguments({1, 2}), "`_weights` .* cannot be logged"),
        (NeedsArguments(lambda: 1), "cannot be logged"),
        (NeedsArguments(math.nan), "cannot be logged"),
        (NeedsArguments(np.array([1, math.nan])), "cannot be logged"),
        (NeedsArguments("x" * 5000), "4,096 at most"),
        (print, "a subclass of `Utility`"),
        ("os:system", "not a protocol"),
    ],
)
def test_one_that_the_log_could_not_tell_apart_is_refused(utility, message):
    with pytest.raises(BadInput, match=message):
        DEFAULT.extend(utility=utility)


@pytest.mark.parametrize(
    ("given", "logged"), [(np.eye(2, 1), "[[1.0], [0.0]]"), (np.float32(0.5), "0.5")]
)
def test_numpy_parameters_are_logged_as_json_and_reach_the_code_as_they_are(given, logged):
    utility = DEFAULT.extend(utility=NeedsArguments(given)).utility
    assert utility.parameters == f'{{"_weights": {logged}}}'
    assert type(utility.code._weights) is type(given)


def test_a_utility_is_no_protocol():
    with pytest.raises(BadInput, match=r"extend\(utility="):
        load_protocol(Band)


def test_an_error_on_a_cell_with_no_rivals_says_so():
    conditions = conditions_of(DEFAULT.extend(utility=Band), AnswerShape(0, (1,)))
    with pytest.raises(BadInput, match="on a cell with no rivals, ValueError"):
        conditions.at([-1.0], [-2.0])


def test_each_condition_is_logged_by_its_least_lead():
    [order] = measured(InOrder)
    assert (order.name, order.lead, order.threshold, order.holds) == ("custom:order", 2, 0, True)
    [tie, low] = measured(yielding(Condition("a", [3, -1], -1), Condition("b", [3, -2], -1)))
    assert (tie.holds, low.holds) == (True, False)


@pytest.mark.parametrize("lead", [math.nan, math.inf])
def test_a_lead_that_is_not_finite_misses(lead):
    [found] = measured(yielding(Condition("a", [1, lead])))
    assert (found.lead, found.holds) == (None, False)


COUNT = itertools.count()


class Drifting(Utility):
    name = "drifting"

    def conditions(self, observed):
        yield Condition("a", next(COUNT))


class Counting(Utility):
    name = "counting"
    calls = 0

    def conditions(self, observed):
        self.calls += 1
        yield Condition("a", 1)


def changing_the_margin(**changes):
    def conditions(self, observed):
        for each in Select.conditions(self, observed):
            yield dataclasses.replace(each, **changes) if each.name == "margin" else each
        yield Condition("a", 1)

    return type("Changing", (Select,), {"name": "changing", "conditions": conditions})


def test_a_changed_copy_of_a_shipped_condition_is_the_users_own():
    [wide, _] = measured(changing_the_margin(name="wide", threshold=5))
    assert (wide.name, wide.lead, wide.holds) == ("custom:wide", 1, False)


@pytest.mark.parametrize(
    ("utility", "message"),
    [
        (changing_the_margin(threshold=5), "a shipped gate"),
        (changing_the_margin(leads=[-1, -1]), "a shipped gate"),
        (yielding(), "1 to 32 conditions .* a method `conditions"),
        (type("R", (Band,), {"conditions": lambda *_: Condition("a", 1)}), "returns a Condition"),
        (type("OnlyOurs", (Emit,), {"name": "ours"}), "1 to 32 conditions of its own"),
        (yielding(*(Condition(f"c{n}", 1) for n in range(33))), "1 to 32 conditions"),
        (yielding(Condition("a", [])), "no leads"),
        (yielding(Condition("a", np.array([False]))), "not `a > b`"),
        (yielding(Condition("a", 1, -math.inf)), "one finite threshold"),
        (yielding(Condition("margin", 1)), "a shipped gate"),
        (yielding(Condition("\x1b[2J", 1)), "A name is"),
        (yielding(Condition("a", 1), Condition("a", 2)), "two conditions one name"),
        (yielding(("a", 1)), "yields a tuple"),
        (type("Bad", (Utility,), {"name": "b", "conditions": lambda *_: 1 / 0}), "ZeroDivision"),
        (Drifting, "the same scores again"),
        (Counting, "no longer has the parameters"),
    ],
)
def test_conditions_that_show_nothing_are_refused(utility, message):
    with pytest.raises(BadInput, match=message):
        measured(utility)


def slacks_of(utility):
    protocol = DEFAULT.extend(utility=utility)
    return Slacks(Utility.of(protocol, replace(SHAPE, lengths=(1, 1))), steps=0)


@pytest.mark.parametrize("behind", [1.0, 12.0])
def test_a_probability_is_searched_as_its_distance_in_nats(behind):
    scores = np.array([-1 - behind, -1])
    slacks, gates, slopes = slacks_of(Likely).read(scores, scores, np.zeros(0))
    assert gates == ("margin", "effect_peak", "custom:chance")
    assert slopes[-1] == pytest.approx([1, -1])
    assert slacks[-1] / 2 == pytest.approx((-behind - math.log(1.5)) / 2, abs=1e-3)


def test_conditions_that_come_and_go_cannot_be_searched():
    class Fickle(Utility):
        name = "fickle"

        def conditions(self, observed):
            yield Condition("a", observed.scores[observed.scores > -2])

    slacks, unsteered = slacks_of(Fickle), np.zeros(2)
    slacks.read(np.array([-1.0, -3.0]), unsteered, np.zeros(0))
    with pytest.raises(BadInput, match="with as many leads"):
        slacks.read(np.array([-1.0, -1.0]), unsteered, np.zeros(0))
