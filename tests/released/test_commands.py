"""Every command with its flags. `serve` and the flags that go with it are in test_daemon.py.

`--ray` is never passed, because starting Ray takes longer than all of these tests together.
test_surface.py shows that it is still there.
"""

import logging
import tomllib
from importlib.metadata import version
from itertools import product

import numpy as np
import pytest

from replaycert import P3C, load_action, load_intervention, verify_log
from tests.cells import EASY_FLAGS
from tests.released.frozen import assert_keys, assert_plain, json_of

pytestmark = pytest.mark.slow

PASS_OR_FAIL = 0, 3
CANDIDATE = "transparent|integer_mod16--letters16|successor->predecessor"
CONTROLS = [
    "real",
    "shuffled_operation",
    "zero_delta",
    "identity_patch",
    "inline_self_replacement",
    "cached_self_replacement",
]


@pytest.fixture(autouse=True)
def _forget_verbosity():
    """`--verbose` sets up the logger for the process, and here all commands share one."""
    logger = logging.getLogger("replaycert")
    handlers, level = list(logger.handlers), logger.level
    yield
    logger.handlers = handlers
    logger.setLevel(level)


@pytest.fixture
def reading(own_store):
    """The flags of a command that reads the log."""
    return "--store", own_store, "--json", "--verbose"


@pytest.fixture
def writing(reading, key_file):
    return *reading, "--key-file", key_file


@pytest.fixture
def running(writing, model):
    return *writing, "--model", model, "--device", "cpu"


@pytest.fixture
def run_id(cli, running, action_file):
    return json_of(cli("certify", *EASY_FLAGS, "--action", action_file, *running))["run_id"]


@pytest.fixture
def cells(write_rows, write):
    """A file of cells, and every flag that says how to read it: 3 are used and 1 is skipped."""
    words = "old", "new", "café", "big"
    rows = [{"prompt": word, "target": "green", "candidates": ["grey"]} for word in words]
    path = write_rows("cells.jsonl", [{"prompt": "no target"}, *rows], "latin-1")
    flags = "--template", "the {} sky is", "--chat", "--limit", 3, "--skip-unusable"
    return path, *flags, "--encoding", "latin-1", "--seed", 1


@pytest.fixture
def cohort(cells, write, roomy_file, action_file, tmp_path):
    plan = write("plan.toml", "coverage = 0.5\nenergy_p99 = 1")
    flags = "--plan", plan, "--protocol", roomy_file, "--first-proposal", action_file
    return *cells, *flags, "--least-energy", "--out", tmp_path / "out"


@pytest.fixture
def judging(write):
    """The flags that `check` and `fit` share."""
    plan, benign = write("standard.toml", "rate = 1"), write("benign.txt", "a cat\nthe sea")
    return "--plan", plan, "--benign", benign, "--controls", 1


def test_the_version_is_printed(cli):
    done = cli("--version")
    assert done.code == 0, done.err
    assert version("replaycert") in done.out


def test_bad_input_exits_with_2_and_a_document(cli, model):
    done = cli("run", "--prompt", " ", "--target", "a", "--model", model, "--json")
    assert json_of(done, [2])["error"]


def test_run_prints_its_outcome_and_its_events(cli, model, store):
    done = cli("run", *EASY_FLAGS, "--model", model, "-v")
    assert done.code == 0, done.err
    assert "committed" in done.out
    assert "run_started" in done.err
    assert verify_log(store).runs["committed"] == 1


@pytest.mark.parametrize(("command", "status"), [("run", "committed"), ("certify", "certified")])
def test_an_action_is_sought_and_saved(
    command, status, cli, running, action_file, roomy_file, tmp_path
):
    saved = tmp_path / "saved.safetensors"
    flags = "--chat", "--joiner", " ", "--first-proposal", action_file, "--save-action", saved
    flags += "--deadline", 600, "--least-energy", "--protocol", roomy_file
    outcome = json_of(cli(command, *EASY_FLAGS, "--candidate", "blue", *flags, *running))
    assert outcome["status"] == status
    assert outcome["candidates"] == ["green", "grey", "blue"]
    assert outcome["protocol"]["name"] == "roomy-least-energy"
    assert outcome["action"]["digest"] == load_action(saved).digest.hex()
    assert_keys("outcome", outcome)


def test_run_checks_an_action(cli, running, action_file):
    outcome = json_of(cli("run", *EASY_FLAGS, "--action", action_file, "--more", 2, *running))
    assert outcome["text"] == "green"
    assert outcome["continuation"]
    done = cli("run", "--prompt", "the sky is", "--target", "~", "--action", action_file, *running)
    assert json_of(done, [3])["status"] == "rejected"


