"""Compare each family's raw keys, values and logits with the bits of the portable arithmetic.

Run `python -m tests.raw_bits` on any CPU. It exits with 1 if a digest differs. The fixture was
recorded by release 0.2, holds nothing of any record's layout, and never changes.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from blake3 import blake3
from transformers import AutoModelForCausalLM

from replaycert.engine.known_gpu_answers import checked_gpu
from replaycert.engine.loading import load
from replaycert.engine.rows import Context, Rows, Site, Write
from replaycert.kernels.cpu.library import library
from replaycert.kernels.records import SLOTS
from replaycert.kernels.tape import numbers_in_block
from replaycert.model.source import ModelSource, silence_loading
from tests import families, tiny

RECORDED = Path(__file__).parent / "fixtures/raw-bits.json"
REAL_MODELS = {
    "gpt2": "openai-community/gpt2",
    "SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
}
FAMILIES = {name: (name, {}) for name in tiny.FAMILIES} | {
    name: (kind, settings)
    for name, (kind, settings, way) in families.ALL.items()
    if way == families.PORTABLE
}
TOKENS = {"short": 12, "middling": 60, "long": 2000}
# Small, because a CPU with no fused multiply-add takes a call for each one.
SMALL = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}
SAVED_AS = {"qwen2": torch.float16, "granite": torch.float32, "gpt2": torch.float32}
TIED = "llama", "gemma2", "gemma3", "gpt2"
WRITTEN_ROWS = 3


def numbers(*shape, seed):
    """From -4 to 4. They come from whole numbers, since torch's random normals vary by CPU."""
    counter = np.arange(np.prod(shape), dtype=np.int64) + 7919 * seed
    mixed = (counter * 48271 + 12345) % 2147483647
    mixed = mixed * mixed % 16777213
    return torch.from_numpy((mixed - 2**23).astype(np.float32).reshape(shape) / 2**21)


def save_model(folder, name):
    tokenizer = tiny.make_tokenizer()
    kind, settings = FAMILIES[name]
    if name in tiny.FAMILIES:
        smaller = {"num_key_value_heads": 1, "head_dim": 12}
        settings = SMALL | {key: smaller[key] for key in smaller if key in tiny.FAMILIES[name]}
    config = tiny.make_config(tokenizer, kind, tie_word_embeddings=name in TIED, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config)
        for seed, (path, weight) in enumerate(sorted(model.named_parameters())):
            is_gain = weight.dim() == 1 and path.endswith("weight")
            values = numbers(*weight.shape, seed=seed) / 16
            weight.copy_(values + 1 if is_gain else values)
    model.to(SAVED_AS.get(name, torch.bfloat16)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run(engine, precision, ids, writes):
    """Each block's keys and values as [heads, tokens, width], and the logits of every token.

    `writes` are relative, to the input of a block at the last tokens: {block: [rows, hidden]}.
    """
    rows = range(len(ids) - WRITTEN_ROWS, len(ids))
    written = [Write(Site(block), rows, values.numpy()) for block, values in writes.items()]
    [done] = engine.client().run(Rows(Context(precision), ids, writes=written, keeps=True))
    return *keys_and_values(engine, done.context), [done.logits]


def keys_and_values(engine, context):
    blocks, _, slots = context.cache
    memory = np.stack([block.read() for block in blocks])
    if context.precision == "bf16":
        memory = memory.view(np.uint16).astype(np.uint32) << 16
    memory, start, keys, values = memory.view(np.float32), 0, [], []
    for cache in engine.backend.tapes[context.precision].plain.program.caches:
        middle = start + cache.heads * cache.key_width * SLOTS
        stop = start + numbers_in_block(cache)
        own = memory[:, start:middle].reshape(len(blocks), cache.heads, -1, SLOTS)
        keys.append(own[slots // SLOTS, :, :, slots % SLOTS].swapaxes(0, 1))
        own = memory[:, middle:stop].reshape(len(blocks), cache.heads, SLOTS, -1)
        values.append(own[slots // SLOTS, :, slots % SLOTS, : cache.value_width].swapaxes(0, 1))
        start = stop
    return keys, values


def load_afresh(model, device="cpu"):
    """A program from the disk cache would hold constants that another CPU computed."""
    library()  # the compiled kernels may come from there
    if device != "cpu":
        checked_gpu(torch.device(device).index or 0)
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, XDG_CACHE_HOME=empty):
        return load(ModelSource(str(model), device=device), "portable")


def digests(model, lengths, device):
    """The name and the digest of each part."""
    engine = load_afresh(model, device)
    depth, hidden = engine.identity.depth, engine.identity.hidden
    blocks = depth // 4, depth // 2, depth - 1
    writes = {block: numbers(WRITTEN_ROWS, hidden, seed=block) / 2**10 for block in blocks}
    for length in lengths:
        picks = (numbers(TOKENS[length], seed=1).abs() * 2**21).long()
        ids = (picks % engine.tokens.vocabulary).tolist()
        for precision in ("fp32", "bf16"):
            parts = run(engine, precision, ids, writes)
            for part, tensors in zip(("keys", "values", "logits"), parts, strict=True):
                yield f"{length}, {precision} {part}", _digest(tensors)
    engine.close()


def measure(names=(), real_models=(), lengths=tuple(TOKENS), device="cpu"):
    """Each case's name and digest. Only the smallest models take the long prompt."""
    for name in names:
        fitting = [each for each in lengths if each != "long" or name in tiny.FAMILIES]
        with tempfile.TemporaryDirectory() as folder:
            for part, digest in digests(save_model(folder, name), fitting, device):
                yield f"tiny {name}, {part}", digest
    for name in real_models:
        for part, digest in digests(REAL_MODELS[name], ["short"], device):
            yield f"{name}, {part}", digest


def recorded():
    return json.loads(RECORDED.read_text())


def _digest(tensors):
    contents = blake3()
    for tensor in tensors:
        contents.update(torch.as_tensor(tensor).float().contiguous().numpy().tobytes())
    return contents.hexdigest()[:32]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.raw_bits", description=__doc__)
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=[*FAMILIES])
    parser.add_argument("--lengths", nargs="+", choices=TOKENS, default=[*TOKENS])
    parser.add_argument("--real", nargs="*", choices=REAL_MODELS, default=[], help="real models")
    parser.add_argument("--threads", type=int, help="torch's own choice by default")
    options = parser.parse_args()
    silence_loading()
    if options.threads:
        torch.set_num_threads(options.threads)
    expected, is_same = recorded(), True
    for case, digest in measure(options.families, options.real, options.lengths):
        is_same = is_same and digest == expected[case]
        print("same   " if digest == expected[case] else "DIFFERS", digest, case, flush=True)
    sys.exit(0 if is_same else 1)


if __name__ == "__main__":
    main()
