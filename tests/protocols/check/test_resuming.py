"""Repeating a check's command."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import BadInput, Vector, check, fit, load_action, verify_log
from replaycert.certs.protocol import SHIPPED
from tests.cells import EASY, log_size

CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in ("old", "red")]
ROW = np.random.default_rng(0).normal(0, 0.1, 256)
VECTOR = Vector({1: ROW})


def interrupt_the_second_cell(done, total, label):
    if label == "Checking" and done == 1:
        raise KeyboardInterrupt


def retune_default(monkeypatch, **changes):
    """As a later release might."""
    monkeypatch.setitem(SHIPPED, "default", SHIPPED["default"].extend(name="default", **changes))


def test_a_torn_summary_is_written_again_from_the_log(model, cli, store, tmp_path):
    vector, cells = tmp_path / "v.npy", tmp_path / "cells.jsonl"
    np.save(vector, ROW)
    cells.write_text(json.dumps(EASY.to_dict()))
    command = "check", vector, cells, "--layer", 1, "--controls", 1, "--model", model, "--json"
    first = cli(*command)
    page = Path(first.json["report"])
    assert page.is_relative_to(store)
    summary = page.with_name("summary.json")
    whole = summary.read_text()
    summary.write_text(whole[: len(whole) // 2])
    page.unlink()
    entries = log_size(store)

    again = cli(*command)
    assert again == first
    assert summary.read_text() == whole
    assert page.exists()
    assert log_size(store) == entries


@pytest.mark.parametrize("folder", ["results", None])
def test_a_check_sealed_under_an_earlier_edition_goes_on_as_sealed(
    folder, model, store, tmp_path, monkeypatch
):
    options = {"model": model, "controls": 1, "report": tmp_path / folder if folder else None}
    with pytest.raises(KeyboardInterrupt):
        check(VECTOR, CELLS, on_progress=interrupt_the_second_cell, **options)
    retune_default(monkeypatch, gates={"margin": 0.25})

    measured = []
    report = check(VECTOR, CELLS, on_progress=lambda done, *_: measured.append(done), **options)
    assert measured == [1]
    [study] = verify_log(store).studies
    assert (study.study_id, study.status) == (report.study_id, report.status)


def test_an_earlier_edition_excuses_no_other_change(model, tmp_path, monkeypatch):
    options = {"model": model, "report": tmp_path / "results"}
    with pytest.raises(KeyboardInterrupt):
        check(VECTOR, CELLS, controls=1, on_progress=interrupt_the_second_cell, **options)
    retune_default(monkeypatch, gates={"margin": 0.25})
    with pytest.raises(BadInput, match=r"differs in: controls \(it has 1\)\."):
        check(VECTOR, CELLS, controls=2, **options)


def test_an_action_is_saved_for_the_layers_that_were_sealed(model, tmp_path, monkeypatch):
    protocol = tmp_path / "roomy.toml"
    limits = "write", "prompt_energy", "answer_energy", "energy", "cohort_energy"
    settings = ['extends = "default"', "answer_must_end = false", "[limits]"]
    protocol.write_text("\n".join(settings + [f"{limit} = 1" for limit in limits]))
    out = tmp_path / "a.safetensors"
    options = {"model": model, "protocol": protocol, "updates": 6, "report": tmp_path / "results"}
    first = fit(CELLS, out, **options)
    out.unlink()
    retune_default(monkeypatch, layers=(0, 1, 2))

    assert fit(CELLS, out, **options).study_id == first.study_id
    assert load_action(out).layers == (1, 2, 3)
