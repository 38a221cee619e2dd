import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from replaycert import BadInput, EvidenceError, explain, study_offset, verify_log
from replaycert.engine.families import FAMILIES
from replaycert.protocols.offset.plan_file import load_offset_settings
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
from tests import plain, tiny
from tests.cells import EASY, GIVEN, UNREACHABLE

EXAMPLES = Path(__file__).parents[2] / "examples"
NEXT_LETTER = dict(zip("abcdefgh", "bcdefghi", strict=True))


@pytest.fixture
def plan(tmp_path, wired_model):
    def write(**changes):
        settings = {
            "model": wired_model,
            "layer": 1,
            "bos": False,
            "template": "design design {} =",
            "fit": ["1", "2", "3"],
            "cases": NEXT_LETTER,
            "prefixes": {"next": "successor ", "other": "abstract "},
        } | changes
        lines = (f"{k} = {json.dumps(v, separators=(',', '='))}" for k, v in settings.items())
        (path := tmp_path / "plan.toml").write_text("\n".join(lines))
        return path

    return write


def test_an_offset_that_makes_the_model_compute_is_traced_to_its_mlp(plan, cli, store):
    done = cli("study", "offset", plan(), "--json")
    correct = done.json["offsets"]["next"]["correct"]
    assert correct == {"bare": 0, "steered": 8, "natural": 8, "direct": 0, "output_bias": 0}
    assert (done.code, done.json["verdict"], done.json["standing"]) == (0, "supported", [])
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
    assert done.code == 3
    assert "the gain is explained by the direct path" in done.out


def test_a_control_prefix_that_works_as_well_narrows_the_verdict(plan):
    report = study_offset(plan(prefixes={"a": "successor ", "b": "successor-letters16 "}))
    assert (report.figures["verdict"], report.figures["standing"]) == ("narrowed", ["prefix b"])


def test_without_a_control_prefix_the_content_is_not_shown_to_matter(plan):
    report = study_offset(plan(prefixes={"a": "successor "}))
    assert (report.reasons, report.figures["standing"]) == (("narrowed",), [])


def test_hooks_that_miss_an_update_make_the_study_invalid(plan, model_of, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", FAMILIES["granite"]._replace(update_scale=None))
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


def test_inputs_with_conflicting_answers_are_left_out(plan, public_data):
    pairs = public_data / "function_vectors/next_item.json"
    settings, left_out = load_offset_settings(plan(pairs=str(pairs), cases={}))
    rows = json.loads(pairs.read_text())
    conflicts = {a["input"] for a in rows for b in rows if a["input"] == b["input"] and a != b}
    assert len(left_out) == sum(row["input"] in conflicts for row in rows) > 0
    assert settings.cases.keys() == {row["input"] for row in rows} - conflicts - {"1", "2", "3"}


@pytest.mark.real_model
def test_the_published_result_on_gpt2():
    figures = study_offset(EXAMPLES / "capitals.toml").figures
    example, position = figures["offsets"]["example"], figures["position"]
    assert example["norm"] == pytest.approx(56.8, abs=0.05)
    assert [*example["correct"].values(), position["correct"]["steered"]] == [0, 9, 10, 0, 3, 0]


def test_explain_takes_a_certified_action_apart(runtime, cli, store, ledger):
    outcome = runtime.run(EASY)
    found = cli("explain", outcome.run_id[:8], "--other", "blue", "--json").json
    judged = outcome.certificate.fp32
    assert found["leads"]["steered"] == pytest.approx(min(judged.margin, *judged.leads), abs=1e-4)
    assert found["leads"]["bare"] < 0
    assert found["leads"]["direct"] == found["frozen"]["everything"]
    first, *later = found["write_shares"]
    assert sum(first) > 0.3
    assert later == [pytest.approx([0] * 3, abs=1e-4)] * 2  # the answer is one token
    assert (found["targets"], len(found["least_energies"])) == (["green", "blue"], 2)
    assert 0 < found["least_energies"][0] <= outcome.action.energy
    assert "Frozen updates" in cli("explain", outcome.run_id).out
    assert [each.status for each in verify_log(store, protocol="default").studies] == ["pass"] * 2

    real = SealedStudy(ledger.store, found["study_id"])
    SealedStudy.seal(ledger, "f" * 32, replace(real.plan, run_id="0" * 32), real.cells())
    with pytest.raises(EvidenceError, match="its run did not certify"):
        verify_log(store)


@pytest.mark.parametrize(("cell", "cause"), [(GIVEN, "no steering"), (UNREACHABLE, "abstained")])
def test_a_run_with_no_action_cannot_be_explained(cell, cause, runtime):
    with pytest.raises(BadInput, match=cause):
        explain(runtime.certify(cell, finders=["short-solve"]).run_id)
