import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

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
    done = cli("run", *EASY_FLAGS, "--model", model, "--json", *flags)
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
