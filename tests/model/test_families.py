"""Families are admitted by measurement. Every prompt here is longer than any sliding window."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.llama import modeling_llama

from replaycert import Action, BadInput, Cell, Runtime, explain, load_protocol, verify_log
from replaycert.engine.loading import load
from replaycert.model.kernel_choice import kernels_of
from replaycert.model.source import ModelSource
from tests import families, plain, tiny
from tests.cells import HASTY, UNREACHABLE
from tests.raw_bits import load_afresh

CELL = Cell(
    prompt="the old sky is a big red sea of the new moon is",
    target="green cat",
    candidates=["grey", "green dog fox", "red owl"],
)
ACTION = Action(np.random.default_rng(0).normal(size=(3, 3, tiny.HIDDEN)) * 0.0025, (1, 2, 3))
ROOMY = load_protocol("default").extend(
    limits=dict.fromkeys(("write", "prompt_energy", "answer_energy", "energy", "cohort_energy"), 1),
    answer_must_end=False,
    accept_unsteered=False,
    tiers=[{"finder": "short-solve", "budget": 24}],
)


pytestmark = pytest.mark.filterwarnings("ignore:.*cannot run on the portable kernels")


def assert_agrees(runtime, stock):
    outcome = runtime.certify(CELL, action=ACTION)
    expected = plain.scores(stock, outcome.prompt_ids, outcome.candidate_ids, ACTION)
    assert outcome.certificate.fp32.scores == pytest.approx(expected, abs=1e-4)
    assert outcome.certificate.fp32.unsteered != pytest.approx(expected, abs=1e-3)
    assert outcome.certificate.bf16.scores == pytest.approx(expected, abs=0.5)
    return outcome


@pytest.mark.parametrize("name", families.ALL)
def test_a_family_runs_and_agrees_with_the_plain_scorer(name, tmp_path):
    folder = families.save(tmp_path / "model", name)
    with Runtime(folder) as runtime:
        outcome = assert_agrees(runtime, plain.load(folder))
    assert ModelSource(folder).is_as_stored
    assert kernels_of(outcome.certificate.environment) == families.ALL[name][2]


@pytest.mark.slow
@pytest.mark.usefixtures("on_stock")
@pytest.mark.parametrize("name", ["mistral with layer types", "gemma4", "phi3", "qwen3.5"])
def test_stock_kernels_agree_too(name, tmp_path):
    folder = families.save(tmp_path / "model", name)
    with Runtime(folder) as runtime:
        assert_agrees(runtime, plain.load(folder))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "qwen3 moe", "qwen3.5", "granite4 hybrid", "bloom"])
def test_a_search_commits_what_the_stock_model_says(name, tmp_path, store):
    folder = families.save(tmp_path / "model", name)
    with Runtime(folder, protocol=ROOMY) as runtime:
        outcome = runtime.run(CELL, more=2)
    assert (outcome.status, outcome.tier) == ("committed", 1)
    target = list(outcome.candidate_ids[0])
    assert plain.greedy(plain.load(folder), outcome.prompt_ids, 2, outcome.action) == target
    assert verify_log(store, replay=True).replayed == {"exact": 1}


WRAPPED = {
    "gemma3": ("gemma3_text", tiny.ATTENTION | {"sliding_window": 8}),
    "gemma4": families.ALL["gemma4"][:2],
    "mistral3": ("mistral", {}),
}


@pytest.mark.filterwarnings("error:.*cannot run on the portable kernels")
@pytest.mark.parametrize("is_said", [False, True], ids=["no image token", "an image token"])
@pytest.mark.parametrize("wrapper", WRAPPED)
def test_the_text_model_of_a_multimodal_wrapper_runs(wrapper, is_said, tmp_path):
    kind, settings = WRAPPED[wrapper]
    folder = tiny.save_model(tmp_path / "model", kind, **settings | {"pad_token_id": 2})
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(
        wrapper,
        text_config=AutoConfig.from_pretrained(folder).to_dict(),
        vision_config=tower | {"num_hidden_layers": 4, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
    )
    if is_said:
        config.image_token_id = tiny.make_tokenizer().convert_tokens_to_ids("Ġmoon")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    stock = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    del stock.model.vision_tower  # so that the plain scorer finds the text's blocks
    with Runtime(folder) as runtime:
        assert assert_agrees(runtime, stock).certificate.environment.is_portable


def test_latent_attention_whose_keys_are_filled_in_parts_is_portable(model_of):
    widths = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
    ranks = {"kv_lora_rank": 16, "q_lora_rank": 16}
    dense = {"first_k_dense_replace": 4, "num_key_value_heads": 4}
    folder = model_of("deepseek_v3", **widths, **ranks, **dense)
    with Runtime(folder) as runtime:
        assert assert_agrees(runtime, plain.load(folder)).certificate.environment.is_portable


def test_longrope_runs_only_as_far_as_it_stays_the_same_model(tmp_path):
    with Runtime(families.save(tmp_path / "model", "phi3 with longrope")) as runtime:
        assert runtime.certify(CELL, action=ACTION).certificate.environment.is_portable
        with pytest.raises(BadInput, match="64 positions"):
            runtime.certify(Cell(prompt="the" + " sky" * 70, target="red"))


def test_a_model_that_ignores_given_positions_runs_on_stock(model, monkeypatch):
    rotary = modeling_llama.LlamaModel.forward
    monkeypatch.setattr(
        modeling_llama.LlamaModel,
        "forward",
        lambda self, position_ids=None, **rest: rotary(self, **rest),
    )
    with Runtime(model) as runtime:
        assert not assert_agrees(runtime, plain.load(model)).certificate.environment.is_portable


@pytest.mark.usefixtures("on_stock")
def test_a_model_whose_cache_is_wrong_is_refused_by_name(model, monkeypatch):
    attend = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(
        modeling_llama.LlamaAttention,
        "forward",
        lambda self, hidden_states, cache=None, **rest: attend(
            self, hidden_states * (1 if cache is None else 1.01), cache=cache, **rest
        ),
    )
    with pytest.raises(BadInput, match=r"do not agree with a plain one.*'llama'"):
        load(ModelSource(model))


def test_a_model_that_sees_ahead_is_refused(model_of):
    with pytest.raises(BadInput, match="do not agree with a plain one"):
        load(ModelSource(model_of(is_causal=False)))


def test_pure_mamba_is_refused_by_name(model_of):
    with pytest.raises(BadInput, match="its family is 'mamba'"):
        load(ModelSource(model_of("mamba", intermediate_size=2 * tiny.HIDDEN)))


def test_the_window_is_as_it_was_after_the_measurement(model_of):
    folder = model_of("mistral")
    stated = json.loads(Path(folder, "config.json").read_text())["sliding_window"]
    for model in load(ModelSource(folder), "stock").backend.models.values():
        assert model.config.sliding_window == stated
    for tapes in load_afresh(folder).backend.tapes.values():
        assert tapes.plain.windows == [stated]


def test_a_table_of_positions_that_ends_inside_the_window_is_not_traced(model_of):
    source = ModelSource(model_of("gpt2", max_position_embeddings=41))
    source.tokens.window = 42  # as for a family whose config states it under another name
    with pytest.raises(BadInput, match="cannot be given the last of its 42 positions"):
        load(source, "portable")


@pytest.mark.slow
@pytest.mark.usefixtures("one_arbitrary_target")
def test_a_study_takes_a_hybrids_updates_apart(tmp_path):
    with Runtime(families.save(tmp_path / "model", "qwen3.5"), protocol=ROOMY) as runtime:
        run_id = runtime.certify(CELL).run_id
    assert explain(run_id, others=["grey"], controls=1).status == "measured"


@pytest.mark.slow
def test_a_study_that_needs_a_site_which_a_family_lacks_says_so(tmp_path):
    with Runtime(families.save(tmp_path / "model", "bloom"), protocol=ROOMY) as runtime:
        run_id = runtime.certify(CELL).run_id
    with pytest.raises(BadInput, match=r"needs the attention update .* 'bloom'"):
        explain(run_id, controls=1)


def test_an_abstention_says_when_bf16_is_too_coarse(model_of, runtime):
    assert "coarse" not in runtime.run(UNREACHABLE, protocol=HASTY).detail
    with Runtime(model_of("granite", logits_scaling=0.02)) as loud:
        outcome = loud.run(UNREACHABLE, protocol=HASTY)
    assert outcome.status == "abstained"
    assert "BF16 is too coarse for this model" in outcome.detail
