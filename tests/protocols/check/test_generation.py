"""`generate` on many prompts, greedy and sampled."""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from replaycert import BadInput, Cell, Runtime, Vector, generate, read_cells, save_intervention
from replaycert.runtime.sizing import RUNS_TOGETHER
from tests import tiny

VECTOR = Vector({1: np.random.default_rng(0).normal(0, 0.3, tiny.HIDDEN)})
OPENING = " ".join(tiny.WORDS)  # longer than a block of the KV cache
PROMPTS = ["the sky is", "a cat", f"{OPENING} sky is", f"{OPENING} sea is", "the sky is"]
HOT = {"temperature": 5.0, "max_tokens": 6}


@pytest.fixture
def passes(runtime, monkeypatch):
    """Of each pass, how many sequences it ran and the size of the KV cache."""
    backend, seen = runtime._engine.backend, []
    run = backend.run

    def watched(shares, threads):
        seen.append((len(shares), backend.cache_bytes()))
        run(shares, threads)

    monkeypatch.setattr(backend, "run", watched)
    return seen


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_a_reply_is_the_same_alone_or_in_a_batch(kernels, model, store, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_MATMUL", kernels)
    with Runtime(model, store=store) as runtime:
        for options in ({"max_tokens": 6}, HOT | {"seed": 3, "top_k": 20, "top_p": 0.9}):
            alone = [generate(VECTOR, prompt, model=runtime, **options) for prompt in PROMPTS]
            assert generate(VECTOR, PROMPTS, model=runtime, **options) == alone
            assert len(set(alone)) > 1


def test_prompts_share_passes_and_only_a_batch_of_them_holds_memory(runtime, passes):
    prompts = [" ".join(words) for words in product(tiny.WORDS[:16], repeat=2)]
    generate(VECTOR, prompts[0], max_tokens=3, model=runtime)
    alone = max(size for _, size in passes)
    # Each has the same snapshot, so that the prefix cache does not grow.
    assert len(generate(VECTOR, prompts[:16] * 16, max_tokens=3, model=runtime)) == 256
    assert 1 < max(count for count, _ in passes) <= RUNS_TOGETHER
    assert max(size for _, size in passes) <= (RUNS_TOGETHER + 1) * alone


def test_a_full_kv_cache_changes_no_reply(runtime):
    expected = generate(VECTOR, PROMPTS, seed=1, model=runtime, **HOT)
    runtime._engine.scheduler.capacity = 1
    assert generate(VECTOR, PROMPTS, seed=1, model=runtime, **HOT) == expected


def test_an_interrupt_stops_the_rest_of_the_batch(runtime, passes):
    def interrupt(index, text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(VECTOR, ["a cat"] * 5000, max_tokens=2, model=runtime, on_reply=interrupt)
    assert sum(count for count, _ in passes) < 5000


def test_samples_follow_the_steered_models_own_chances(runtime):
    logits = runtime.read("the sky is", action=VECTOR, precision="bf16").logits[-1]
    weights = np.exp(np.sort(logits)[::-1][:3] / 2)
    options = {"temperature": np.float32(2), "top_k": 3, "max_tokens": 1, "model": runtime}
    counts = Counter(generate(VECTOR, ["the sky is"] * 300, **options))
    shares = [count / 300 for _, count in counts.most_common()]
    assert shares == pytest.approx(weights / weights.sum(), abs=0.15)  # five standard errors


def test_a_seed_decides_a_sample_and_a_narrow_cut_leaves_the_greedy_reply(runtime):
    def reply(**options):
        return generate(VECTOR, "the sky is", model=runtime, **HOT | options)

    assert reply(seed=1) == reply(seed=1) != reply(seed=2)
    assert reply(top_k=1, seed=1) == reply(top_p=1e-6, seed=1) == reply(temperature=0)


def test_messages_are_one_prompt_and_a_list_of_anything_else_is_many(runtime, tmp_path):
    def reply(prompt, **options):
        return generate(VECTOR, prompt, max_tokens=3, model=runtime, **options)

    messages, one = [{"role": "user", "content": "a cat"}], reply("a cat", chat=True)
    (tmp_path / "a.txt").write_text("a cat\n")
    assert reply(messages) == reply(Cell(prompt="a cat", target="b", chat=True)) == one
    assert reply([messages, "a cat"], chat=True) == [one, one]
    assert reply(np.array(["a cat"]), chat=True) == [one]
    assert reply(read_cells(tmp_path / "a.txt", prompts_only=True), chat=True) == [one]
    assert reply([]) == []


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (["a", ""], {}, "prompt 2"),
        (["a", 7], {}, "prompt 2: a prompt is text"),
        (Path("a.txt"), {}, "read the file first"),
        ("a", {"seed": 1}, "go with a temperature"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"temperature": 1, "top_p": 0}, "top_p"),
    ],
)
def test_a_mistake_is_told_before_any_reply(runtime, passes, prompt, options, cause):
    with pytest.raises(BadInput, match=cause):
        generate(VECTOR, prompt, model=runtime, **options)
    assert passes == []


def test_the_command_takes_repeated_prompts_or_a_file(runtime, model, cli, tmp_path):
    save_intervention(tmp_path / "v.gguf", VECTOR)
    (file := tmp_path / "a.csv").write_text("id,ask\n1,the sky is\n2,a cat\n")
    first, second = generate(VECTOR, PROMPTS[:2], seed=4, top_k=9, model=runtime, **HOT)
    command = "generate", tmp_path / "v.gguf", "--model", model, "--max-tokens", 6
    sampled = *command, "--temperature", 5, "--seed", 4, "--top-k", 9
    printed = cli(*sampled, "--prompt", "the sky is", "--prompt", "a cat").out
    assert printed == f"> the sky is\n{first}\n\n> a cat\n{second}\n"
    assert json.loads(cli(*sampled, "--prompts", f"{file}:ask", "--json").out) == {
        "replies": [{"prompt": "the sky is", "text": first}, {"prompt": "a cat", "text": second}],
        "certified": False,
    }
    assert "either --prompt or --prompts" in cli(*command).err
    assert "go with a temperature" in cli(*command, "--prompt", "a", "--seed", 1).err
