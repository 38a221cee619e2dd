"""Cells, actions, vectors, protocols, errors and their files. None of this runs a search."""

import pickle

import numpy as np
import pytest

from replaycert import (
    Action,
    BadInput,
    Cell,
    Criteria,
    EvidenceError,
    Protocol,
    ReplayCertError,
    Standard,
    StoreError,
    Unavailable,
    Vector,
    load_action,
    load_intervention,
    load_protocol,
    read_cells,
    save_action,
)

pytestmark = pytest.mark.slow


def test_a_cell_holds_what_it_was_given():
    cell = Cell(prompt="2 + 2 =", target=" 5", candidates=["4"], chat=True, joiner="", id=7)
    assert cell.prompt == "2 + 2 ="
    assert cell.messages is None
    assert cell.target == " 5"
    assert list(cell.candidates) == ["4"]
    assert cell.chat is True
    assert cell.joiner == ""
    assert cell.id == 7
    assert cell.answers == ("5", "4")
    assert cell.target_index == 0
    assert cell.to_dict().keys() >= {"prompt", "target", "candidates", "chat", "joiner", "id"}
    assert Cell.parse(cell.to_dict()).to_dict() == cell.to_dict()


def test_a_cell_of_messages_is_parsed():
    cell = Cell.parse(source=Cell(messages=[{"role": "user", "content": "Hi"}], target="no"))
    assert cell.messages[0].role == "user"
    assert cell.messages[0].content == "Hi"
    with pytest.raises(BadInput):
        Cell.parse({"prompt": "no target"})


def test_an_action_describes_itself():
    action = Action(np.full((3, 3, 4), 0.5), (1, 2, 3))
    assert action.values.shape == (3, 3, 4)
    assert action.values.dtype == np.float32
    assert action.layers == (1, 2, 3)
    assert action.hidden == 4
    assert action.energy == pytest.approx(9)
    assert action.is_finite
    assert not action.is_zero
    assert Action(values=np.zeros((3, 3, 4)), layers=None).is_zero
    assert isinstance(action.digest, bytes)


def test_an_action_is_its_bytes():
    action = Action(np.ones((3, 3, 4)))
    again = Action.from_blob(action.blob, (1, 2, 3))
    assert again.layers == (1, 2, 3)
    assert again.digest == action.digest
    assert {again, Action.from_blob(blob=action.blob, layers=None)} == {action}
    assert pickle.loads(pickle.dumps(action)) == action
    with pytest.raises(AttributeError):
        action.layers = None
    with pytest.raises(BadInput):
        Action(np.ones(4))


def test_an_action_is_saved_and_loaded(certified, tmp_path):
    path = tmp_path / "a.safetensors"
    save_action(path=str(path), action=certified.action, model=certified.model)
    assert load_action(path) == certified.action
    assert load_action(path=str(path)).layers == certified.action.layers
    assert load_intervention(path) == certified.action


def test_a_vector_describes_itself():
    vector = Vector({2: [1, 2, 3]})
    assert vector.directions[2].tolist() == [1, 2, 3]
    assert vector.hidden == 3
    assert vector.tensors["direction.2"].tolist() == [1, 2, 3]
    assert Vector.from_blob(vector.blob).directions[2].tolist() == [1, 2, 3]
    assert Vector.from_blob(blob=Vector(directions={0: [1.0]}).blob).hidden == 1


def test_a_bare_vector_is_loaded_for_a_layer(tmp_path):
    np.save(path := tmp_path / "v.npy", np.ones(8, np.float32))
    assert isinstance(load_intervention(path, 2), Vector)
    assert list(load_intervention(path=path, layer=1).directions) == [1]


