import json
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from replaycert import (
    Action,
    BadInput,
    Cell,
    Cohort,
    Standard,
    Vector,
    check,
    fit,
    load_action,
    load_intervention,
    load_protocol,
    save_action,
    verify_log,
)
from replaycert.audit.store import Store
from replaycert.protocols.check.measure import CheckMeasure
from replaycert.protocols.frame.sealed_study import SealedStudy
from tests import plain, tiny
from tests.cells import EASY

ROOMY = load_protocol("paper").extend(
    name="roomy",
    limits=dict.fromkeys(("write", "prompt_energy", "answer_energy", "energy", "cohort_energy"), 1),
)
CELLS = [replace(EASY, prompt=f"the {word} sky is") for word in tiny.WORDS[:16]]
NO_RIVAL = Cell(prompt="the sky is", target="green")
VECTOR = Vector(dict(zip((0, 2), np.random.default_rng(0).normal(0, 0.1, (2, 256)), strict=True)))


@pytest.fixture
def cells_file(tmp_path):
    path = tmp_path / "cells.jsonl"
    path.write_text("\n".join(json.dumps(c.to_dict()) for c in CELLS))
    return path


def sealed_cells(store, report):
    """Those that fitted, and those that were judged."""
    with closing(Store(store)) as opened:
        study = SealedStudy(opened, report.study_id)
        cells = list(study.cells)
    fitting = [cells[cell] for cell in study.plan.fitting_cells]
    judged = [cells[cell] for cell in study.plan.judged_cells]
    return fitting, judged


@torch.no_grad()
def test_a_static_vector_is_added_to_its_blocks_outputs_at_every_position(model):
    report = check(VECTOR, CELLS[:2], model=model, protocol="paper", scales=[-2])
    stock, tokenizer = plain.load(model), AutoTokenizer.from_pretrained(model)
    answers = [tokenizer.encode(f" {answer}")[1:] for answer in EASY.answers]

    def adding(layer):
        change = -2 * torch.tensor(VECTOR.directions[layer])
        return stock.model.layers[layer].register_forward_hook(lambda _, __, out: out + change)

    for cell, row in zip(CELLS, report.figures["rows"], strict=False):
        with adding(0), adding(2):
            target, *rivals = plain.scores(stock, tokenizer.encode(cell.prompt), answers)
        assert row["after"][0] == pytest.approx(target - max(rivals), abs=1e-4)
        assert row["after"][0] != pytest.approx(row["before"][0], abs=0.01)


@pytest.mark.slow
def test_a_check_judges_each_cell_as_a_run_would(runtime, model, store):
    action = runtime.certify(EASY).action
    cells = [EASY, *CELLS]
    report = check(action, cells, model=model)
    passed = [runtime.certify(cell, action=action).status == "certified" for cell in cells]
    assert passed[0]
    assert [row["passed"] for row in report.figures["rows"]] == passed
    assert (report.status, report.reasons[0]) == ("fail", "rate")
    assert verify_log(store).studies[0].reasons == report.reasons


@pytest.mark.slow
def test_a_fitted_action_holds_on_sealed_prompts_and_can_be_offered(model, store, tmp_path):
    twice = [*CELLS, *(replace(cell, candidates=["red"]) for cell in CELLS)]
    out = tmp_path / "a.safetensors"
    lax = Standard(kl=10)  # an action this large moves the tiny model after any prompt
    report = fit(twice, out, model=model, protocol=ROOMY, updates=12, standard=lax)
    figures = report.figures
    assert (report.status, figures["fitting"]) == ("pass", {"cells": 16, "missed": []})
    assert (figures["cells"], figures["prompts"]) == (16, 8)
    assert figures["lower_bound"] <= 0.05 ** (1 / 8) + 1e-9  # of prompts, not of cells
    fitting, judged = sealed_cells(store, report)
    assert not {cell.prompt for cell in fitting} & {cell.prompt for cell in judged}

    offer = load_action(out)
    summary = Cohort(CELLS, tmp_path / "c", model=model, protocol=ROOMY, first_proposal=offer).run()
    assert summary.committed == 16
    assert summary.tiers["0"] >= 8
    assert [each.status for each in verify_log(store).studies] == ["pass", summary.status]