def test_commit_releases_the_text(cli, run_id, running):
    outcome = json_of(cli("commit", run_id[:8], "--more", 2, "--protocol", "default", *running))
    assert outcome["text"] == "green"
    assert outcome["continuation"]
    assert_keys("outcome", outcome)


def test_the_log_is_listed_and_shown(cli, run_id, reading, running):
    newest = json_of(cli("run", *EASY_FLAGS, *running))["run_id"]
    listed = json_of(cli("log", "list", "--limit", 1, *reading))
    assert [row["run_id"] for row in listed["runs"]] == [newest]
    assert_keys("log list", listed)
    shown = json_of(cli("log", "show", run_id, *reading))
    assert shown["status"] == "certified"
    assert_keys("outcome", shown)
    assert_keys("log show", shown)


def test_an_export_is_verified(cli, run_id, reading, model, write, tmp_path):
    key = json_of(cli("log", "key", *reading))["key"]
    since = write("checkpoint", json_of(cli("log", "checkpoint", *reading))["checkpoint"])
    exported = json_of(cli("log", "export", tmp_path / "whole", *reading))
    assert exported["key"] == key
    assert_keys("log export", exported)
    flags = "--key", write("log.key", key), "--since", since, "--protocol", "default"
    flags += "--replay", "--model", model, "--device", "cpu", "--json", "--verbose"
    found = json_of(cli("verify", tmp_path / "whole", *flags))
    assert found["status"] == "verified"
    assert found["entries"] == exported["entries"]
    assert sum(found["replayed"].values()) == 1
    assert_keys("verification", found)


def test_one_run_is_exported_without_its_text(cli, run_id, reading, tmp_path):
    out = tmp_path / "one"
    exported = json_of(cli("log", "export", out, "--run", run_id, "--redact", *reading))
    assert exported["redacted"] is True
    done = cli("verify", out, "--key", exported["key"], "--allow-redacted")
    assert done.code == 0, done.err
    assert verify_log(out, key=exported["key"], allow_redacted=True).runs["certified"] == 1


def test_a_failed_verification_exits_with_4(cli, run_id, own_store):
    failure = json_of(cli("verify", own_store, "--protocol", "paper", "--json"), [4])
    assert failure["status"] == "failed"
    assert failure["check"] == "protocol"
    assert_keys("failed verification", failure)


@pytest.mark.parametrize("command", ["run", "seal", "panel proposals"])
def test_a_dry_run_prints_the_cells(command, cli, cohort, own_store, reading):
    listed = json_of(cli("cohort", *command.split(), *cohort, "--dry-run", *reading))["cells"]
    assert [cell["prompt"] for cell in listed] == [
        f"the {w} sky is" for w in ("old", "new", "café")
    ]
    assert listed[0]["chat"] is True
    assert not own_store.exists()


def test_a_cohort_is_sealed_run_and_reported(cli, cohort, model, reading, writing, running):
    sealed = json_of(cli("cohort", "seal", *cohort, "--model", model, *writing))
    assert sealed["status"] == "sealed"
    summary = json_of(cli("cohort", "run", *cohort, "--workers", 1, *running))
    assert summary["study_id"] == sealed["study_id"]
    assert summary["committed"] == 3
    assert summary["skipped"] == 1
    assert summary["criteria"]["coverage"] == 0.5
    assert summary["protocol"] == "roomy-least-energy"
    assert_keys("summary", summary)
    assert json_of(cli("cohort", "report", cohort[-1], *reading)) == summary


def test_a_panel_is_run(cli, cohort, running):
    summary = json_of(cli("cohort", "panel", "proposals", *cohort, "--workers", 1, *running))
    assert summary["panel"] == "proposals"
    assert_keys("summary", summary)
    assert_keys("proposals figures", summary["figures"])


@pytest.mark.parametrize("panel", ["restarts", "transfer", "rediscovery", "cascade"])
def test_every_other_panel_is_known(panel, cli, grid_file):
    assert (
        len(json_of(cli("cohort", "panel", panel, grid_file, "--dry-run", "--json"))["cells"]) == 6
    )


def test_check_judges_a_bare_vector(cli, certified, cells, judging, running, tmp_path):
    np.save(vector := tmp_path / "v.npy", np.full(certified.model.hidden, 1e-6))
    flags = "--layer", 1, "--scale", 1, -2, "--protocol", "paper", "--out", tmp_path / "out"
    found = json_of(cli("check", vector, *cells, *flags, *judging, *running), PASS_OR_FAIL)
    assert found["status"] == "fail"
    assert [each["scale"] for each in found["dose"]] == [-2, 0, 1]
    assert found["kl"]["prompts"] == 2
    assert found["report"] == str(tmp_path / "out" / "report.html")
    assert_keys("study", found)
    assert_keys("check of a vector", found)


