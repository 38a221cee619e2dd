"""Certify one supplied action on each model, and compare the bits with the recorded ones.

Run `python -m tests.portable_bits` on any CPU. It exits with 1 if a digest differs. The recorded
bits belong to the portable kernels' version, so record them again only when that is raised.
"""

import argparse
import json
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch
from blake3 import blake3
from transformers import AutoModelForCausalLM

from replaycert import Action, Cell, Runtime, load_protocol
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.engine.loading.source import silence_loading
from replaycert.kernels.known_answers import sample
from replaycert.runtime import requests
from tests import tiny

RECORDED = Path(__file__).parent / "fixtures/portable-bits.json"
REAL_MODELS = {
    "gpt2": "openai-community/gpt2",
    "SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
TOKENS = {"short": 12, "long": 2000}
REAL_PROMPT = "Paris is in"
# Small, because a CPU with no fused multiply-add takes a call for each one.
SIZES = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
}
SAVED_AS = {"qwen2": torch.float16, "granite": torch.float32, "gpt2": torch.float32}
TIED = "llama", "gemma2", "gpt2"
PROTOCOL = load_protocol("default").extend(
    name="recorded", accept_unsteered=False, tiers=[{"finder": "short-solve", "budget": 2}]
)


def save_model(folder, family):
    """Its weights come from whole numbers, since torch's random normals vary by CPU."""
    tokenizer = tiny.make_tokenizer()
    smaller = {"num_key_value_heads": 1, "head_dim": 12}
    sizes = SIZES | {name: size for name, size in smaller.items() if name in tiny.FAMILIES[family]}
    config = tiny.make_config(tokenizer, family, tie_word_embeddings=family in TIED, **sizes)
    with torch.random.fork_rng(), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config)
        for seed, (name, weight) in enumerate(sorted(model.named_parameters())):
            is_gain = weight.dim() == 1 and name.endswith("weight")
            numbers = sample(*weight.shape, seed=seed) / 16
            weight.copy_(numbers + 1 if is_gain else numbers)
        words = tokenizer.convert_tokens_to_ids([f"Ġ{word}" for word in tiny.WORDS])
        model.get_output_embeddings().weight[words] *= 8
    model.to(SAVED_AS.get(family, torch.bfloat16)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_prompt(length):
    """Each word is a token, after the one that begins a text."""
    picks = (sample(TOKENS[length] - 2).abs() * 2**21).long() % len(tiny.WORDS)
    return " ".join(["Answer", *(tiny.WORDS[pick] for pick in picks)])


def digests(model, prompts, in_cohort=False):
    """One for each prompt."""
    with tempfile.TemporaryDirectory() as folder, _fixed_salt():
        store = Path(folder, "store")
        with Runtime(model, store=store, protocol=PROTOCOL) as runtime:
            cells = [_cell(runtime, prompt) for prompt in prompts]
            action = Action(sample(3, 3, runtime._source.config.hidden_size).numpy() / 2**14)
            if in_cohort:
                run_ids = _run_cohort(model, cells, action, store)
            else:
                run_ids = [runtime.certify(cell, action=action).run_id for cell in cells]
        with closing(Store(store)) as opened:
            return [_digest(StoredRun.find(opened, run_id), action) for run_id in run_ids]


def measure(families=(), lengths=tuple(TOKENS), real_models=(), in_cohort=False):
    """Each case's name and digest."""
    for family in families:
        with tempfile.TemporaryDirectory() as folder:
            found = digests(save_model(folder, family), map(tiny_prompt, lengths), in_cohort)
        yield from zip([f"tiny {family}, {length}" for length in lengths], found, strict=True)
    for name in real_models:
        [digest] = digests(REAL_MODELS[name], [REAL_PROMPT], in_cohort)
        yield f"{name}, short", digest


def recorded():
    return json.loads(RECORDED.read_text())


@contextmanager
def _fixed_salt():
    """A snapshot's digest is salted."""
    secrets, requests.secrets = requests.secrets, SimpleNamespace(token_bytes=bytes)
    try:
        yield
    finally:
        requests.secrets = secrets


def _cell(runtime, prompt):
    """The target is the model's own answer, so that every lead and the ending are measured."""
    said = runtime.unsteered(Cell(prompt=prompt, target="one"), tokens=2)
    return Cell(prompt=prompt, target=said, candidates=["no"])


def _run_cohort(model, cells, action, store):
    """A neighbour comes first, which shares the first cell's snapshots."""
    from replaycert import Cohort

    out = store.with_name("cohort")
    neighbour = msgspec.structs.replace(cells[0], target="yes")
    options = {"model": model, "store": store, "protocol": PROTOCOL, "first_proposal": action}
    Cohort([neighbour, *cells], out, **options).run()
    _, *rows = (out / "cells.jsonl").read_text().splitlines()
    return [json.loads(row)["run_id"] for row in rows]


def _digest(run, action):
    trial = run.trials[0]
    if trial.action != action.digest or not (trial.fp32.scores and trial.bf16.scores):
        raise AssertionError(f"run {run.id} did not score the supplied action")
    certificate = run.certificate(trial)
    if not certificate.environment.is_portable:
        raise AssertionError(f"the kernels are {certificate.environment.matmul}")
    environment = msgspec.structs.replace(certificate.environment, torch="", transformers="")
    numbers = trial.fp32, trial.bf16, certificate.fp32, certificate.bf16
    parts = run.subject.prompt_ids, trial.before.snapshot, numbers, environment
    return blake3(msgspec.msgpack.encode(parts)).hexdigest()[:32]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.portable_bits", description=__doc__)
    parser.add_argument("--families", nargs="*", choices=tiny.FAMILIES, default=[*tiny.FAMILIES])
    parser.add_argument("--lengths", nargs="+", choices=TOKENS, default=[*TOKENS])
    parser.add_argument("--real", nargs="*", choices=REAL_MODELS, default=[], help="real models")
    parser.add_argument("--threads", type=int, help="torch's own choice by default")
    parser.add_argument("--cohort", action="store_true", help="replay the action in a cohort")
    parser.add_argument("--record", action="store_true", help="write the digests to the fixture")
    options = parser.parse_args()
    silence_loading()
    if options.threads:
        torch.set_num_threads(options.threads)
    expected, found = recorded(), {}
    for case, digest in measure(options.families, options.lengths, options.real, options.cohort):
        found[case] = digest
        print("same   " if digest == expected.get(case) else "DIFFERS", digest, case, flush=True)
    if options.record:
        RECORDED.write_text(json.dumps(expected | found, indent=2, sort_keys=True) + "\n")
    elif not found.items() <= expected.items():
        sys.exit(1)


if __name__ == "__main__":
    main()
