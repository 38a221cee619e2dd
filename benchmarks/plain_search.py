"""The search as a capable user would write it, with hooks or through nnsight.

The prompt is cached, each candidate has a row, and projected Adam runs on both precisions from zero
until the gates first hold. The unsteered scores and `exact_zero` are taken once for a context.
Without BF16 instructions stock BF16 is so slow that it would flatter us, so there both are FP32.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from replaycert.abi.limits import Limits
from replaycert.abi.projection import project

RATE, BUDGET, MARGIN, EFFECT, SOFTNESS = 0.004, 388, 0.2, 0.02, 0.25


def steered(hidden, writes):
    """[rows, 3 phases, hidden], by one port's [3 phases, hidden]"""
    return hidden + (hidden.float().norm(dim=-1, keepdim=True) * writes).to(hidden.dtype)


class Hooks:
    def __init__(self, name, has_bf16):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.models = [
            AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval().requires_grad_(False)
            for dtype in (torch.float32, torch.bfloat16 if has_bf16 else torch.float32)
        ]
        self.config = self.models[0].config
        self.layers = [self.config.num_hidden_layers * quarter // 4 for quarter in (1, 2, 3)]

    def logits(self, precision, ids, cache, action):
        model = self.models[precision]
        handles = [
            model.model.layers[layer].register_forward_pre_hook(
                lambda _, inputs, port=port: (steered(inputs[0], action[:, port]), *inputs[1:])
            )
            for port, layer in enumerate(self.layers if action is not None else ())
        ]
        try:
            return model(input_ids=ids, cache=cache).logits
        finally:
            for handle in handles:
                handle.remove()


class Nnsight(Hooks):
    def __init__(self, name, has_bf16):
        from nnsight import NNsight

        super().__init__(name, has_bf16)
        self.wrapped = [NNsight(model) for model in self.models]

    def logits(self, precision, ids, cache, action):
        model = self.wrapped[precision]
        with model.trace(input_ids=ids, cache=cache):
            for port, layer in enumerate(self.layers if action is not None else ()):
                block = model.model.layers[layer]
                block.input = steered(block.input, action[:, port])
            logits = model.output.logits.save()
        return logits  # noqa: RET504 (nnsight runs the block by itself, and cannot return from it)


class Context:
    """One prompt and its list of three-token candidates."""

    @torch.no_grad()
    def __init__(self, backend, prompt, candidates):
        self.backend, self.candidates = backend, candidates
        ids = backend.tokenizer(prompt).input_ids
        joined = backend.tokenizer([f"{prompt} {candidate}" for candidate in candidates]).input_ids
        self.rows = torch.tensor(joined)[:, len(ids) - 1 :]
        caches = (model(torch.tensor([ids[:-1]]), logits_to_keep=1) for model in backend.models)
        self.pasts = [[kv[:2] for kv in output.cache] for output in caches]
        self.zero = torch.zeros(3, 3, backend.config.hidden_size)
        self.unsteered = [self.scores(precision, None) for precision in (0, 1)]
        if not all(torch.equal(self.scores(p, self.zero), self.unsteered[p]) for p in (0, 1)):
            raise RuntimeError("exact_zero")

    def scores(self, precision, action, order=slice(None)):
        rows = self.rows[order]
        past = [[part.expand(len(rows), -1, -1, -1) for part in kv] for kv in self.pasts[precision]]
        logits = self.backend.logits(precision, rows[:, :-1], DynamicCache(past), action)
        return logits.float().log_softmax(-1).gather(-1, rows[:, 1:, None]).mean((1, 2))

    def slacks(self, precision, scores, target):
        rivals, effects = torch.arange(len(scores)) != target, scores - self.unsteered[precision]
        margins = scores[target] - scores[rivals] - MARGIN
        return torch.cat([margins, effects[target] - effects[rivals] - EFFECT])

    def search(self, answer):
        """The witness's energy and the updates that it took."""
        target, action = self.candidates.index(answer), self.zero.clone().requires_grad_()
        optimiser = torch.optim.Adam([action], lr=RATE)
        for update in range(BUDGET + 1):
            scores = [self.scores(precision, action) for precision in (0, 1)]
            slacks = torch.cat([self.slacks(p, scores[p], target) for p in (0, 1)])
            if slacks.min() >= 0:
                self.replay(action.detach(), scores)
                return float(action.detach().square().sum()), update
            optimiser.zero_grad()
            torch.logsumexp(-slacks / SOFTNESS, 0).backward()
            optimiser.step()
            action.data.copy_(torch.from_numpy(project(action.detach().numpy(), Limits())))
        return None, BUDGET

    @torch.no_grad()
    def replay(self, action, scores):
        """The search's last scores stand as the certificate, so only these are left to do."""
        order = torch.arange(len(self.rows)).roll(1)
        if not torch.allclose(self.scores(0, action, order), scores[0][order], rtol=0, atol=1e-5):
            raise RuntimeError("permutation")
        if not all(torch.equal(self.scores(p, action), scores[p]) for p in (0, 1)):
            raise RuntimeError("final_replay")
