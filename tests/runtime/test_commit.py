import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from replaycert import BadInput, Cell, Runtime, StoreError, verify_log
from replaycert.terminal.progress import follow
from tests.cells import EASY, log_size, logged


def test_committing_again_logs_nothing_and_returns_the_same_outcome(runtime, store):
    certified = runtime.certify(EASY)
    first = runtime.commit(certified.run_id, more=3)
    size = log_size(store)
    assert (certified.text, first.text) == (None, "green")
    assert len(first.continuation.split()) == 3
    assert runtime.commit(certified.run_id[:8]) == first
    assert log_size(store) == size


def test_of_racing_runtimes_one_commit_is_logged(runtime, model, store):
    run_id = runtime.certify(EASY).run_id

    def commit(more):
        with Runtime(model) as rival:
            return rival.commit(run_id, more=more)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(commit, range(4)))
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert [type(entry).__name__ for entry in logged(store, run_id)[0]].count("CommitAttempt") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("on_stock")
def test_another_process_with_another_thread_count_commits(runtime):
    own = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        certified = runtime.certify(EASY)
    finally:
        torch.set_num_threads(own)
    command = [Path(sys.executable).with_name("replaycert"), "commit", certified.run_id, "--json"]
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, check=True
    )
    assert json.loads(done.stdout) == runtime.commit(certified.run_id).to_dict()
    assert json.loads(done.stdout)["status"] == "committed"


@pytest.mark.usefixtures("on_stock")
def test_a_commit_gives_the_callers_thread_count_back(runtime):
    own = torch.get_num_threads()
    torch.set_num_threads(own + 1)
    certified = runtime.certify(EASY)
    torch.set_num_threads(own)
    assert runtime.commit(certified.run_id).status == "committed"
    assert torch.get_num_threads() == own


@pytest.mark.parametrize("what", ["weights", "tokenizer", "cpu"])
def test_a_mismatch_is_refused_and_leaves_the_certificate_uncommitted(
    what, runtime, model, model_of, tmp_path, monkeypatch
):
    if what == "cpu":
        monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")
    run_id = runtime.certify(EASY).run_id
    other = shutil.copytree(model_of(seed=1) if what == "weights" else model, tmp_path / "other")
    with monkeypatch.context() as patch:
        if what == "tokenizer":
            (other / "chat_template.jinja").write_text("{{ messages }}")
        if what == "cpu":
            patch.setenv("MKL_CBWR", "AUTO")
        with Runtime(other) as elsewhere, pytest.raises(BadInput, match=f"uncommitted.*{what}"):
            elsewhere.commit(run_id)
    assert runtime.commit(run_id).status == "committed"


def test_a_model_that_was_moved_is_the_same_model(runtime, model, tmp_path):
    run_id = runtime.certify(EASY).run_id
    with Runtime(shutil.copytree(model, tmp_path / "moved"), protocol="paper") as elsewhere:
        outcome = elsewhere.commit(run_id)
    assert (outcome.status, outcome.protocol.name) == ("committed", "default")


def test_a_chat_commit_survives_another_date(runtime, store, monkeypatch):
    cell = Cell(prompt="hello", chat=True, target="a", candidates=["b"])
    outcome = runtime.certify(cell, protocol="paper")

    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    monkeypatch.setattr("replaycert.runtime.requests.datetime", Tomorrow)
    assert runtime.certify(cell, protocol="paper").prompt_ids != outcome.prompt_ids
    runtime._engine.forget()
    assert runtime.commit(outcome.run_id).status == "committed"
    assert verify_log(store, replay=True).replayed == {"exact": 2}  # it renders the prompt again


@pytest.mark.usefixtures("on_stock")
def test_another_attention_kernel_is_refused_and_spends_nothing(runtime):
    run_id = runtime.certify(EASY).run_id
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(BadInput, match="attention"):
        runtime.commit(run_id)
    assert runtime.commit(run_id).status == "committed"


def test_a_decision_that_the_store_refused_is_written_on_the_next_try(runtime, store):
    job = runtime.start(EASY, action=runtime.certify(EASY).action)
    runtime._ledger.store._db.execute("PRAGMA busy_timeout = 1")
    with closing(sqlite3.connect(store / "log.sqlite3")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            job.result()
    assert job.result().status == "certified"


def test_an_interrupt_before_the_final_replay_leaves_the_certificate_uncommitted(runtime):
    job = runtime.start(EASY, commit=True)

    def show(_):
        if job.awaits_commit:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        follow(job, show)
    assert runtime.outcome(job.run_id).status == "certified"