@pytest.mark.slow
def test_no_file_is_written_if_no_action_fits(model, tmp_path):
    cells = [Cell(prompt=cell.prompt, target="~|^~|^") for cell in CELLS[:2]]
    report = fit(cells, tmp_path / "a.safetensors", model=model, updates=1)
    assert (report.status, report.reasons[0]) == ("fail", "fit")
    assert not (tmp_path / "a.safetensors").exists()


@pytest.mark.slow
@pytest.mark.plots
def test_a_scale_is_confirmed_on_cells_that_did_not_choose_it(model, cli, cells_file, tmp_path):
    common = cells_file, "--model", model, "--protocol", "paper", "--json"
    fitted = cli("fit", "--static", "--layer", 2, "--out", tmp_path / "v.gguf", *common).json
    assert fitted["layers"] == list(load_intervention(tmp_path / "v.gguf").directions) == [2]
    found = cli("check", tmp_path / "v.gguf", "--scale", 0.1, -0.2, "0.3,0.4", *common).json
    assert [each["scale"] for each in found["dose"]] == [-0.2, 0, 0.1, 0.3, 0.4]
    chosen = next(each for each in found["dose"] if each["scale"] == found["scale"])
    assert chosen["passed"] == max(each["passed"] for each in found["dose"] if each["scale"])
    assert chosen["cells"] == found["cells"] == 8


