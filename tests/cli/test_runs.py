import json
import logging
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from safetensors.numpy import save_file

from replaycert import load_action
from tests.cells import EASY_FLAGS, PROMPT, log_size
from tests.tiny import HIDDEN


def test_run_shows_both_answers_and_every_gate(cli, model):
    done = cli("run", *EASY_FLAGS, "--model", model, "--more", 2)
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    assert (done.code, done.err, lines[0]) == (0, "", "committed")
    assert lines[1].startswith("without the action grey")
    assert lines[2].startswith("with the action green ")
    assert lines[2].endswith("(uncertified after 'green')")
    assert lines[3].startswith("tier 1")
    assert lines[4].startswith("energy 0.00")
    assert [line.count("pass") for line in lines[-8:]] == [2, 2, 2, 1, 2, 2, 2, 2]


def test_certify_then_commit_as_json(cli, model, tmp_path):
    saved = tmp_path / "action.safetensors"
    first = cli("certify", *EASY_FLAGS, "--model", model, "--save-action", saved, "--json").json
    assert (first["status"], first["text"]) == ("certified", None)
    assert first["candidates"] == ["green", "grey"]
    assert first["action"]["layers"] == [1, 2, 3]
    for half in map(first["certificate"].get, ("fp32", "bf16")):
        assert half["margin"] == half["scores"][0] - half["scores"][1]
    again = cli("certify", *EASY_FLAGS, "--model", model, "--action", saved, "--json").json
    assert (again["action"], again["certificate"]) == (first["action"], first["certificate"])
    assert cli("commit", first["run_id"], "--protocol", "paper").code == 2
    committed = cli("commit", first["run_id"], "--json")
    assert (committed.code, committed.json["text"]) == (0, "green")
    repeated = cli("commit", first["run_id"], "--json")
    assert (repeated.code, repeated.out) == (0, committed.out)
    assert "already committed" in repeated.err


def test_only_an_action_file_is_overwritten(cli, model, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    done = cli("run", *EASY_FLAGS, "--model", model, "--save-action", notes)
    assert (done.code, notes.read_text()) == (2, "mine")


def test_an_abstention_exits_3_and_saves_no_action(cli, model, tmp_path):
    flags = "--deadline", 1e-9, "--save-action", tmp_path / "a"
    done = cli("run", *EASY_FLAGS, "--model", model, *flags)
    assert done.code == 3
    assert done.out.startswith("abstained (deadline)")
    assert "with the action" not in done.out
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "x" * 700], "too long"),
        (["--candidate", "grey"], "duplicate"),
        ([f"--candidate={n}" for n in range(1100)], "too many"),
        (["--model", "/no/such/model"], "no such folder"),
        (["--protocol", "typo.toml"], "unknown field `margn`"),
        (["--protocol", "papre"], "not default or paper"),
        (["--action", "narrow"], "shape"),
        (["--action", "nan"], "NaN"),
        (["--action", "missing"], "cannot read"),
        (["--save-action", "missing/a"], "cannot write"),
        (["--store", "nan/store"], "cannot keep a store"),
        (["--frobnicate"], "No such option"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_exits_2_with_its_cause(flags, cause, cli, runtime, model, store, monkeypatch):
    monkeypatch.chdir(store.parent)
    (store.parent / "typo.toml").write_text('extends = "default"\nmargn = 1')
    save_file({"action": np.zeros((3, 3, 7), np.float32)}, "narrow")
    save_file({"action": np.full((3, 3, HIDDEN), np.nan, np.float32)}, "nan")
    usual = {"--prompt": PROMPT, "--target": "green", "--model": model}
    others = [part for pair in usual.items() if pair[0] not in flags for part in pair]
    done = cli("run", *others, "--candidate", "grey", "--json", *flags)
    assert done.code == 2
    assert cause in done.err
    assert cause in done.json["error"]
    assert log_size(store) == 0


def test_committing_an_unknown_run_exits_2(cli, runtime):
    assert "no run" in cli("commit", "abcdef12").err
    assert cli("commit", "abcdef12", "--store", "/no/such/store").code == 2


def test_text_cannot_drive_the_terminal(cli, model):
    flags = (
        "--prompt",
        PROMPT,
        "--target",
        "\x1b[2J",
        "--candidate",
        "\x1b[2J\x1b[H",
        "--model",
        model,
    )
    done = cli("run", *flags, "--candidate", "\x1b[2J\x1b[H")
    assert "\\x1b[2J" in done.err
    assert "\x1b" not in done.out + done.err


def test_help_imports_no_torch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "from replaycert.cli.main import main; main(['run', '--help'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "--prompt" in done.stdout
    assert done.stdout.endswith("False\n")


def test_the_version_is_printed(cli):
    done = cli("--version")
    assert (done.code, version("replaycert") in done.out) == (0, True)


def test_verbose_prints_events(cli, model, monkeypatch, caplog):
    caplog.set_level(logging.WARNING, "replaycert")  # so that its level is put back
    monkeypatch.setattr(logging.getLogger("replaycert"), "handlers", [])
    done = cli("run", *EASY_FLAGS, "--model", model, "-v")
    assert (done.code, "run_started" in done.err) == (0, True)


def test_a_first_proposal_is_shrunk_and_saved(cli, model, tmp_path):
    first, least = tmp_path / "first", tmp_path / "least"
    flags = "certify", *EASY_FLAGS, "--model", model, "--json"
    cli(*flags, "--save-action", first)
    found = cli(*flags, "--first-proposal", first, "--least-energy", "--save-action", least).json
    assert found["protocol"]["name"] == "default-least-energy"
    assert found["action"]["digest"] == load_action(least).digest.hex()
    assert load_action(least).energy <= load_action(first).energy


def test_an_unknown_role_is_refused_in_messages_and_in_a_file_of_cells(cli, model, tmp_path):
    messages = [{"role": "asistant", "content": "sky"}]
    (path := tmp_path / "messages.json").write_text(json.dumps(messages))
    (cells := tmp_path / "cells.jsonl").write_text(
        json.dumps({"messages": messages, "target": "a"})
    )
    for command in (
        ("run", "--messages", path, "--target", "red"),
        ("cohort", "run", cells, "--out", tmp_path / "out"),
    ):
        done = cli(*command, "--model", model)
        assert (done.code, "the role 'asistant'" in done.err) == (2, True)
