"""The oracle: a stock model, no cache, no tree, one row a candidate. It shares no code with us."""

import functools

import torch
from transformers import AutoModelForCausalLM


@functools.lru_cache(maxsize=2)
def load(folder, dtype=torch.float32, attention="eager"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)


@torch.no_grad()
def logits(model, prompt_ids, answer_ids, action=None, phases=3, subject=None):
    """The logits that predict each token of the answer, and then the one after it."""
    blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    last = len(prompt_ids) - 1

    def write(port, _, inputs):
        hidden = inputs[0].clone()
        tokens = {"subject": [subject], "last": [last], "answer": [last + 1, last + 2]}
        written = [at for each in action.positions or ("last", "answer") for at in tokens[each]]
        for phase, at in enumerate(written):
            if at >= last + min(phases, len(answer_ids)):
                break
            row = hidden[0, at]
            row += (row.float().norm() * torch.tensor(action.values[phase, port])).to(row.dtype)
        return hidden, *inputs[1:]

    hooks = [
        blocks[layer].register_forward_pre_hook(functools.partial(write, port))
        for port, layer in enumerate(action.layers if action else ())
    ]
    try:
        return model(torch.tensor([[*prompt_ids, *answer_ids]]), use_cache=False).logits[0, last:]
    finally:
        for hook in hooks:
            hook.remove()


def scores(model, prompt_ids, candidate_ids, action=None, subject=None):
    return [
        logits(model, prompt_ids, ids, action, subject=subject)
        .log_softmax(-1)[range(len(ids)), ids]
        .mean()
        .item()
        for ids in map(list, candidate_ids)
    ]


def greedy(model, prompt_ids, count, action=None, phases=3):
    ids = []
    for _ in range(count):
        ids.append(int(logits(model, prompt_ids, [*ids, 0], action, phases)[-2].argmax()))
    return ids