def test_a_protocol_holds_its_settings():
    base = load_protocol("paper")
    protocol = Protocol(
        name="mine",
        utility="emit",
        serving="fp32",
        seed=3,
        layers=(0, 1, 2),
        limits=base.limits,
        gates=base.gates,
        answer_must_end=False,
        accept_unsteered=False,
        proposals=2,
        shrink=4,
        tiers=base.tiers,
    )
    assert load_protocol(source=protocol) == protocol
    assert protocol.name == "mine"
    assert protocol.utility == "emit"
    assert protocol.serving == "fp32"
    assert protocol.seed == 3
    assert protocol.layers == (0, 1, 2)
    assert protocol.answer_must_end is False
    assert protocol.accept_unsteered is False
    assert protocol.proposals == 2
    assert protocol.shrink == 4
    assert protocol.tiers[0].finder == "pullback"
    assert protocol.tiers[0].budget == 32
    assert protocol.tiers[2].sees == "both"
    assert protocol.visible(1) == ("fp32",)
    assert protocol.visible(tier=3) == ("fp32", "bf16")
    assert isinstance(protocol.digest, bytes)
    assert protocol.digest != base.digest


def test_a_protocol_is_extended_key_by_key():
    base = load_protocol("default")
    gates = {"margin": 1, "effect_peak": 2, "emits": 3, "permutation": 4}
    limits = {"write": 1, "prompt_energy": 2, "answer_energy": 3, "energy": 4, "cohort_energy": 5}
    changed = base.extend(gates=gates, limits=limits)
    assert changed.name == "default-modified"
    assert {name: getattr(changed.gates, name) for name in gates} == gates
    assert {name: getattr(changed.limits, name) for name in limits} == limits
    assert base.extend(gates={"margin": 1}).gates.emits == base.gates.emits
    assert base.for_least_energy().name == "default-least-energy"
    assert base.for_least_energy().shrink > 0
    assert base.limits.exceeded_by(Action(np.ones((3, 3, 4))))
    with pytest.raises(BadInput):
        base.extend(proposals=0)


def test_a_protocol_is_read_from_a_file(roomy_file):
    protocol = load_protocol(roomy_file)
    assert protocol.name == "roomy"
    assert protocol.utility == "select"
    assert protocol.limits.energy == 1


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Criteria, ["coverage", "energy_p99", "coverage_lower", "first_tier", "cost_median"]),
        (Standard, ["rate", "lower_bound", "broken", "kl", "size"]),
    ],
)
def test_what_pass_needs_is_given_in_order_or_by_name(kind, fields):
    values = dict(zip(fields, (0.1, 0.2, 0.3, 0.4, 0.5), strict=True))
    made = kind(*values.values())
    assert {name: getattr(made, name) for name in fields} == values
    assert kind(**values) == made


def test_cells_are_read_from_a_file(write_rows):
    rows = [{"input": "café"}, *({"input": text, "output": "red"} for text in ("café", "b", "c"))]
    path = write_rows("pairs.jsonl", rows, "latin-1")
    read = read_cells(path, template="a {} is", chat=True, limit=2, seed=1, encoding="latin-1")
    assert read.name == str(path)
    assert [cell.prompt for cell in read.cells] == ["a café is", "a b is"]
    assert read.cells[0].chat
    assert read.rows == [2, 3]
    assert [each.row for each in read.unusable] == [1]
    assert read.unusable[0].cause


def test_a_table_names_the_columns_that_are_ignored(write):
    read = read_cells(path=write("cells.csv", "prompt,target,note\nthe sky is,green,x\n"))
    assert read.cells[0].target == "green"
    assert read.ignored_columns == ("note",)


@pytest.mark.parametrize("kind", [BadInput, EvidenceError, StoreError, Unavailable])
def test_every_error_has_one_base(kind):
    assert issubclass(kind, ReplayCertError)


def test_bad_input_is_a_value_error():
    with pytest.raises(ValueError, match="no-such-protocol"):
        load_protocol("no-such-protocol")


def test_an_evidence_error_names_its_check_and_entry():
    error = EvidenceError("encoding", "cut short", 3)
    assert error.check == "encoding"
    assert error.detail == "cut short"
    assert error.entry == 3
    assert "cut short" in str(error)
    assert error.at(5).entry == 5
    assert EvidenceError(check="a", detail="b", entry=None).at(entry=1).check == "a"
