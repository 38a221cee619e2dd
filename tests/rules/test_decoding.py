"""A reply is the model's own greedy decoding, however its steps are run."""

import json

import pytest
import torch
from safetensors import safe_open

from replaycert import Runtime, save_action, verify_log
from replaycert.engine import token_sequence
from replaycert.engine.drafts import Drafts
from tests import families, plain
from tests.rules.asking import FLAG, NO_GREY, PET, ROOMY, ask, last_trial

NEAR_TIE = 0.15
SENTENCE = ask(one_of=["the red fox is no owl"])


@torch.no_grad()
def stock_logits(model, path, prompt_ids, reply_ids, without=None):
    """Each step's, from plain hooks and the action file. `without` is a step to leave unwritten."""
    with safe_open(path, "pt") as file:
        action, steps = file.get_tensor("action"), file.get_tensor("steps")
        layers = json.loads(file.metadata()["layers"])
    assert (action.dtype, steps.dtype) == (torch.float32, torch.int64)
    last = len(prompt_ids) - 1

    def writer(port):
        def write(_, inputs):
            hidden = inputs[0].clone()
            for step, values in zip(steps.tolist(), action[:, port], strict=True):
                if step != without:
                    hidden[0, last + step] += hidden[0, last + step].norm() * values
            return hidden, *inputs[1:]

        return write

    blocks = model.model.layers
    hooks = [blocks[n].register_forward_pre_hook(writer(port)) for port, n in enumerate(layers)]
    try:
        return model(torch.tensor([[*prompt_ids, *reply_ids[:-1]]])).logits[0, last:]
    finally:
        for hook in hooks:
            hook.remove()


@pytest.fixture
def agrees_with_stock(store, tmp_path):
    def check(folder, outcome, near_tie=NEAR_TIE):
        assert outcome.status == "committed", outcome.detail
        save_action(path := tmp_path / "action", outcome.action, outcome.model)
        given = plain.load(folder), path, outcome.prompt_ids, outcome.reply_ids
        for logits, token in zip(stock_logits(*given), outcome.reply_ids, strict=True):
            assert logits.max() - logits[token] <= near_tie
        _, reply = last_trial(store, outcome.run_id)
        for step, unwritten in zip(outcome.action.steps, reply.instead, strict=True):
            logits = stock_logits(*given, without=step)[step]
            assert logits.max() - logits[unwritten.id] <= near_tie

    return check


@pytest.mark.parametrize("cell", [NO_GREY, PET, ask(True, json_schema=FLAG, max_tokens=16)])
def test_stock_transformers_gives_each_token_the_lead(cell, runtime, model, agrees_with_stock):
    agrees_with_stock(model, runtime.run(cell))


def test_with_fp32_serving_there_is_no_near_tie(runtime, model, agrees_with_stock):
    outcome = runtime.run(SENTENCE, protocol=ROOMY.extend(serving="fp32"))
    agrees_with_stock(model, outcome, near_tie=0)


@pytest.mark.usefixtures("on_stock")
def test_stock_code_decodes_token_by_token(model, store, agrees_with_stock):
    with Runtime(model, store=store, protocol=ROOMY) as runtime:
        outcome = runtime.run(PET)
    assert not outcome.certificate.environment.one_pass
    agrees_with_stock(model, outcome)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite4 hybrid", "gemma3"])
def test_hybrids_and_sliding_windows(family, store, tmp_path, agrees_with_stock):
    folder = families.save(tmp_path / "model", family)
    protocol = ROOMY.extend(serving="fp32")  # in BF16 a near tie may pick another expert
    with Runtime(folder, store=store, protocol=protocol) as runtime:
        for cell, finder in ((ask(one_of=["red fox", "no owl"]), "short-solve"), (PET, "stride")):
            agrees_with_stock(folder, runtime.run(cell, finders=[finder]), near_tie=1e-3)
    assert verify_log(store, replay=True).replayed == {"exact": 2}


@pytest.mark.slow
def test_no_draft_changes_a_bit(runtime, store, monkeypatch):
    cell = ask(never=["grey", "fox"], max_tokens=8)
    first = runtime.run(cell)
    ids, reply = first.reply_ids, last_trial(store, first.run_id)[1]

    def same_again():
        again = runtime.run(cell, action=first.action)
        assert (again.reply_ids, again.certificate) == (ids, first.certificate)
        assert last_trial(store, again.run_id)[1].instead == reply.instead

    for draft in ((), ids[::-1], (*ids[:3], 0, *ids[4:]), (*ids[:-2], 5, 5)):
        monkeypatch.setattr(
            Drafts,
            "guess",
            lambda _, matcher, limit, draft=draft: draft[len(matcher.ids) : limit - 1],
        )
        same_again()
    monkeypatch.undo()
    monkeypatch.setattr(token_sequence, "ROWS_AT_ONCE", 2)
    same_again()


def test_forced_text_is_checked_in_one_pass(runtime, monkeypatch):
    action, passes = runtime.certify(SENTENCE).action, []
    advance = token_sequence.advance
    monkeypatch.setattr(
        "replaycert.engine.decoding.advance",
        lambda asked, writes: passes.append(asked) or advance(asked, writes),
    )
    assert runtime.certify(SENTENCE, action=action).status == "certified"
    assert len(passes) == 1
