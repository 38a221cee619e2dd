"""Which criteria and protocol a cohort seals, and that it keeps them under a later release."""

import copy
import json
import pickle

import msgspec
import pytest

from replaycert import BadInput, Cohort, Criteria, load_action, load_protocol, verify_log
from replaycert.certs import protocol as protocols
from replaycert.certs.protocol import DEFAULT, SHIPPED
from replaycert.protocols.cohort.plan import Arm, CohortPlan
from replaycert.protocols.lifecycle.session import Draft, Places, open_session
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


def test_the_protocols_limit_fails_a_cohort(model, tmp_path):
    # Finders stay under the limit, so the witness comes from a run under a looser one.
    loose = Cohort([EASY], tmp_path / "loose", model=model).run()
    witness = load_action(tmp_path / "loose/actions/000000.safetensors")
    strict = DEFAULT.extend(limits={"cohort_energy": loose.energy_p99 / 2})
    cohort = Cohort([EASY], tmp_path / "out", model=model, protocol=strict, first_proposal=witness)
    summary = cohort.run()
    assert (summary.status, summary.reasons) == ("fail", ("energy_p99",))


def test_a_cohort_that_the_first_release_sealed_keeps_its_criterion(model, tmp_path, store):
    out = tmp_path / "out"
    plan = CohortPlan(
        model=model, cells=1, arms=(Arm("cohort", FRUGAL),), criteria=Criteria(energy_p99=0.018)
    )
    with open_session(Draft(plan, [[GIVEN]], "the cells"), Places(out, store, None)) as session:
        study_id = session.study.id
    with pytest.raises(BadInput, match="differs in: criteria"):
        Cohort([GIVEN], out, model=model, protocol=FRUGAL, criteria=Criteria(energy_p99=0.01)).run()
    summary = Cohort([GIVEN], out, model=model, protocol=FRUGAL).run()
    assert summary.study_id == study_id
    assert (summary.status, summary.criteria.energy_p99) == ("pass", 0.018)


def test_a_changed_setting_is_named_in_the_cohorts_own_words(tmp_path):
    Cohort([EASY], tmp_path / "out", model="m").seal()
    with pytest.raises(BadInput, match=r"differs in: number of cells \(it has 1\), protocol"):
        Cohort([EASY, GIVEN], tmp_path / "out", model="m", protocol=DEFAULT.extend(seed=1)).seal()


def retune(monkeypatch):
    """What a later release might do to `default`."""
    retuned = DEFAULT.extend(name="default", proposals=9, limits={"cohort_energy": 0.012})
    monkeypatch.setitem(SHIPPED, "default", retuned)
    monkeypatch.setattr(protocols, "SHRINK", 20)


@pytest.mark.parametrize("least_energy", [(), ("--least-energy",)])
@pytest.mark.parametrize("protocol", ["default", "mine.toml"])
def test_a_cohort_resumes_under_the_edition_that_it_sealed(
    protocol, least_energy, cli, model, tmp_path, store, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text('extends = "default"\nseed = 1')
    (tmp_path / "cells.jsonl").write_text(json.dumps(GIVEN.to_dict()))
    flags = "cells.jsonl", "--model", model, "--protocol", protocol, *least_energy, "--json"
    sealed = cli("cohort", "seal", *flags, "--out", "old").json
    retune(monkeypatch)
    resumed = cli("cohort", "run", *flags, "--out", "old")
    assert resumed.code == 0, resumed.err
    assert resumed.json["study_id"] == sealed["study_id"]
    assert resumed.json["criteria"]["energy_p99"] == 0.018
    assert verify_log(store).studies[0].status == "pass"
    assert cli("cohort", "seal", *flags, "--out", "new").json["criteria"]["energy_p99"] == 0.012


def test_so_does_one_whose_program_asked_the_protocol_for_least_energy(tmp_path, monkeypatch):
    def seal():
        protocol = load_protocol("default").for_least_energy()
        return Cohort([GIVEN], tmp_path / "out", model="m", protocol=protocol).seal()

    sealed = seal()
    retune(monkeypatch)
    assert seal() == sealed
