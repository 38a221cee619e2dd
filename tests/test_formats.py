"""What each format version stored. Every release must open it, so it is never made again."""

import shutil
import tarfile
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from replaycert import ReplayCertError, load_action, report_cohort, verify_log
from replaycert.audit.store import Store
from tests.verify.respoiling import respoilt_export

V1 = Path(__file__).parent / "fixtures/v1"
V1_P3C = V1.with_name("v1-p3c")
"""A redacted export of a P3C study, which the first release ran on the model of tests/wired.py."""
RUNS = {"committed": 4, "certified": 1, "rejected": 1, "abstained": 1}
STUDIES = [("cohort", "pass"), ("check", "fail"), ("explain", "pass"), ("offset", "fail")]
STUDIES += [("p3c design", "fail")]


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


@pytest.mark.parametrize("name", ["store", "export"])
def test_a_version_1_log_verifies(name, v1):
    found = verify_log(v1 / name, key=(v1 / "log.key").read_text())
    assert (found.status, found.runs) == ("verified", RUNS)
    assert [(study.kind, study.status) for study in found.studies] == STUDIES


def test_a_version_1_run_and_its_action_file_are_read(v1, cli):
    with closing(Store(v1 / "store")) as store:
        first = store.ids()[-1]
    shown = cli("log", "show", first, "--store", v1 / "store", "--json").json
    assert (shown["status"], shown["text"]) == ("committed", "green")
    assert shown["action"]["digest"] == load_action(v1 / "action.safetensors").digest.hex()
    assert verify_log(v1 / "one-run", key=(v1 / "log.key").read_text()).runs == {"committed": 1}


def test_a_version_1_cohort_is_reported(v1):
    summary = report_cohort(v1 / "cohort", store=v1 / "store")
    assert (summary.status, summary.committed) == ("pass", 2)


def test_a_whole_version_1_p3c_study_verifies_with_its_verdict(tmp_path):
    with tarfile.open(V1_P3C / "export.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    key = (V1_P3C / "log.key").read_text()
    found = verify_log(tmp_path / "export", key=key, allow_redacted=True)
    assert found.status == "verified"
    assert [(study.kind, study.status) for study in found.studies] == [("p3c", "pass")]


V2_RUNS = {"committed": 7, "certified": 1, "rejected": 1, "abstained": 1}
V2_STUDIES = [("cohort", "pass"), ("check", "fail"), ("fit", "fail"), ("flip", "pass")]
V2_STUDIES += [("explain", "pass")]


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(V1.with_name("v2"), tmp_path / "v2")


@pytest.mark.parametrize("name", ["store", "export", "redacted"])
def test_a_version_2_log_verifies(name, v2):
    found = verify_log(
        v2 / name, key=(v2 / "log.key").read_text(), allow_redacted=name == "redacted"
    )
    assert (found.status, found.runs) == ("verified", V2_RUNS)
    assert [(study.kind, study.status) for study in found.studies] == V2_STUDIES
    assert [policy.name for policy in found.policies] == ["desk"]


def test_version_2_runs_and_their_action_files_are_read(v2, cli):
    key = (v2 / "log.key").read_text()
    assert verify_log(v2 / "one-run", key=key).runs == {"committed": 1}
    assert verify_log(v2 / "period", key=key).runs == {"committed": 2}
    listed = cli("log", "list", "--store", v2 / "period", "--key", v2 / "log.key", "--json").json
    shown = [
        cli("log", "show", run["run_id"], "--store", v2 / "store", "--json").json
        for run in listed["runs"]
    ]
    saved = [load_action(v2 / f"{name}.safetensors") for name in ("action", "rule-action")]
    assert {run["action"]["digest"] for run in shown} == {each.digest.hex() for each in saved}
    assert report_cohort(v2 / "cohort", store=v2 / "store").committed == 2


@given(st.binary(min_size=5, max_size=5))
@example(b"JI-Oa")  # a baseline's cell with no messages
def test_a_spoilt_version_2_log_gives_no_traceback(choices):
    with tempfile.TemporaryDirectory() as folder, suppress(ReplayCertError):
        key = respoilt_export(V1.with_name("v2"), Path(folder), choices)
        assert verify_log(folder, key=key).status == "verified"