@torch.no_grad()
def test_a_static_vector_is_the_mean_difference(model, store, tmp_path):
    pairs = [replace(cell, candidates=["grey"]) for cell in CELLS[:4]]
    report = fit(pairs, tmp_path / "v.gguf", static=True, layers=[1], model=model)
    stock, tokenizer = plain.load(model), AutoTokenizer.from_pretrained(model)

    def hidden(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return stock(ids, output_hidden_states=True).hidden_states[2][0, -1].numpy()

    fitting, _ = sealed_cells(store, report)
    prompts = [cell.prompt for cell in fitting]
    expected = np.mean([hidden(f"{p} green") - hidden(f"{p} grey") for p in prompts], axis=0)
    assert load_intervention(tmp_path / "v.gguf").directions[1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_kl_and_size_are_measured_and_can_fail_a_vector(model):
    def at(scale):
        options = {"benign": ["a cat", "the sea"], "standard": Standard(kl=0.01), "controls": 1}
        return check(VECTOR, CELLS[:1], model=model, scales=[scale], **options)

    assert at(0).figures["kl"] == {"mean": 0, "largest": 0, "prompts": 2}
    large = at(50)
    assert "kl" in large.reasons
    assert large.figures["rows"][0]["missed"][0] == "size"


def test_a_hook_that_leaks_during_a_study_makes_it_invalid(model, store, monkeypatch, on_stock):
    original = CheckMeasure.__call__

    def leaking(measure, ask):
        measure._model.engine.backend.models["bf16"].register_forward_hook(lambda *_: None)
        return original(measure, ask)

    monkeypatch.setattr(CheckMeasure, "__call__", leaking)
    report = check(VECTOR, CELLS[:2], model=model)
    assert (report.status, report.reasons, report.figures) == ("invalid", ("hooks",), {})
    assert verify_log(store).studies[0].status == "invalid"


def test_every_documented_option_is_taken_and_the_folder_holds_the_report(model, tmp_path):
    folder, store, key_file = tmp_path / "out", tmp_path / "own", tmp_path / "log.key"
    progress, standard = [], Standard(kl=1000)
    report = check(
        intervention=VECTOR,
        cells=[EASY, {"prompt": "no target"}],
        name="the green vector",
        scales=[1],
        controls=1,
        benign=["a cat"],
        standard=standard,
        seed=1,
        skip_unusable=True,
        report=folder,
        model=model,
        protocol="default",
        device="cpu",
        store=store,
        key_file=key_file,
        on_progress=lambda done, total, label: progress.append(label),
    )
    assert (report.kind, report.model, report.page) == ("check", model, folder / "report.html")
    assert (report.figures["skipped"], report.figures["standard"]) == (1, standard)
    assert all(text in report.page.read_text() for text in ("the green vector", report.study_id))
    assert json.loads((folder / "summary.json").read_text()) == report.to_dict()
    assert progress == ["Checking", "Benign prompts"]
    assert key_file.is_file()
    assert verify_log(store).studies[0].study_id == report.study_id


def test_what_a_fit_writes_is_for_its_owner_alone(runtime, tmp_path):
    vector, action = tmp_path / "v.gguf", tmp_path / "a.safetensors"
    for path in vector, action:
        path.touch()
        path.chmod(0o644)
    report = fit(CELLS[:2], vector, static=True, holdout=0, benign=["a cat"], model=runtime)
    outcome = runtime.certify(EASY)
    save_action(action, outcome.action, outcome.model)
    for path in vector, action, report.page.with_name("replies.json"):
        assert path.stat().st_mode & 0o777 == 0o600
        assert path.stat().st_size


@pytest.mark.plots
def test_a_prompt_stays_text_on_the_page(model):
    report = check(VECTOR, [replace(EASY, prompt="<script>alert(1)</script>")], model=model)
    assert "&lt;script&gt;alert" in report.page.read_text()
    assert "<script>" not in report.page.read_text()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda **o: check(Vector({1: np.ones(8)}), CELLS, **o), "width is 8"),
        (lambda **o: check(Vector({4: np.ones(256)}), CELLS, **o), "blocks are 0 to 3"),
        (lambda **o: check(Action(np.ones((3, 3, 8))), CELLS, **o), "this model needs"),
        (lambda **o: check(VECTOR, [NO_RIVAL], protocol="paper", **o), "no rival to set"),
        (lambda **o: fit([NO_RIVAL], "a.gguf", static=True, **o), "no rival to set"),
        (lambda **o: fit(CELLS, "a.gguf", **o), "never saved as GGUF"),
        (lambda **o: fit(CELLS, "a.gguf", static=True, layers=[0], **o), "block 0"),
        (lambda **o: fit([EASY] * 4, "a.safetensors", **o), "too few distinct prompts"),
    ],
)
def test_what_cannot_be_checked_is_refused_before_sealing(call, cause, model, store):
    with pytest.raises(BadInput, match=cause):
        call(model=model)
    assert not store.exists()


@pytest.mark.slow
def test_the_report_names_its_file_and_the_rows_left_out(model, cli, cells_file, tmp_path):
    cells_file.write_text('{"prompt": "a"}\n' + cells_file.read_text())
    out, common = tmp_path / "v.gguf", (cells_file, "--model", model, "--skip-unusable")
    fitted = cli("fit", "--static", "--out", out, *common, "--limit", 2, "--json").json
    assert (fitted["file"], fitted["skipped"]) == (str(out), 1)
    assert cli("fit", "--static", "--out", out, *common, "--limit", 2).err == ""
    printed = cli("check", out, *common, "--limit", 1).out
    assert out.name in printed
    assert fitted["digest"][:16] in printed
    assert "Left out" in printed
    assert "recomputed" in cli("log", "show", fitted["study_id"][:8]).out
    assert "is a study, not a run" in cli("commit", fitted["study_id"][:8]).err


def test_fit_replaces_no_vector_but_its_own(model, tmp_path):
    out = tmp_path / "theirs.gguf"
    writer = gguf.GGUFWriter(out, "controlvector")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(BadInput, match="not overwritten"):
        fit(CELLS, out, static=True, model=model)
