import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from replaycert.certs.outcome import SteeredStep
from replaycert.cli.reply_view import marked_reply
from replaycert.terminal.progress import follow
from tests.cells import PROMPT
from tests.tiny import HIDDEN

NEVER = "--never", "GREY", "--max-tokens", 3


@pytest.fixture
def roomy(tmp_path):
    limits = "[limits]\nwrite = 1\nreply_energy = 100"
    (path := tmp_path / "roomy.toml").write_text(f'extends = "default"\n{limits}')
    return path


@pytest.fixture
def asking(model, roomy):
    return "--prompt", PROMPT, "--model", model, "--protocol", roomy


def lines_of(done):
    return [" ".join(line.split()) for line in done.out.splitlines()]


def test_run_shows_both_replies_and_what_was_steered(cli, asking):
    done = cli("run", *asking, *NEVER)
    lines = lines_of(done)
    assert (done.code, done.err, lines[0]) == (0, "", "committed")
    assert lines[1].startswith("without the action grey")
    assert "with the action « red dog» fox" in lines
    assert any(line.startswith("step 0: ' red' instead of ' grey', a push of 0.") for line in lines)
    assert "of at most 100 (reply_energy)" in done.out
    gates = ["finite", "limits", "exact_zero", "obeys", "push"]
    assert [line.split()[0] for line in lines[-5:]] == gates


def test_a_reply_is_shown_only_once_it_is_committed(cli, asking, store):
    certified = cli("certify", *asking, "--never", "zzz", "--max-tokens", 3, "--max-energy", 0.25)
    run_id = certified.out.split()[-1]
    assert "of at most 0.25 (max_energy)" in certified.out
    looks = ("log", "list"), ("log", "show", run_id), ("log", "show", run_id, "--json")
    assert not any("grey" in done.out for done in (certified, *(cli(*look) for look in looks)))
    refused = cli("commit", run_id, "--more", 2)
    assert (refused.code, "no `more`" in refused.err) == (2, True)
    assert "reply grey one small" in lines_of(cli("commit", run_id))
    assert {"rule never 'zzz'", "reply grey one small"} <= set(lines_of(cli("log", "show", run_id)))
    assert cli("log", "list").out.endswith("-> never 'zzz'\n")
    assert cli("log", "list", "--json").json["runs"][0]["rule"]["never"] == ["zzz"]
    assert "LAXER THAN STANDARD: limits.reply_energy is 100, not 0.5" in cli("verify", store).out


@pytest.mark.slow
def test_a_saved_action_is_checked_and_offered(cli, asking, tmp_path):
    saved = tmp_path / "action.safetensors"
    first = cli("certify", *asking, *NEVER, "--save-action", saved, "--json").json
    assert (first["text"], first["reply_ids"], first["steered"]) == (None, None, None)
    for flag in ("--action", "--first-proposal"):
        again = cli("run", *asking, *NEVER, flag, saved, "--json").json
        assert (again["status"], again["tier"]) == ("committed", 0)
        assert again["action"] == first["action"]
    rejected = cli("run", *asking, "--one-of", "owl", "--action", saved)
    assert (rejected.code, rejected.out.split(":")[0]) == (3, "rejected (obeys)")
    assert "with the action" not in rejected.out


def test_options_complete_a_rule_file(cli, asking, tmp_path):
    (path := tmp_path / "r.toml").write_text('never = ["zzz"]\nmax_tokens = 99\nmax_energy = 1')
    done = cli("run", *asking, "--rule", path, "--never", "qq", "--max-tokens", 2, "--json")
    rule = done.json["rule"]
    assert (rule["never"], rule["max_tokens"], rule["max_energy"]) == (["zzz", "qq"], 2, 1)


def test_a_sampled_run_shows_its_settings_and_the_seed_that_was_drawn(cli, asking, tmp_path):
    short = *asking, "--never", "zzz", "--max-tokens", 2
    assert "sampling" not in cli("run", *short).out
    done = cli("run", *short, "--temperature", 0.8, "--top-k", 3)
    [run_id] = [line.split()[1] for line in lines_of(done) if line.startswith("run ")]
    seed = cli("log", "show", run_id, "--json").json["cell"]["sampling"]["seed"]
    settings = f"temperature 0.8, top_k 3, seed {seed}"
    assert f"sampling {settings}" in lines_of(done)
    assert f"sampling {settings}" in lines_of(cli("log", "show", run_id))
    cli("log", "report", "--out", tmp_path / "page.html")
    assert settings in (tmp_path / "page.html").read_text()


def test_words_and_push_are_options_too(cli, asking):
    done = cli("run", *asking, "--never-word", "gre", "--max-push", 0, "--max-tokens", 1, "--json")
    rule = done.json["rule"]
    assert (rule["never_words"], rule["max_push"], done.json["text"]) == (["gre"], 0, " grey")
    assert cli("log", "list").out.endswith("-> never_words 'gre'\n")
    banned = "--never-pattern", "gr.y", "--allow", "grey"
    assert cli("run", *asking, *banned, "--max-tokens", 1, "--json").json["text"] == " grey"
    assert "-> never_patterns 'gr.y'; allow 'grey'" in cli("log", "list").out
    assert "--allow goes with a ban" in cli("run", *asking, "--allow", "grey").err


def test_a_one_token_target_is_held_against_the_limit_that_binds_it(cli, model):
    done = cli("run", "--prompt", PROMPT, "--target", "green", "--model", model)
    assert "of at most 0.006 (prompt_energy)" in done.out


def test_progress_follows_a_rule(runtime, roomy):
    shown = []
    cell = {"prompt": PROMPT, "rule": {"never": ["grey"], "max_tokens": 2}}
    follow(runtime.start(cell, protocol=roomy, commit=True), shown.append)
    assert any(line.startswith("Tier 1 (short-solve): update 0 of 128") for line in shown)


def test_marks_join_neighbours_and_a_reply_cannot_drive_the_terminal():
    spans = (0, 1), (1, 1), (1, 2), (4, 5), (6, 6)
    steered = [SteeredStep(0, "", "", start, end) for start, end in spans]
    assert marked_reply("aé\n\x1bcd", steered).plain == "«aé»\n\\x1b«c»d"


REFUSED = {
    "": "Give --target, or a rule",
    "--target a --never b": "not both",
    "--one-of a --regex b": "one form",
    "--regex a --regex b": "give --regex once",
    "--target a --max-tokens 5": "go with --one-of",
    "--one-of a --candidate b": "--candidate goes with --target",
    "--one-of a --never A": "bans every string",
    "--regex (a": "regex cannot be used",
    "--never a --max-tokens 9999999": "max_tokens",
    "--never a --max-energy nan": "max_energy",
    "--json-schema missing": "cannot read",
    "--never a --max-push inf": "max_push",
    "--never a --max-push -1": "max_push",
    "--never a --more 1": "no `more`",
    "--never a --protocol paper": "takes no rule",
    "--never a --action action": "made for a target",
}
SCRIPT = """
import contextlib, json, sys
from replaycert.cli.main import main
for flags in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main(["run", "--json", "--prompt", "a", "--model", "/no/model", *flags.split()])
print(json.dumps("torch" in sys.modules))
"""


def test_a_bad_rule_is_refused_before_torch_is_imported(tmp_path):
    save_file({"action": np.zeros((3, 3, HIDDEN), np.float32)}, tmp_path / "action")
    command = [sys.executable, "-c", SCRIPT, *REFUSED]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    *errors, has_torch = map(json.loads, done.stdout.splitlines())
    for cause, document in zip(REFUSED.values(), errors, strict=True):
        assert cause in document["error"]
    assert not has_torch
