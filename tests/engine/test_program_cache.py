"""A traced program is kept on disk, for that model alone."""

import shutil

import pytest
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama

from replaycert.engine import loading
from replaycert.engine.known_answers import checked_library
from replaycert.kernels import disk_cache
from replaycert.model.in_memory import MemorySource
from replaycert.model.lowering import Lowering
from replaycert.model.source import ModelSource
from tests.bits import same_bits
from tests.engine.asking import run
from tests.kernels.test_compiled_cache import DAMAGE
from tests.model.test_loading import edit_config, edit_tensors

IDS = range(100, 112)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    checked_library()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "replaycert"


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def start(folder, cache, monkeypatch):
    """Gives whether loading traced the model, what is logged of its program, and its logits."""
    trace, traced = loading.trace, []
    monkeypatch.setattr(loading, "trace", lambda *given: traced.append(1) or trace(*given))

    def load(source=None):
        traced.clear()
        engine = loading.load(source or ModelSource(str(folder)), "portable")
        logits = (run(engine, IDS, precision).logits.tobytes() for precision in ("fp32", "bf16"))
        return bool(traced), engine.software, *logits

    return load


def test_a_second_start_does_not_trace_and_gives_the_same_bits(start, model, cache):
    is_traced, *first = start()
    assert is_traced
    assert start() == start(ModelSource(model)) == (False, *first)
    assert not any(file.stat().st_mode & 0o077 for file in cache.iterdir())


def test_a_second_start_does_not_build_the_model(start, monkeypatch):
    _, *first = start()
    monkeypatch.delattr(ModelSource, "read")
    assert start() == (False, *first)


@pytest.mark.parametrize("kind", ["program", "weights", "sizes"])
@pytest.mark.parametrize("damage", ["torn", "world-writable"])
def test_a_file_that_cannot_be_trusted_is_made_again(damage, kind, start, cache):
    _, *first = start()
    [file] = cache.glob(f"{kind}-*")
    whole = file.read_bytes(), file.stat().st_mode
    DAMAGE[damage](file)
    assert [start(), start()] == [(kind == "program", *first), (False, *first)]
    assert (file.read_bytes(), file.stat().st_mode) == whole


def doubling(name):
    return lambda folder: edit_tensors(folder, lambda old: old | {name: old[name] * 2})


def swapped(tensors):
    up, gate = (f"model.layers.2.mlp.{name}_proj.weight" for name in ("up", "gate"))
    return tensors | {up: tensors[gate], gate: tensors[up]}


CHANGES = {
    "a setting": lambda folder: edit_config(folder, rms_norm_eps=0.1),
    "an activation": lambda folder: edit_config(folder, hidden_act="relu"),
    "a constant of the program": doubling("model.layers.2.input_layernorm.weight"),
    "two matrices that change places": lambda folder: edit_tensors(folder, swapped),
    "a matrix": doubling("model.layers.2.mlp.up_proj.weight"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_traced_again(change, start, folder, model):
    first = start()
    CHANGES[change](folder)
    changed = start()
    assert changed[0]
    assert changed[2] != first[2]
    assert start(ModelSource(model)) == (False, *first[1:])


def test_a_config_that_changes_before_the_weights_are_read_gets_no_stale_program(start, folder):
    found_before = ModelSource(str(folder))
    edit_config(folder, rms_norm_eps=0.1)
    old, new = start(found_before), start()
    assert new[0]
    assert new[2] != old[2]


def doubled(module, _, output):
    return 2 * output if isinstance(module, nn.Embedding) else None


@pytest.mark.parametrize(
    ("owner", "name", "patched"),
    [
        (modeling_llama.LlamaMLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x))),
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
        (SiLUActivation, "forward", lambda _, x: x.relu()),
        (nn.Linear, "forward", lambda linear, x: 2 * nn.functional.linear(x, linear.weight)),
        (nn.modules.module, "_global_forward_hooks", {0: doubled}),
    ],
    ids=["a method", "a function", "an activation", "torch's module", "a hook on every module"],
)
def test_patched_code_neither_takes_nor_leaves_the_stock_program(owner, name, patched, start):
    def start_patched():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, patched)
            return start()

    before, stock, after = start_patched(), start(), start_patched()
    assert before[2] == after[2] != stock[2]
    assert start() == (False, *stock[1:])


def test_another_version_of_a_library_traces_again(start, monkeypatch):
    start()
    monkeypatch.setattr(loading, "SOFTWARE", "transformers 99.0")
    assert start()[0]


def test_another_release_reads_none_of_its_files(start, cache, monkeypatch):
    start()
    monkeypatch.setattr(disk_cache, "sources_in", lambda _: "other code")
    start()
    assert [len([*cache.glob(f"{kind}-*")]) for kind in ("program", "weights", "sizes")] == [2] * 3


def test_a_model_in_memory_has_no_part_in_it(start, model, cache):
    loaded = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    in_memory = start(MemorySource(*loaded, None, "cpu"))
    assert not any(cache.glob("program-*"))
    assert start() == in_memory == start(MemorySource(*loaded, None, "cpu"))


def test_a_program_that_disagrees_with_a_plain_pass_is_not_kept(model, cache, monkeypatch):
    monkeypatch.setattr(Lowering, "_mean", Lowering._sum)
    with pytest.warns(RuntimeWarning, match="does not agree with a plain pass"):
        engine = loading.load(ModelSource(model))
    assert not any(cache.glob("program-*"))
    assert same_bits(
        run(engine, IDS).logits, run(loading.load(ModelSource(model), "stock"), IDS).logits
    )
