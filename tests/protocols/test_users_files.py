"""Every command that reads cells takes the same files, and hands their other fields on."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

WORDS = "old", "red", "big", "blue"
MAPPING = "--column", "prompt=text", "--column", "target=gold", "--column", "candidates=other"


@pytest.fixture
def commands(tmp_path):
    np.save(tmp_path / "v.npy", np.full(256, 0.01))
    quick = "--controls", "1"
    return {
        "cohort": lambda cells, out: ("cohort", "run", cells, "--out", out),
        "flip": lambda cells, out: ("study", "flip", cells, "--out", out, "--scan", "0"),
        "check": lambda cells, out: (
            *("check", tmp_path / "v.npy", cells, "--out", out, "--layer", "1-2", *quick),
        ),
        "fit": lambda cells, out: (
            *("fit", cells, "--static", "--out", tmp_path / "v.gguf", "--report", out, *quick),
        ),
    }


@pytest.mark.parametrize("command", ["cohort", "flip", "check", "fit"])
def test_mapped_columns_are_read_and_the_rest_reach_the_results(
    command, commands, cli, model, tmp_path
):
    path, out = tmp_path / os.fsdecode(b"caf\xe9.jsonl"), tmp_path / os.fsdecode(b"r\xe9sultats")
    records = [
        {"text": f"the {word} sky is", "gold": "grey", "other": ["green"], "word": word, "model": 1}
        for word in WORDS
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    done = cli(*commands[command](path, out), "--model", model, *MAPPING)
    assert done.code in (0, 3), done.err
    assert done.err.count("'word' is ignored") == 1
    rows = list(map(json.loads, (out / "cells.jsonl").read_text().splitlines()))
    assert len(rows) == (2 if command == "fit" else 4)
    for row in rows:
        assert (row["prompt"], row["model_in_file"]) == (f"the {row['word']} sky is", 1)
    assert "caf\ufffd.jsonl" in (out / "report.html").read_text()


WITHOUT_TORCH = """
import json, sys
from replaycert.cli.main import main
for arguments in json.loads(sys.argv[1]):
    try:
        main([*arguments, "--json"])
    except SystemExit as ended:
        assert ended.code == 2 and "torch" not in sys.modules, arguments
"""


def test_a_mistake_that_needs_no_model_does_not_wait_for_torch(commands, tmp_path):
    good, bad, taken = tmp_path / "good.csv", tmp_path / "bad.csv", tmp_path / "taken"
    good.write_text("prompt,target,candidates\np,a,b\nq,a,b\n")
    bad.write_text("text,gold\np,a\n")
    taken.mkdir()
    (taken / "cells.csv").write_text("mine")
    np.save(tmp_path / "matrix.npy", np.ones((3, 4)))
    out, nowhere = tmp_path / "out", ("--model", "./nowhere")
    mistakes = {
        ("check", tmp_path / "matrix.npy", good): "--layer",
        (
            "generate",
            tmp_path / "v.npy",
            "--layer",
            "1",
            "--prompt",
            "p",
            *nowhere,
        ): "no such folder",
        ("run", "--prompt", "p", "--target", "t", *nowhere): "no such folder",
    }
    for command in commands.values():
        mistakes[command(bad, out)] = "--column prompt=text"
        mistakes[command(good, taken)] = "would be overwritten"
        mistakes[*command(good, out), *nowhere] = "no such folder"
        mistakes[*command(good, out), "--protocol", "strict"] = "nor a file"
    listed = json.dumps(list(mistakes), default=str)
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, listed], text=True)
    for line, cause in zip(printed.splitlines(), mistakes.values(), strict=True):
        assert cause in json.loads(line)["error"]
