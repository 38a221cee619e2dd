"""A request that is too large, or runs out of memory, harms nothing else."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace

from replaycert import (
    BadInput,
    Cell,
    Cohort,
    Runtime,
    Unavailable,
    Vector,
    check,
    load_protocol,
    verify_log,
)
from replaycert.engine import state
from replaycert.engine.executor import Executor
from replaycert.engine.portable import PortableBackend
from replaycert.engine.row_tables import ForwardTables
from replaycert.model import memory
from replaycert.model.text.answers import answer_ids, ids_of_answers
from replaycert.model.text.vocabulary import Vocabulary
from replaycert.runtime import run
from tests import tiny
from tests.cells import EASY, GIVEN, UNREACHABLE, log_size
from tests.rules.asking import NO_GREY

LONG = Cell(prompt="a", target=" ".join(["cat"] * 590))
OTHER = replace(EASY, prompt="the old sky is")


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


def starve(patch, prompt_tokens, how=exhaust_memory):
    """Every pass after a prompt of so many tokens runs out of memory."""
    honest = state.State.run

    def starved(own, *arguments, **keywords):
        if len(own.prompt_ids) == prompt_tokens:
            how()
        return honest(own, *arguments, **keywords)

    patch.setattr(state.State, "run", starved)


@pytest.mark.parametrize("how", [exhaust_memory, exhaust_a_gpu])
@pytest.mark.parametrize("cell", [EASY, NO_GREY], ids=["target", "rule"])
def test_running_out_of_memory_is_an_abstention(cell, how, runtime, store):
    tokens = len(runtime.certify(GIVEN).prompt_ids)
    with pytest.MonkeyPatch.context() as patch:
        starve(patch, tokens, how)
        outcome = runtime.run(cell)
    assert (outcome.status, outcome.reason) == ("abstained", "memory")
    assert runtime.run(EASY).status == "committed"
    assert verify_log(store).status == "verified"


def test_in_a_commit_it_spends_nothing(runtime):
    certified = runtime.certify(EASY)
    with pytest.MonkeyPatch.context() as patch:
        starve(patch, len(certified.prompt_ids))
        with pytest.raises(Unavailable, match=r"not enough memory.*uncommitted"):
            runtime.commit(certified.run_id)
    assert runtime.commit(certified.run_id).text == "green"


def test_in_a_shared_pass_it_ends_only_the_run_that_cannot_go_alone(runtime, tmp_path, monkeypatch):
    honest, tokens = PortableBackend.run, len(runtime.certify(OTHER).prompt_ids)

    def starved(backend, shares, threads):
        asked = [work.rows for work, _ in shares if isinstance(work, ForwardTables)]
        if any(rows.differentiable and len(rows.after) == tokens - 1 for rows in asked):
            exhaust_memory()
        honest(backend, shares, threads)

    monkeypatch.setattr(PortableBackend, "run", starved)
    summary = Cohort([EASY, OTHER], tmp_path / "out", model=runtime).run()
    assert (summary.status, summary.committed, summary.abstained) == ("fail", 1, 1)


@pytest.fixture
def wide(model_of):
    """A long answer takes it over 128 MiB."""
    return model_of(vocab_size=16384)


def test_what_cannot_fit_is_refused_before_it_is_logged_or_sealed(
    wide, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "most_bytes", lambda device: 150 * 2**20)
    with Runtime(wide) as runtime:
        with pytest.raises(BadInput, match=r"cannot fit in memory.*answers of 590"):
            runtime.run(LONG)
        with pytest.raises(BadInput, match="row 2: it cannot fit"):
            Cohort([EASY, LONG], tmp_path / "out", model=runtime).run()
    assert log_size(store) == 0


def test_what_cannot_fit_now_abstains_before_it_takes_any(wide, monkeypatch):
    monkeypatch.setattr(run, "free_bytes", lambda device: 2**20)
    monkeypatch.delattr(state.State, "snapshots")
    with Runtime(wide) as runtime:
        assert runtime.run(LONG).reason == "memory"


def test_many_candidates_do_not_each_tokenise_the_prompt(runtime, monkeypatch):
    tokens = runtime._source.tokens
    prompt = tokens.prompt(" ".join(tiny.WORDS * 12), "2026-01-01")
    answers = [f"{first} {second}!" for first in tiny.WORDS for second in tiny.WORDS[:10]]
    expected = tuple(answer_ids(tokens._vocabulary, prompt, answer) for answer in answers)
    honest, sizes = Vocabulary.encode, []
    monkeypatch.setattr(
        Vocabulary, "encode", lambda own, text: sizes.append(len(text)) or honest(own, text)
    )
    assert ids_of_answers(tokens._vocabulary, prompt, answers) == expected
    assert len([size for size in sizes if size >= len(prompt.text)]) == 1

    monkeypatch.setattr("replaycert.model.text.answers._tail", lambda *_: None)
    with pytest.raises(BadInput, match="tokenised again"):
        ids_of_answers(tokens._vocabulary, prompt, answers * 20)


def test_a_cohorts_cell_abstains_at_its_deadline(model, cli, tmp_path):
    (cells := tmp_path / "cells.jsonl").write_text(json.dumps(UNREACHABLE.to_dict()))
    flags = "--model", model, "--out", tmp_path / "out", "--deadline", "0.01"
    assert cli("cohort", "run", cells, *flags).code == 3
    assert json.loads((tmp_path / "out/cells.jsonl").read_text())["reason"] == "deadline"


def test_an_interrupted_cohort_is_never_sealed_again_in_another_store(model, store, tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    def cohort(store):
        return Cohort([GIVEN, EASY], tmp_path / "out", model=model, store=store)

    with pytest.raises(KeyboardInterrupt):
        cohort(store).run(on_progress=interrupt)
    for repeat in (Cohort.run, Cohort.seal):
        with pytest.raises(BadInput, match=f"is in the store {store}"):
            repeat(cohort(tmp_path / "second"))
    assert not (tmp_path / "second").exists()
    shutil.move(store, tmp_path / "moved")
    with pytest.raises(BadInput, match="does not hold it"):
        cohort(store).run()
    assert cohort(tmp_path / "moved").run().committed == 2


def test_deleting_a_studys_lock_file_lets_no_second_process_run_it(model, store, tmp_path):
    def second(done, total):
        shutil.rmtree(store / "owners", ignore_errors=True)
        with pytest.raises(BadInput, match="another process is running"):
            Cohort([GIVEN], tmp_path / "out", model=model).seal()

    assert Cohort([GIVEN], tmp_path / "out", model=model).run(on_progress=second).committed == 1


def test_a_ray_client_address_is_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match="Ray Client does not stream"):
        Cohort([EASY], tmp_path / "out").run(ray="ray://127.0.0.1:1")


@pytest.mark.parametrize("study", ["check", "seal"])
def test_a_lax_protocol_is_marked_though_no_run_uses_it(study, runtime, store, cli, tmp_path):
    lax = load_protocol("default").extend(name="strict", limits={"write": 1000})
    if study == "check":
        check(Vector({1: [0.01] * 256}), [EASY], model=runtime, protocol=lax, controls=1)
    else:
        Cohort([EASY], tmp_path / "out", model=runtime, protocol=lax).seal()
    [found] = verify_log(store).protocols
    assert (found.runs, found.studies, found.laxer) == (0, 1, ("limits.write is 1000, not 0.05",))
    assert "limits.write is 1000" in cli("verify", store).out


def test_a_commit_that_runs_out_of_memory_leaves_only_its_own_cell_to_do(runtime, tmp_path):
    honest = Executor.repeat

    def repeat(executor, *arguments):
        if executor.subject.target == EASY.target:
            exhaust_memory()
        return honest(executor, *arguments)

    cohort = Cohort([EASY, GIVEN], tmp_path / "out", model=runtime)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "repeat", repeat)
        summary = cohort.run()
    assert (summary.committed, summary.missing, cohort.run().committed) == (1, 1, 2)
