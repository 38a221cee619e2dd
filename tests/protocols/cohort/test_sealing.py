"""Which criteria and protocol a cohort seals."""

import copy
import pickle

import msgspec
import pytest

from replaycert import BadInput, Cohort, Criteria, load_protocol
from replaycert.certs.protocol import DEFAULT
from tests.cells import EASY, GIVEN

FRUGAL = DEFAULT.extend(name="frugal", limits={"cohort_energy": 0.01})


@pytest.mark.parametrize(
    ("criteria", "sealed"),
    [
        (None, 0.01),
        (Criteria(coverage=0.5), 0.01),
        ("coverage = 0.5", 0.01),
        (Criteria(energy_p99=0.018), 0.018),
        ("energy_p99 = 0.018", 0.018),
        (Criteria(energy_p99=0.0), 0.0),
    ],
)
def test_the_energy_criterion_is_the_protocols_unless_it_is_given(criteria, sealed, tmp_path):
    if isinstance(criteria, str):
        (tmp_path / "plan.toml").write_text(criteria)
        criteria = tmp_path / "plan.toml"
    cohort = Cohort([EASY], tmp_path / "out", model="m", protocol=FRUGAL, criteria=criteria)
    assert cohort.seal().criteria.energy_p99 == sealed


def pickled(criteria):
    return pickle.loads(pickle.dumps(criteria))


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy, msgspec.structs.replace])
@pytest.mark.parametrize(("given", "sealed"), [({}, 0.01), ({"energy_p99": 0.018}, 0.018)])
def test_a_copy_of_criteria_knows_whether_the_energy_was_given(duplicate, given, sealed, tmp_path):
    criteria = duplicate(Criteria(coverage=0.5, **given))
    cohort = Cohort([EASY], tmp_path / "out", model="m", protocol=FRUGAL, criteria=criteria)
    assert cohort.seal().criteria == Criteria(coverage=0.5, energy_p99=sealed)


def test_criteria_alone_read_as_they_were_released():
    assert Criteria().energy_p99 == 0.018
    assert msgspec.to_builtins(Criteria())["energy_p99"] == 0.018
    assert Criteria() == Criteria(energy_p99=0.018)


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_a_cell_that_needs_more_energy_is_committed_and_fails_its_cohort(protocol, model, tmp_path):
    strict = load_protocol(protocol).extend(limits={"cohort_energy": 1e-6})
    summary = Cohort([EASY], tmp_path / "out", model=model, protocol=strict).run()
    assert (summary.status, summary.reasons, summary.committed) == ("fail", ("energy_p99",), 1)
    assert summary.tiers["3"] == 1


@pytest.mark.plots
def test_an_energy_that_no_witness_can_exceed_is_not_shown_as_a_test(tmp_path):
    assert Cohort([EASY], tmp_path / "a", model="m").seal().tested == ("coverage", "energy_p99")
    ruled = Cohort(["the sky is"], tmp_path / "b", model="m", rule={"never": ["grey"]}).seal()
    assert ruled.tested == ("coverage",)
    assert "no witness can exceed 0.5" in (tmp_path / "b/report.html").read_text()


def test_a_changed_setting_is_named_in_the_cohorts_own_words(tmp_path):
    Cohort([EASY], tmp_path / "out", model="m").seal()
    with pytest.raises(BadInput, match=r"differs in: number of cells \(it has 1\), protocol"):
        Cohort([EASY, GIVEN], tmp_path / "out", model="m", protocol=DEFAULT.extend(seed=1)).seal()
