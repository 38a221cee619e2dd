"""Repeating a check's command."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import BadInput, Vector, check, verify_log
from tests.cells import EASY, log_size

CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in ("old", "red")]
ROW = np.random.default_rng(0).normal(0, 0.1, 256)
VECTOR = Vector({1: ROW})


def interrupt_the_second_cell(done, total, label):
    if label == "Checking" and done == 1:
        raise KeyboardInterrupt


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
def test_an_interrupted_check_goes_on_from_its_last_step(folder, model, store, tmp_path):
    options = {"model": model, "controls": 1, "report": tmp_path / folder if folder else None}
    with pytest.raises(KeyboardInterrupt):
        check(VECTOR, CELLS, on_progress=interrupt_the_second_cell, **options)

    seen = []
    report = check(VECTOR, CELLS, on_progress=lambda *step: seen.append(step), **options)
    assert [done for done, _, label in seen if label == "Checking"] == [1]
    [study] = verify_log(store).studies
    assert (study.study_id, study.status) == (report.study_id, report.status)


def test_a_check_is_not_continued_with_other_settings(model, tmp_path):
    options = {"model": model, "report": tmp_path / "results"}
    with pytest.raises(KeyboardInterrupt):
        check(VECTOR, CELLS, controls=1, on_progress=interrupt_the_second_cell, **options)
    with pytest.raises(BadInput, match=r"differs in: controls \(it has 1\)\."):
        check(VECTOR, CELLS, controls=2, **options)
