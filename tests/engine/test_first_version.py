"""Work that the first release began goes on here with no setting, by the kernels that it names."""

from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Cohort, Runtime, Vector, check, verify_log
from replaycert.audit import schema
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.engine.kernel_choice import kernels_of
from replaycert.protocols.lifecycle.sealed_study import SealedStudy
from replaycert.protocols.lifecycle.session import parse_plan
from replaycert.runtime.requests import make_subject
from tests.bits import threads
from tests.cells import EASY, GIVEN, GRID
from tests.tiny import HIDDEN

EITHER_KERNELS = pytest.mark.parametrize("kernels", ["packed", "stock"])


@contextmanager
def first_release(kernels):
    """Their bits belong to one machine, so no fixture can hold these runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPLAYCERT_MATMUL", kernels)
        patch.setattr("replaycert.engine.loading.source.LATEST", 1)
        patch.setattr(schema, "VERSIONS", {1: schema.VERSIONS[1]})
        patch.setattr("replaycert.runtime.runtime.make_subject", partial(make_subject, version=1))
        for study in ("cohort", "check"):
            in_version_1 = partial(parse_plan, version=1)
            module = "drafting" if study == "check" else "api"
            patch.setattr(f"replaycert.protocols.{study}.{module}.parse_plan", in_version_1)
        yield


def store_version(store):
    with closing(Store(store)) as opened:
        return opened._version()


def how_made(store, run_id):
    """The versions of a run's entries, and its kernels."""
    with closing(Store(store)) as opened:
        run = StoredRun.find(opened, run_id)
        return {entry.version for entry in run.entries}, kernels_of(run.terms.environment)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "is_loaded"), [("packed", False), ("packed", True), ("stock", False)]
)
def test_a_certificate_commits_and_replays_exactly(kernels, is_loaded, model, store):
    with first_release(kernels), threads(2), Runtime(model) as runtime:
        run_id = runtime.certify(GIVEN).run_id
    with threads(1), Runtime(model) as runtime:
        if is_loaded:
            runtime.load()
        assert runtime.commit(run_id, more=2).status == "committed"
        later = runtime.run(GIVEN)
    assert how_made(store, run_id) == ({1}, kernels)
    assert how_made(store, later.run_id) == ({2}, "portable")
    assert verify_log(store, replay=True).replayed == {"exact": 2}


@EITHER_KERNELS
def test_a_half_run_cohort_resumes(kernels, model, store, tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    cohort = partial(Cohort, [GIVEN, GRID[0]], tmp_path / "out", model=model)
    with first_release(kernels), pytest.raises(KeyboardInterrupt):
        cohort().run(on_progress=interrupt)
    done = []
    summary = cohort().run(on_progress=lambda count, _: done.append(count))
    assert (done[0], summary.committed) == (1, 2)
    with closing(Store(store)) as opened:
        run_ids = opened.attempts(summary.study_id).values()
    assert all(how_made(store, run_id) == ({1}, kernels) for run_id in run_ids)
    found = verify_log(store, replay=True)
    assert (set(found.replayed), found.studies[0].status) == ({"exact"}, summary.status)


def test_a_cohort_that_was_only_sealed_runs_on_packed_kernels(model, store, tmp_path):
    with first_release("packed"):
        Cohort([GIVEN], tmp_path / "out", model=model).seal()
    summary = Cohort([GIVEN], tmp_path / "out", model=model).run()
    with closing(Store(store)) as opened:
        [run_id] = opened.attempts(summary.study_id).values()
    assert (summary.committed, how_made(store, run_id)) == (1, ({1}, "packed"))


@EITHER_KERNELS
def test_a_half_run_check_resumes(kernels, model, store):
    def interrupt(done, total, label):
        if label == "Checking" and done == 1:
            raise KeyboardInterrupt

    cells = [replace(EASY, prompt=f"the {word} sky is") for word in ("old", "red")]
    vector = Vector({1: np.random.default_rng(0).normal(0, 0.1, HIDDEN)})
    with first_release(kernels), pytest.raises(KeyboardInterrupt):
        check(vector, cells, model=model, controls=1, on_progress=interrupt)
    done = []
    report = check(vector, cells, model=model, controls=1, on_progress=lambda n, *_: done.append(n))
    assert done == [1]
    [verified] = verify_log(store).studies
    assert (verified.study_id, verified.status) == (report.study_id, report.status)
    with closing(Store(store)) as opened:
        study = SealedStudy(opened, report.study_id)
        steps = [event for event in study.events() if hasattr(event, "environment")]
        assert study.version == 1
    assert {kernels_of(step.environment) for step in steps} == {kernels}


def test_a_store_migrates_at_its_next_write_and_its_log_mixes_versions(model, store):
    with first_release("packed"), Runtime(model) as runtime:
        old = runtime.run(GIVEN)
    with closing(Store(store)) as opened:
        since = opened.checkpoint().decode()
    assert verify_log(store).runs == {"committed": 1}
    assert store_version(store) == 1
    with Runtime(model) as runtime:
        new = runtime.run(GIVEN)
        assert runtime.outcome(old.run_id) == old
    assert store_version(store) == 3
    assert [how_made(store, each.run_id)[0] for each in (old, new)] == [{1}, {2}]
    assert verify_log(store, since=since).runs == {"committed": 2}
