"""`Runtime.read`, against the stock model with plain hooks, and against certificates."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

from replaycert import Action, BadInput, Cell, Runtime, Vector, load_protocol
from replaycert.engine.state import State
from replaycert.runtime import sizing
from tests import plain
from tests.cells import EASY, PROMPT, log_size
from tests.rules.asking import NO_GREY, ROOMY
from tests.tiny import HIDDEN

LONG = "the old sky is grey and the small sky is green and " * 3 + PROMPT
NOISE = np.random.default_rng(0).normal(size=(3, 3, HIDDEN))
ACTION = Action(0.02 * NOISE, (0, 1, 3))
VECTOR = Vector({0: 0.1 * NOISE[0, 0], 3: 0.1 * NOISE[0, 1]})


@torch.no_grad()
def hooked(folder, ids, steering):
    model, hidden = plain.load(folder), {}
    blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))

    def before(number, _, inputs):
        state = inputs[0].clone()
        if isinstance(steering, Action) and number in steering.layers:
            write = torch.tensor(steering.values[0, steering.layers.index(number)])
            state[0, -1] += state[0, -1].norm() * write
        hidden[number] = state[0].numpy()
        return state, *inputs[1:]

    def after(number, _, __, output):
        if isinstance(steering, Vector) and number in steering.directions:
            output = output + torch.tensor(steering.directions[number])
        hidden["final"] = output[0].numpy()
        return output

    with ExitStack() as hooks:
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(before, number)))
            hooks.enter_context(block.register_forward_hook(partial(after, number)))
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy(), hidden


def bits(read):
    return read.logits.tobytes(), {block: each.tobytes() for block, each in read.hidden.items()}


@pytest.mark.parametrize("kernels", ["portable", "stock"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_it_agrees_with_plain_hooks(model_of, monkeypatch, family, kernels):
    if kernels == "stock":
        monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    with Runtime(model_of(family)) as runtime:
        for steering in (None, ACTION, VECTOR):
            read = runtime.read(LONG, np.arange(4), steering)
            logits, hidden = hooked(model_of(family), read.ids, steering)
            assert read.logits.dtype == read.hidden[3].dtype == np.float32
            np.testing.assert_allclose(read.logits, logits, atol=2e-4)
            for block in range(4):
                np.testing.assert_allclose(read.hidden[block], hidden[block], atol=2e-4)
            np.testing.assert_allclose(read.final, hidden["final"], atol=2e-4)
            for rows in (1, 3, 10_000):
                kept = runtime.read(LONG, 2, steering, logits_to_keep=rows)
                np.testing.assert_allclose(kept.logits, logits[-rows:], atol=2e-4)
                assert kept.hidden[2].tobytes() == read.hidden[2].tobytes()
    assert "".join(read.tokens).endswith(LONG)


@pytest.mark.parametrize("kernels", ["portable", "stock"])
def test_its_last_row_is_what_a_certificate_rests_on(runtime, monkeypatch, kernels):
    if kernels == "stock":
        monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    action, run, seen = runtime.certify(EASY).action, State.run, set()

    def watched(state, *rows):
        results = run(state, *rows)
        seen.update(each.logits[0].tobytes() for each in results)
        return results

    monkeypatch.setattr(State, "run", watched)
    assert runtime.certify(EASY, action=action).status == "certified"
    last = {
        runtime.read(EASY, action=action, precision=precision).logits[-1].tobytes()
        for precision in ("fp32", "bf16")
    }
    assert len(last) == 2
    assert last <= seen
    assert runtime.read(EASY, action=ACTION).logits[-1].tobytes() not in seen


def test_its_bits_do_not_depend_on_threads_neighbours_or_the_cache(runtime):
    read = partial(runtime.read, LONG, range(4), ACTION)
    alone, own = bits(read()), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert bits(read()) == alone
    finally:
        torch.set_num_threads(own)
    with ThreadPoolExecutor(4) as threads:
        other = threads.submit(runtime.certify, Cell(prompt=LONG, target="grey"), deadline=0.3)
        assert all(each == alone for each in threads.map(lambda _: bits(read()), range(6)))
        other.result()
    assert runtime._engine.prefixes.size
    assert bits(read()) == alone


def test_it_leaves_no_trace(runtime, store):
    runtime.run(NO_GREY, protocol=ROOMY)
    runtime._engine.forget()
    size, first = log_size(store), runtime.read(PROMPT, [1])
    expected = bits(first)
    first.logits[:] = first.hidden[1][:] = 0
    runtime.read(PROMPT, [1], VECTOR)
    assert (log_size(store), runtime._engine.prefixes.size) == (size, 0)
    assert bits(runtime.read(PROMPT, [1])) == expected


def test_it_takes_any_cell_and_any_action(runtime):
    chat = runtime.read({"messages": [{"role": "user", "content": PROMPT}]})
    assert chat.ids == runtime.read(Cell(prompt=PROMPT, chat=True)).ids != runtime.read(EASY).ids
    assert chat.hidden == {}
    expected = bits(runtime.read(PROMPT, action=ACTION))
    protocol = load_protocol("default").extend(layers=ACTION.layers)
    assert bits(runtime.read(PROMPT, action=Action(ACTION.values), protocol=protocol)) == expected
    at_once, later = (Action(ACTION.values[:1], ACTION.layers, [step]) for step in (0, 1))
    assert bits(runtime.read(NO_GREY, action=at_once)) == expected
    assert bits(runtime.read(NO_GREY, action=later)) == bits(runtime.read(PROMPT)) != expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cell": " "}, "empty"),
        ({"cell": "sky " * 700}, "too long"),
        *(({"blocks": b}, "blocks are 0 to 3") for b in ([4], [-1], [1.0], "1", [True], None)),
        ({"blocks": range(10**12)}, "blocks are 0 to 3"),
        ({"blocks": "all"}, "'all' is not one"),
        ({"cell": ["the sky", "the sea"]}, "one prompt"),
        ({"precision": "fp16"}, "a precision"),
        ({"logits_to_keep": -1}, "logits_to_keep"),
        ({"action": NOISE}, "`Action` or a `Vector`"),
        ({"action": Action(NOISE[..., :5])}, "shape"),
        ({"action": Action(NOISE * np.nan)}, "NaN"),
        ({"action": Action(NOISE, (1, 2, 4))}, "do not fit .* 0 to 3"),
        ({"action": Vector({4: NOISE[0, 0]})}, "blocks are 0 to 3"),
        ({"action": Vector({1: [1.0]})}, "width"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_loaded(runtime, given, message):
    with pytest.raises(BadInput, match=message):
        runtime.read(**{"cell": PROMPT} | given)
    assert runtime._loaded is None


def test_a_prompt_may_come_from_an_array(runtime):
    assert runtime.read(np.array([PROMPT])[0]).ids == runtime.read(PROMPT).ids


def test_a_read_that_is_too_large_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(sizing, "MAX_READ_BYTES", 4 * (HIDDEN * len(runtime.read(LONG).ids) + 5000))
    with pytest.raises(BadInput, match=r"the limit is .* `logits_to_keep`"):
        runtime.read(LONG)
    assert len(runtime.read(LONG, logits_to_keep=1).logits) == 1
    monkeypatch.setattr(sizing, "SMALL_SEARCH_BYTES", 0)
    monkeypatch.setattr(type(runtime._source), "most_spare_bytes", 1000)
    with pytest.raises(BadInput, match="cannot fit in memory"):
        runtime.read(PROMPT)