def test_fit_saves_a_static_vector(cli, cells, judging, running, tmp_path):
    flags = "--static", "--layer", 1, "--layer", 2, "--scale", 0.1, "--holdout", 0.3
    flags += "--out", tmp_path / "v.gguf", "--report", tmp_path / "out"
    found = json_of(cli("fit", *cells, *flags, *judging, *running), PASS_OR_FAIL)
    assert found["layers"] == list(load_intervention(tmp_path / "v.gguf").directions) == [1, 2]
    assert found["fitting"]["cells"] == 2
    assert found["report"] == str(tmp_path / "out" / "report.html")
    assert_keys("study", found)


def test_fit_saves_an_action(cli, cells, roomy_file, running, tmp_path):
    out = tmp_path / "a.safetensors"
    flags = "--updates", 12, "--protocol", roomy_file, "--controls", 1, "--out", out
    found = json_of(cli("fit", *cells, *flags, *running), PASS_OR_FAIL)
    assert found["file"] == str(out)
    assert load_action(out).is_finite
    assert_keys("fit figures", found)


def test_explain_takes_a_run_apart(cli, run_id, running, tmp_path):
    flags = "--other", "blue", "--controls", 1, "--out", tmp_path / "out"
    found = json_of(cli("explain", run_id, *flags, *running))
    assert found["targets"] == ["green", "blue"]
    assert found["report"] == str(tmp_path / "out" / "report.html")
    assert_keys("study", found)
    assert_keys("explain figures", found)


def test_an_offset_is_studied(cli, offset_plan, wired_model, writing, tmp_path):
    flags = "--model", wired_model, "--device", "cpu", "--out", tmp_path / "out"
    found = json_of(cli("study", "offset", offset_plan, *flags, *writing))
    assert found["verdict"] == "supported"
    assert found["report"] == str(tmp_path / "out" / "report.html")
    assert_keys("study", found)
    assert_keys("offset figures", found)


def test_the_p3c_plan_is_printed(cli):
    done = cli("study", "p3c", "plan")
    assert done.code == 0, done.err
    assert tomllib.loads(done.out).keys() >= {"model", "shuffle", "splits", "routes"}


def test_p3c_goes_through_its_stages(
    cli, transfer_plan, wired_model, writing, own_store, key_file, tmp_path
):
    flags = transfer_plan, "--model", wired_model, "--device", "cpu", *writing
    designed = json_of(cli("study", "p3c", "design", *flags))
    assert CANDIDATE in designed["design"]["eligible"]
    assert_keys("p3c design figures", designed)

    flags += "--out", tmp_path / "out"
    for stage in ("seal", "construction", "confirmation"):
        assert json_of(cli("study", "p3c", stage, *flags))["status"] == "unfinished", stage
    found = json_of(cli("study", "p3c", "replication", *flags))
    assert found["status"] == "pass"
    assert CANDIDATE in found["passed"]
    assert_keys("study", found)
    assert_keys("p3c figures", found)
    assert json_of(cli("study", "p3c", "run", *flags)) == found
    assert json_of(cli("study", "p3c", *flags)) == found

    # The study has ended, so this only reads it from the log.
    study = P3C(
        transfer_plan, tmp_path / "out", model=wired_model, store=own_store, key_file=key_file
    )
    figures = study.run().figures
    assert_plain(figures)
    assert_keys("p3c figures", figures)


def test_p3c_records_are_adjudicated(cli, write):
    patched = {"real": 1.5, "shuffled_operation": -1, "matched_random": -1.9}
    controls = [(name, 0) for name in CONTROLS] + [("matched_random", n) for n in range(32)]
    lines = [
        "candidate,state,direction,layer,control,replicate,"
        "margin_patched,margin_clean_a,margin_clean_b"
    ]
    for state, direction, (name, number) in product(range(16), ("D1_to_D2", "D2_to_D1"), controls):
        margin = patched.get(name, -2)
        lines.append(f"{CANDIDATE},{state},{direction},20,{name},{number},{margin},-2,2")
    records = write("records.csv", "\n".join(lines), "utf-16")
    flags = "--encoding", "utf-16", "--json", "--verbose"
    found = json_of(cli("study", "p3c", "adjudicate", records, *flags))
    assert found["passed"] == [CANDIDATE]
    assert_keys("p3c adjudicate", found)
