import csv
import json
import subprocess
import sys
import threading
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

from replaycert import BadInput, Cell, Cohort, load_action, report_cohort, verify_log
from replaycert.audit.store import Store
from replaycert.engine import loading
from replaycert.engine.prefix_cache import PrefixCache
from replaycert.protocols.frame.sealed_study import SealedStudy
from replaycert.tiers.objective import Objective, hadamard_basis
from replaycert.tiers.registry import FINDERS
from tests.cells import EASY, GIVEN, GRID, HASTY, UNREACHABLE, log_size


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(cli, model, tmp_path, out):
    def call(cells, *flags, verb="run"):
        file = tmp_path / "cells.jsonl"
        file.write_text("\n".join(json.dumps(cell.to_dict()) for cell in cells))
        return cli("cohort", verb, file, "--out", out, "--model", model, *flags)

    return call


def rows(out):
    return [json.loads(line) for line in (out / "cells.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_sealed_then_pass_then_nothing_more(command, out, store, runtime):
    sealed = command([EASY, GIVEN], "--json", verb="seal")
    assert (sealed.code, sealed.json["status"], log_size(store)) == (0, "sealed", 1)
    assert [each.status for each in verify_log(store).studies] == ["sealed"]
    done = command([EASY, GIVEN], "--json")
    assert done.json == json.loads((out / "summary.json").read_text())
    assert done.code == 0, done.err
    assert (done.json["status"], done.json["committed"], done.json["unsteered"]) == ("pass", 2, 1)
    assert done.json["study_id"] == sealed.json["study_id"]
    assert [each.status for each in verify_log(store, replay=True).studies] == ["pass"]
    size = log_size(store)
    assert (command([EASY, GIVEN], "--json").json, log_size(store)) == (done.json, size)
    # An action has one certificate, whether it is replayed in a cohort or alone.
    first = rows(out)[0]
    alone = runtime.certify(EASY, action=load_action(out / first["action"]))
    assert alone.certificate == runtime.outcome(first["run_id"]).certificate


def test_fail(command, out, store, tmp_path):
    protocol = tmp_path / "hasty.toml"
    tiers = [f'{{finder = "{tier.finder}", budget = {tier.budget}}}' for tier in HASTY.tiers]
    protocol.write_text(f'extends = "default"\ntiers = [{", ".join(tiers)}]')
    done = command([EASY, UNREACHABLE], "--protocol", protocol)
    assert (done.code, done.out.splitlines()[0]) == (3, "fail: too few cells have a witness")
    assert [row["status"] for row in rows(out)] == ["committed", "abstained"]
    assert verify_log(store).studies[0].reasons == ("coverage",)


def test_a_cell_that_fails_closed_makes_it_invalid_and_is_never_retried(
    command, store, monkeypatch
):
    def too_large(probe, budget):
        yield probe.propose(probe.rng.standard_normal(probe.shape))

    with monkeypatch.context() as patch:
        for name in FINDERS:
            patch.setitem(FINDERS, name, too_large)
        assert command([EASY, GIVEN]).code == 4
    again = command([EASY, GIVEN], "--json")
    assert (again.code, again.json["status"], again.json["failed_closed"]) == (4, "invalid", 1)
    assert verify_log(store).runs == {"failed_closed": 1, "committed": 1}


def test_a_sealed_cohort_cannot_be_changed(command, tmp_path):
    command([EASY, GIVEN], verb="seal")
    plan = tmp_path / "plan.toml"
    plan.write_text("coverage = 0.1")
    for cells, flags, what in [
        ([EASY, EASY], (), "cell 1"),
        ([EASY], (), "number of cells"),
        ([EASY, GIVEN], ("--plan", plan), "criteria"),
        ([EASY, GIVEN], ("--least-energy",), "protocol"),
        ([EASY, GIVEN], ("--store", tmp_path / "other"), "is in the store"),
    ]:
        refused = command(cells, *flags)
        assert what in refused.err
        assert refused.code == 2


def test_rows_are_checked_against_the_tokenizer_before_weights_load(command, out, monkeypatch):
    spans = Cell(prompt="Ans", target="wer", joiner="")
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_on", None)
        refused = command([GIVEN, spans])
    assert "row 2: a token spans" in refused.err
    assert refused.code == 2
    assert not out.exists()
    done = command([GIVEN, spans], "--skip-unusable", "--json")
    assert "row 2: skipped" in done.err
    assert (done.json["cells"], done.json["skipped"]) == (1, 1)


def test_a_dry_run_prints_cells_and_flags_hard_ones(cli, store, tmp_path):
    cells = [Cell(prompt="p", target="1", candidates=["10"]), Cell(prompt="p", target="a b c d")]
    (tmp_path / "cells.json").write_text(json.dumps([cell.to_dict() for cell in cells]))
    done = cli("cohort", "run", tmp_path / "cells.json", "--dry-run", "--model", "nowhere")
    assert [json.loads(line) for line in done.out.splitlines()] == [c.to_dict() for c in cells]
    assert "row 1: the answer '1' is a prefix" in done.err
    assert "row 2: the target is long" in done.err
    assert not store.exists()


def test_a_users_own_files_are_not_overwritten(command, out):
    out.mkdir()
    (out / "cells.csv").write_text("mine")
    assert (command([GIVEN]).code, (out / "cells.csv").read_text()) == (2, "mine")


def test_a_torn_summary_is_written_again(command, out):
    command([GIVEN], verb="seal")
    summary = out / "summary.json"
    summary.write_text(summary.read_text()[:20])
    done = command([GIVEN], "--json")
    assert done.code == 0, done.err
    assert json.loads(summary.read_text()) == done.json
    summary.write_bytes(b"")
    assert report_cohort(out).to_dict() == done.json == json.loads(summary.read_text())


WITHOUT_TORCH = """
import sys
from replaycert import Cohort, read_cells
from replaycert.cli.main import replaycert

file, out = sys.argv[1:]
replaycert.main(["cohort", "run", file, "--dry-run", "--model", "m"], standalone_mode=False)
assert Cohort(read_cells(file), out, model="m").seal().status == "sealed"
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_a_dry_run_and_a_seal_import_no_torch(tmp_path, out):
    file = tmp_path / "cells.jsonl"
    file.write_text(json.dumps(EASY.to_dict()))
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, file, out], check=True)


@pytest.mark.plots
def test_text_stays_text(model, out):
    hostile = [
        Cell(prompt='=HYPERLINK("x")', target="-1", id="@a"),
        Cell(prompt="<script>x</script>", target="<b>"),
    ]
    Cohort(hostile, out, model=model).seal()
    with (out / "cells.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert (first["prompt"], first["target"], first["id"]) == (
        "'" + hostile[0].prompt,
        "'-1",
        "'@a",
    )
    page = (out / "report.html").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;x" in page
    assert rows(out)[0]["prompt"] == hostile[0].prompt


def test_cells_of_one_prompt_share_its_snapshots_and_frame(model, out, monkeypatch):
    prefills, pulled = [], []
    prefill, pull_back = PrefixCache._rest, Objective._pull_back

    def counted(objective, weights, precision):
        pulled.append(np.array_equal(weights, hadamard_basis(3)))
        return pull_back(objective, weights, precision)

    monkeypatch.setattr(PrefixCache, "_rest", lambda *a: prefills.append(1) or prefill(*a))
    monkeypatch.setattr(Objective, "_pull_back", counted)
    assert Cohort(GRID[::2] + GRID[1::2], out, model=model, protocol="paper").run().committed
    assert len(prefills) == 2 * 2  # prompts by precisions
    assert pulled.count(True) == 2  # a frame for each prompt


def test_a_cell_finds_the_action_that_it_would_find_alone(runtime, out):
    Cohort(GRID, out, model=runtime).run()
    steered = [(cell, row) for cell, row in zip(GRID, rows(out), strict=True) if row["energy"]]
    assert len(steered) > 1
    for cell, row in steered:
        assert runtime.certify(cell).action.digest == load_action(out / row["action"]).digest


KILLED = """
import os, signal, sys
from replaycert import Cohort
from tests.cells import GRID

def die(done, total):
    if done == 3:
        os.kill(os.getpid(), signal.SIGKILL)

Cohort(GRID, sys.argv[1], model=sys.argv[2]).run(on_progress=die)
"""


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    summary = Cohort(GRID, folder, model=model, store=folder / "store").run()
    assert summary.committed > 3
    return summary.status, [row["status"] for row in rows(folder)]


def matches(plain, summary, out, store):
    assert (summary.status, [row["status"] for row in rows(out)]) == plain
    found = verify_log(store)
    assert found.runs["committed"] == summary.committed
    assert found.runs["failed_closed"] == summary.retried > 0
    assert found.studies[0].status == summary.status


@pytest.mark.slow
def test_a_killed_run_resumes_and_repeats_no_finished_cell(plain, model, out, store, request):
    killed = subprocess.run([sys.executable, "-c", KILLED, out, model], cwd=request.config.rootpath)
    assert killed.returncode == -9
    partial = report_cohort(out)
    assert (partial.status, partial.reasons, partial.missing) == ("invalid", ("missing",), 3)
    finished = {row["run_id"] for row in rows(out)} - {None}
    matches(plain, Cohort(GRID, out, model=model).run(), out, store)
    assert finished < {row["run_id"] for row in rows(out)}


@pytest.mark.slow
def test_ctrl_c_is_no_abstention_and_a_second_process_is_refused(plain, model, out, store):
    def interrupt(done, total):
        if done == 2:
            with pytest.raises(BadInput, match="another process"):
                Cohort(GRID, out, model=model).run()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cohort(GRID, out, model=model).run(on_progress=interrupt)
    matches(plain, Cohort(GRID, out, model=model).run(), out, store)


@pytest.mark.slow
def test_two_ray_workers_of_which_one_is_killed(plain, model, out, store, monkeypatch):
    killed = []

    def kill_a_busy_worker(done, total):
        with closing(Store(store)) as opened:
            if killed or not opened.index.open_runs():
                return
        import ray

        assert ray.available_resources()["memory"] < ray.cluster_resources()["memory"] - 2**30
        children = psutil.Process().children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                assert "dashboard.py" not in "".join(child.cmdline())
                ends = [
                    end.ip for c in child.net_connections() for end in (c.laddr, c.raddr) if end
                ]
                assert all(ip.endswith(("127.0.0.1", "::1")) for ip in ends), child.cmdline()
                if not killed and "_Actor.work" in "".join(child.cmdline()):
                    child.kill()
                    killed.append(child)

    monkeypatch.setattr("replaycert.protocols.cohort.ray_pool.FEWEST_IN_A_SHARE", 3)
    summary = Cohort(GRID, out, model=model).run(
        ray="local", workers=2, on_progress=kill_a_busy_worker
    )
    assert (summary.status, [row["status"] for row in rows(out)]) == plain
    assert verify_log(store).runs["committed"] == summary.committed
    with closing(Store(store)) as opened:
        lost, period = SealedStudy(opened, summary.study_id).events()
    assert lost.items
    assert (period.runs, len(period.weights)) == (len(GRID), 2)


def test_ctrl_c_does_not_hide_a_neighbour_that_failed_closed(model, out, monkeypatch):
    has_failed = threading.Event()

    def finder(probe, budget):
        if probe.target:
            assert has_failed.wait(60)
            raise KeyboardInterrupt
        try:
            yield probe.propose(probe.rng.standard_normal(probe.shape))
        finally:
            has_failed.set()

    with monkeypatch.context() as patch:
        for name in FINDERS:
            patch.setitem(FINDERS, name, finder)
        with pytest.raises(KeyboardInterrupt):
            Cohort(GRID[0:3:2], out, model=model).run()
    summary = Cohort(GRID[0:3:2], out, model=model).run()
    assert (summary.status, summary.failed_closed, summary.retried) == ("invalid", 1, 1)
