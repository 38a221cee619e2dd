"""What version 1 stored. Every release must open it, so these files are never made again."""

import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from replaycert import load_action, report_cohort, verify_log
from replaycert.audit.store import Store

V1 = Path(__file__).parent / "fixtures/v1"
V1_P3C = V1.with_name("v1-p3c")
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
