from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from replaycert import BadInput, study_offset, verify_log
from replaycert.model.architecture import ResidualUpdates
from tests import plain, tiny

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
@pytest.mark.plots
def test_an_offset_that_makes_the_model_compute_is_traced_to_its_mlp(plan, cli, store):
    done = cli("study", "offset", plan(), "--json")
    assert done.code == 0, done.err
    correct = done.json["offsets"]["next"]["correct"]
    assert correct == {"bare": 0, "steered": 8, "natural": 8, "direct": 0, "output_bias": 0}
    assert (done.json["verdict"], done.json["standing"]) == ("supported", [])
    assert done.json["rejected"] == ["direct", "output_bias", "random", "position", "prefix other"]
    assert [name for name, kept in done.json["frozen"].items() if not kept] == [
        "mlp.2",
        "every mlp",
        "everything",
    ]
    prediction = done.json["prediction"]
    assert (prediction["live"], prediction["correct"], prediction["holds"]) == (["mlp.2"], 4, True)
    assert verify_log(store).studies[0].reasons == ("supported",)


def test_a_planted_output_push_is_explained_by_the_direct_path(plan, cli):
    done = cli("study", "offset", plan(prefixes={"p": "push "}, cases=dict.fromkeys("cdef", "a")))
    assert done.code == 3, done.err
    assert "the gain is explained by the direct path" in done.out


@pytest.mark.slow
def test_a_control_prefix_that_works_as_well_narrows_the_verdict(plan):
    report = study_offset(plan(prefixes={"a": "successor ", "b": "successor-letters16 "}))
    assert (report.figures["verdict"], report.figures["standing"]) == ("narrowed", ["prefix b"])


def test_without_a_control_prefix_the_content_is_not_shown_to_matter(plan, store):
    report = study_offset(plan(prefixes={"a": "successor "}))
    assert (report.reasons, report.figures["standing"]) == (("narrowed",), [])
    assert [study.replayed for study in verify_log(store, replay=True).studies] == ["exact"]


def test_a_prefix_with_no_effect_has_nothing_explained_or_predicted(plan):
    report = study_offset(plan(prefixes={"a": "abstract "}, cases={"a": "b"}))
    assert (report.status, report.reasons) == ("fail", ("no_effect",))
    assert not report.figures.keys() & {"explained_by", "prediction"}


def test_hooks_that_miss_an_update_make_the_study_invalid(plan, model_of, on_stock, monkeypatch):
    unscaled = ResidualUpdates("self_attn", "mlp", 1.0)
    monkeypatch.setattr("replaycert.model.architecture._BlockTrace.updates", lambda *_: unscaled)
    words = {"prefixes": {"a": "a cat "}, "cases": {"sky": "blue"}}
    report = study_offset(plan(model=model_of("granite"), **words))
    assert (report.status, report.reasons) == ("invalid", ("accounting",))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_freezing_everything_is_the_direct_path(family, model_of, plan):
    folder, prefix = model_of(family), "the old cat is red "
    words = {"template": "a {} is", "fit": ["sea"], "cases": {"sky": "blue"}}
    figures = study_offset(plan(model=folder, bos=True, prefixes={"p": prefix}, **words)).figures
    assert figures["accounting"]["direct_path"] < 1e-4
    assert figures["accounting"]["residual"] < 1e-5

    stock, tokenizer = plain.load(folder), AutoTokenizer.from_pretrained(folder)
    blocks = next(m for m in stock.modules() if isinstance(m, torch.nn.ModuleList))

    @torch.no_grad()
    def run(text, offset=0):
        """Block 1's input at the last token, and the logits with `offset` added at the very end."""
        ids, seen = torch.tensor([tokenizer.encode(text)]), []
        with (
            blocks[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1])),
            blocks[-1].register_forward_hook(lambda _, __, output: output + offset),
        ):
            logits = stock(ids).logits[0, -1]
        return seen[0], logits

    offset = run(f"{prefix}a sea is")[0] - run("a sea is")[0]
    logits, blue = run("a sky is", offset)[1], tokenizer.encode(" blue")[-1]
    lead = logits[blue] - logits[torch.arange(len(logits)) != blue].max()
    assert figures["offsets"]["p"]["norm"] == pytest.approx(float(offset.norm()), rel=1e-4)
    assert figures["leads"][0]["direct"] == pytest.approx(float(lead), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fit": ["1", "c"]}, "'c' is shared between `fit` and `cases`"),
        ({"prefixes": {"a": "push ", "b": "push push "}}, "equal token length.*a 1, b 2"),
        ({"layer": 4}, "below the model's 4 blocks"),
        ({"template": "="}, "no {}"),
        ({"bos": True}, "no BOS token"),
        ({"freeze": {"early": ["mlp.0"]}}, "'mlp.0' is not one of"),
    ],
)
def test_a_bad_plan_is_refused_before_it_is_sealed(changes, cause, plan, store):
    with pytest.raises(BadInput, match=cause):
        study_offset(plan(**changes))
    assert not store.exists()


@pytest.mark.slow
@pytest.mark.real_model
def test_the_published_result_on_gpt2():
    figures = study_offset(EXAMPLES / "capitals.toml").figures
    example, position = figures["offsets"]["example"], figures["position"]
    assert example["norm"] == pytest.approx(56.8, abs=0.05)
    published = {"bare": 0, "steered": 9, "natural": 10, "direct": 0, "output_bias": 3}
    assert example["correct"] == published
    assert position["correct"]["steered"] == 0
