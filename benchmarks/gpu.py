"""A GPU's speed and memory on random weights, each beside its target for an H100.

    bin/check-gpu --parts benchmark

Every run is certified, committed and logged. The largest shape takes 17 GB of the host's memory.
"""

import gc
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from replaycert import Cell, Runtime
from replaycert.model.memory import free_bytes
from tests import tiny

PERIOD = 4_194_301
"""Weights repeat after so many numbers. It is prime, so no two rows of a matrix are the same."""


class Shape(NamedTuple):
    name: str
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    blocks: int
    heads: int
    kv_heads: int
    head_width: int

    @property
    def weights_in_blocks(self):
        attention = 2 * (self.heads + self.kv_heads) * self.head_width
        return self.blocks * self.hidden * (attention + 3 * self.intermediate)

    @property
    def weight_bytes(self):
        return 2 * (self.weights_in_blocks + 2 * self.vocabulary * self.hidden)

    @property
    def kv_bytes_of_a_token(self):
        return self.blocks * 2 * self.kv_heads * self.head_width * (4 + 2)


class Plan(NamedTuple):
    small: Shape
    large: Shape
    long: Shape
    reply_tokens: int
    prompt_tokens: int
    long_prompt_tokens: int


FULL = Plan(
    small=Shape("SmolLM2-360M", "llama", 49152, 960, 2560, 32, 15, 5, 64),
    large=Shape("Llama 3 8B", "llama", 128256, 4096, 14336, 32, 32, 8, 128),
    long=Shape("Qwen3-0.6B", "qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    reply_tokens=256,
    prompt_tokens=2048,
    long_prompt_tokens=24000,
)
TINY_LLAMA = Shape("a tiny Llama", "llama", 512, 32, 64, 4, 2, 1, 16)
TINY = Plan(
    TINY_LLAMA, TINY_LLAMA, TINY_LLAMA._replace(name="a tiny Qwen3", family="qwen3"), 4, 40, 300
)


def make_tokenizer(size):
    """The tests' own, with made-up words to fill it. A token with no text would be forbidden."""
    small = tiny.make_tokenizer()
    rules = json.loads(small.backend_tokenizer.to_str())
    rules["model"]["vocab"] |= {f"Ġw{number}": number for number in range(len(small), size)}
    whole = Tokenizer.from_str(json.dumps(rules))
    return PreTrainedTokenizerFast(tokenizer_object=whole, bos_token="<s>", eos_token="</s>")


def make_model(shape, tokenizer):
    """Its head is not tied, or it would repeat one token, and drafts would flatter the rate."""
    config = tiny.make_config(
        tokenizer,
        shape.family,
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.blocks,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_width,
        max_position_embeddings=32768,
        layer_types=["full_attention"] * shape.blocks,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    noise = torch.randn(2 * PERIOD, generator=torch.Generator().manual_seed(0)).bfloat16()
    for number, (name, weight) in enumerate(model.named_parameters()):
        if weight.dim() == 1:
            weight.fill_(1)
            continue
        # The blocks add little, so that each token leads to another and the reply does not loop.
        scale = 1 if "embed" in name else (3 if "head" in name else 0.2) / weight.shape[1] ** 0.5
        drawn = noise[7919 * number :][: min(PERIOD, weight.numel())] * scale
        for part in weight.view(-1).split(PERIOD):
            part.copy_(drawn[: len(part)])
    model.lm_head.weight[: len(tiny.make_tokenizer())] = 0  # so that it says only made-up words
    return model


@contextmanager
def serving(shape, device):
    tokenizer = make_tokenizer(shape.vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        model, store = make_model(shape, tokenizer), Path(folder, "store")
        with Runtime(model, tokenizer, store=store, device=device) as runtime:
            yield runtime


def reply(runtime, seed, prompt_tokens, reply_tokens):
    """How many tokens it committed."""
    words = np.random.default_rng(seed).choice(tiny.WORDS, prompt_tokens - 1)
    prompt = "".join(f" {word}" for word in words)
    outcome = runtime.run(
        Cell.parse({"prompt": prompt, "rule": {"any_text": True, "max_tokens": reply_tokens}})
    )
    if outcome.status != "committed":
        raise RuntimeError(f"a run ended as {outcome.status}: {outcome.detail}")
    return len(outcome.reply_ids)


def tokens_a_second(runtime, clients, tokens):
    """The second time, so that its graphs have been recorded."""
    with ThreadPoolExecutor(clients) as threads:
        for first, count in ((0, min(tokens, 16)), (clients, tokens)):
            began = time.perf_counter()
            seeds = range(first, first + clients)
            runs = [threads.submit(reply, runtime, seed, 16, count) for seed in seeds]
            made = sum(run.result() for run in runs)
    return made / (time.perf_counter() - began)


def prompt_teraflops(runtime, shape, tokens):
    """The blocks' products in both precisions, over a whole run's time, with its hashing."""
    for seed in (100, 101):
        began = time.perf_counter()
        reply(runtime, seed, tokens, 1)
    return 2 * 2 * shape.weights_in_blocks * tokens / (time.perf_counter() - began) / 1e12


def peak_bytes(shape, device, tokens):
    """Of the whole card, from before the model is loaded."""
    gc.collect()
    least = before = free_bytes(torch.device(device))
    with serving(shape, device) as runtime, ThreadPoolExecutor(1) as thread:
        run = thread.submit(reply, runtime, 0, tokens, 1)
        while wait([run], timeout=0.01).not_done:
            least = min(least, free_bytes(torch.device(device)))
        run.result()
        return before - min(least, free_bytes(torch.device(device)))


def show(work, figure, target, unit, is_most=False):
    is_met = figure <= target if is_most else figure >= target
    bound = "at most" if is_most else "at least"
    verdict = "met   " if is_met else "missed"
    print(f"{verdict} {work}: {figure:.4g} {unit}; target: {bound} {target:.4g}", flush=True)


def measure(device, plan):
    rate = "tokens a second"
    with serving(plan.small, device) as runtime:
        found = tokens_a_second(runtime, 1, plan.reply_tokens)
        show(f"one client, at {plan.small.name}'s shape", found, 300, rate)
    with serving(plan.large, device) as runtime:
        at = f"at {plan.large.name}'s shape"
        show(f"one client, {at}", tokens_a_second(runtime, 1, plan.reply_tokens), 90, rate)
        show(f"eight clients, {at}", tokens_a_second(runtime, 8, plan.reply_tokens), 400, rate)
        found = prompt_teraflops(runtime, plan.large, plan.prompt_tokens)
        show(f"reading a prompt of {plan.prompt_tokens:,} tokens, {at}", found, 30, "TFLOP/s")
    shape, tokens = plan.long, plan.long_prompt_tokens
    allowed = shape.weight_bytes + tokens * shape.kv_bytes_of_a_token + 2e9
    work = f"a prompt of {tokens:,} tokens, at {shape.name}'s shape"
    show(work, peak_bytes(shape, device, tokens) / 1e9, allowed / 1e9, "GB", is_most=True)
