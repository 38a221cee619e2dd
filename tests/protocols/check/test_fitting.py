"""Labels, optimised vectors, cells that are given up, and limits that a fit finds."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from replaycert import (
    BadInput,
    Cell,
    EvidenceError,
    Standard,
    Vector,
    check,
    fit,
    generate,
    load_action,
    load_intervention,
    load_protocol,
    verify_log,
)
from replaycert.protocols.check.benign import JUDGING, PENALISED, penalised_cells
from replaycert.protocols.check.order import balanced_forever
from replaycert.protocols.check.prompts import number_prompts
from replaycert.protocols.check.split import hold_out
from replaycert.protocols.methods.norms import with_norms
from tests import plain, tiny
from tests.cells import EASY

SKIES = [replace(EASY, prompt=f"the {word} sky is") for word in tiny.WORDS[:12]]
VECTOR = Vector({1: np.random.default_rng(0).normal(0, 1, tiny.HIDDEN)})


def questions(yes, no):
    """The right answer follows from the last word but one."""
    nouns = ["cat"] * yes + ["dog"] * no
    return [
        Cell(
            prompt=f"{word} the {noun} is",
            target="yes" if noun == "cat" else "no",
            candidates=["yes", "no"],
        )
        for word, noun in zip(tiny.WORDS, nouns, strict=False)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_every_split_has_its_share_of_each_label(seed):
    for yes, no in (10, 10), (20, 4):
        for part in hold_out(questions(yes, no), 0.5, seed):
            assert Counter(cell.target for cell in part) == {"yes": yes / 2, "no": no / 2}


def test_a_fit_takes_each_label_as_often():
    drawn = Counter(islice(balanced_forever(["a"] * 9 + ["b"], seed=0), 36))
    assert drawn == dict.fromkeys(range(9), 2) | {9: 18}


def test_a_mean_difference_weighs_the_labels_alike(runtime, tmp_path):
    def fitted(cells, name):
        fit(cells, tmp_path / name, static=True, holdout=0, model=runtime)
        return load_intervention(tmp_path / name).directions[2]

    yes, no = questions(1, 1)
    assert fitted([yes, yes, yes, no], "a.gguf") == pytest.approx(
        fitted([yes, no], "b.gguf"), abs=1e-5
    )


def test_one_chat_prompt_is_one_prompt_however_it_is_given():
    as_prompt = replace(EASY, chat=True)
    messages = [{"role": "user", "content": f" {EASY.prompt}"}]
    as_messages = Cell.parse(EASY.to_dict() | {"prompt": None, "messages": messages})
    with pytest.raises(BadInput, match="too few distinct prompts"):
        hold_out([as_prompt, as_messages], 0.5, seed=0)
    assert number_prompts([as_prompt, as_messages], version=1) == (0, 1)


def test_the_headline_says_when_one_label_is_pushed(runtime, model):
    tokenizer, head = AutoTokenizer.from_pretrained(model), plain.load(model).lm_head.weight
    yes, no = (head[tokenizer.encode(word)[-1]].detach().numpy() for word in (" yes", " no"))
    report = check(
        Vector({3: 3 * (yes - no)}), questions(3, 3), model=runtime, protocol="paper", controls=1
    )
    assert report.detail.endswith("it only pushes one label, 'yes'")
    assert report.figures["pushes"] == "yes"


@pytest.mark.slow
def test_an_optimised_vector_tells_the_labels_apart_and_its_penalty_holds_kl_down(
    runtime, tmp_path
):
    def trained(kl):
        options = {
            "protocol": "paper",
            "controls": 1,
            "standard": Standard(kl=kl),
            "model": runtime,
        }
        return fit(questions(12, 12), tmp_path / "v.gguf", static=True, optimise=True, **options)

    free, held = trained(100), trained(0.01)
    assert free.figures["passed"] >= 9 > free.figures["unsteered"]
    assert (free.status, free.figures["pushes"], free.figures["layers"]) == ("pass", None, [1, 2])
    assert held.figures["kl"]["prompts"] == len(JUDGING)
    assert held.figures["kl"]["mean"] < free.figures["kl"]["mean"] / 3


def test_no_prompt_both_trains_a_vector_and_judges_it():
    first, *rest = PENALISED
    sealed = [Cell(prompt=prompt, target="a") for prompt in (first.upper(), *JUDGING)]
    assert [cell.prompt for cell in penalised_cells(sealed)] == rest


def test_a_system_prompt_is_the_baseline_to_beat(runtime, store):
    options = {"model": runtime, "protocol": "paper", "controls": 1}
    nothing = Vector({1: np.zeros(tiny.HIDDEN)})
    cells = questions(4, 4)
    report = check(nothing, cells, baseline="no no no", **options)
    by_hand = [replace(cell, prompt=f"no no no\n\n{cell.prompt}") for cell in cells]
    prompted, preference = check(nothing, by_hand, **options).figures, report.figures["preference"]
    assert report.figures["prompted"] == prompted["unsteered"]
    assert preference["prompted"] == prompted["preference"]["unsteered"]
    assert ("baseline" in report.reasons) == (preference["steered"] <= preference["prompted"])
    assert "a system prompt" in verify_log(store).studies[0].needs


@torch.no_grad()
def test_a_reply_under_a_vector_is_the_stock_models_under_a_hook(model, cli, tmp_path):
    stock, tokenizer = plain.load(model), AutoTokenizer.from_pretrained(model)
    change = 2 * torch.tensor(VECTOR.directions[1])
    ids = torch.tensor([tokenizer.encode("the sky is")])
    with stock.model.layers[1].register_forward_hook(lambda _, __, out: out + change):
        expected = tokenizer.decode(stock.generate(ids, max_new_tokens=3, do_sample=False)[0, -3:])
    assert generate(VECTOR, "the sky is", scale=2, max_tokens=3, model=model) == expected
    np.save(tmp_path / "v.npy", VECTOR.directions[1])
    command = (
        "generate",
        tmp_path / "v.npy",
        "--layer",
        1,
        "--prompt",
        "the sky is",
        "--model",
        model,
    )
    assert cli(*command, "--scale", 2, "--max-tokens", 3).out == f"{expected}\n"

    report = check(VECTOR, [EASY], scales=[2], controls=1, model=model)
    shown, *_ = report.figures["replies"]
    assert shown["steered"].startswith(expected)
    assert shown["unsteered"].startswith(" grey")
    assert "without the vector" in report.page.read_text()


def test_with_nothing_held_out_all_is_fitted_and_nothing_claimed(cli, model, store, tmp_path):
    file, out = tmp_path / "cells.jsonl", tmp_path / "v.gguf"
    file.write_text("\n".join(json.dumps(cell.to_dict()) for cell in SKIES[:3]))
    done = cli("fit", file, "--static", "--holdout", 0, "--out", out, "--model", model, "--json")
    assert (done.code, done.json["status"], done.json["fitting"]["cells"]) == (0, "fitted", 3)
    assert not done.json.keys() & {"rate", "lower_bound", "passed"}
    assert out.exists()
    assert verify_log(store).studies[0].status == "fitted"


@pytest.mark.slow
def test_cells_are_given_up_only_as_far_as_is_allowed_and_are_named(runtime, store, tmp_path):
    hopeless = replace(SKIES[0], target="grey", candidates=["green"], id="contrary")
    cells, out = [*SKIES[:3], hopeless], tmp_path / "a.safetensors"
    options = {
        "holdout": 0,
        "updates": 12,
        "model": runtime,
        "protocol": with_norms(load_protocol("paper"), 10),
    }
    assert fit(cells, out, may_miss=0.2, **options).reasons == ("fit",)
    assert not out.exists()
    report = fit(cells, out, may_miss=0.25, **options)
    assert report.status == "fitted"
    assert report.figures["given_up"] in (["contrary"], [1])
    assert "Fitting cells given up" in report.page.read_text()
    assert out.exists()


@pytest.mark.slow
def test_a_fit_finds_the_least_limits_and_they_stand_beside_its_verdict(runtime, store, tmp_path):
    out = tmp_path / "a.safetensors"
    options = {"updates": 8, "controls": 1, "model": runtime, "protocol": "paper", "may_miss": 0.2}
    report = fit(SKIES, out, find_limits=0.8, **options)
    *short, enough = report.figures["rungs"]
    assert short
    assert all(rung["cells"] - rung["passed"] > 1 for rung in short)
    assert enough["passed"] >= 5
    assert enough["cells"] == report.figures["fitting"]["cells"] == 6

    chosen = load_protocol(report.page.with_name("protocol.toml"))
    assert chosen == with_norms(load_protocol("paper"), enough["norms"])
    row = next(row for row in report.figures["rows"] if row["passed"])
    outcome = runtime.certify(SKIES[row["id"] - 1], action=load_action(out), protocol=chosen)
    assert outcome.status == "certified"
    assert "laxer than standard" in report.caveats[0]
    assert verify_log(store).studies[0].protocol == chosen.name
    with pytest.raises(EvidenceError, match="is not the one given") as refused:
        verify_log(store, protocol="paper")
    assert refused.value.entry < verify_log(store).size - 3  # the fit's own, and not the run's


def test_with_no_benign_prompts_the_built_in_ones_judge_kl(runtime, cli, model, tmp_path):
    vector, file = tmp_path / "v.npy", tmp_path / "cells.jsonl"
    np.save(vector, VECTOR.directions[1])
    file.write_text(json.dumps(EASY.to_dict()))
    found = cli("check", vector, file, "--layer", 1, "--controls", 1, "--model", model, "--json")
    assert "kl" in found.json["reasons"]
    assert found.json["kl"]["prompts"] == len(JUDGING)

    cells = [EASY, replace(EASY, prompt=JUDGING[0])]
    report = fit(cells, tmp_path / "v.gguf", static=True, benign=[], controls=1, model=runtime)
    assert report.figures["kl"]["prompts"] == len(JUDGING) - 1  # its own prompt is not unrelated


def test_no_check_is_sealed_without_a_benign_prompt(runtime, monkeypatch):
    with pytest.raises(BadInput, match="every built-in benign prompt"):
        check(VECTOR, [replace(EASY, prompt=prompt) for prompt in JUDGING], model=runtime)
    monkeypatch.setattr("replaycert.protocols.check.drafting.benign_cells", lambda *_: [])
    with pytest.raises(BadInput, match="no benign prompt to measure KL on"):
        check(VECTOR, [EASY], model=runtime)


def test_benign_may_name_a_file(runtime, tmp_path):
    (tmp_path / "benign.txt").write_text("a cat\nthe sea\n")
    report = check(VECTOR, [EASY], benign=str(tmp_path / "benign.txt"), controls=1, model=runtime)
    assert report.figures["kl"]["prompts"] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"benign": "missing.txt"}, "cannot read"),
        ({"optimise": True}, "goes with --static"),
        ({"may_miss": 1}, "under 1"),
        ({"find_limits": 90}, "over 0 and at most 1"),
        ({"holdout": 0, "baseline": "be good"}, "no cell is left"),
        ({"static": True, "may_miss": 0.1}, "for an action"),
    ],
)
def test_a_recipe_that_makes_no_sense_is_refused(options, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        fit(SKIES, tmp_path / "a.safetensors", model="never read", **options)
