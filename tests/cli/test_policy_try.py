"""`policy try`: a draft over a store's past replies, and over prompts."""

import json
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest
from msgspec.structs import replace

from replaycert import Rule, Runtime
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from replaycert.reading.policy_hits import found_in_reply
from replaycert.rules.calls import CallFormat, Calls
from tests.reading.logs import edit
from tests.reading.test_partial_replies import after_two_segments
from tests.rules.asking import ROOMY, ask, exported
from tests.rules.test_thinking import asked, save_thinker
from tests.test_earlier_releases import ARCHIVE, LAX, runs_in

SAID = ["red cat", "red dog, red", "a\x1b[2J red@b.io", "blue"]


@pytest.fixture
def draft(tmp_path):
    def write(**rule):
        lines = [f"{key} = {json.dumps(value)}" for key, value in rule.items()]
        (tmp_path / "draft.toml").write_text("\n".join(['name = "draft"', "[rule]", *lines]))
        return tmp_path / "draft.toml"

    return write


@pytest.fixture(scope="module")
def past(model, tmp_path_factory):
    """A run for each of `SAID`, and one that released nothing."""
    store = tmp_path_factory.mktemp("past") / "store"
    with Runtime(model, store=store, protocol=ROOMY) as runtime:
        for text in SAID:
            assert runtime.run(ask(one_of=[text], max_tokens=30)).text == text
        assert runtime.certify(ask(one_of=["red"])).status == "certified"
    return store


@pytest.fixture
def thinker(tmp_path):
    return save_thinker(tmp_path / "thinker")


def hits(report):
    return {each["entry"]: each["hits"] for each in report["entries"]}


def files_of(store):
    return {each: each.read_bytes() for each in store.rglob("*") if each.is_file()}


def test_each_entry_has_its_share_and_its_match_in_place(past, draft, cli):
    policy = draft(never_words=["RED", "green"], never=["at"], never_patterns=["email", "card"])
    done = cli("policy", "try", policy, "--store", past, "--json", "--examples", 2)
    report = done.json
    assert (done.code, report["total"], report["hits"], report["share"]) == (0, 4, 3, 0.75)
    assert hits(report) == {"RED": 3, "at": 1, "email": 1, "card": 0}
    assert report["idle_strings"] == 1
    red, ids = report["entries"][0], [run.id for run in runs_in(past)]
    assert (red["key"], red["share"]) == ("never_words", 0.75)
    assert [tuple(each.values()) for each in red["examples"]] == [
        (ids[2], "reply", "a\x1b[2J ", "red", "@b.io"),
        (ids[1], "reply", "", "red", " dog, red"),
    ]


def test_an_allowed_string_is_no_hit(past, draft, cli):
    policy = draft(never_patterns=["email"], allow=["red@b.io"])
    assert cli("policy", "try", policy, "--store", past, "--json").json["hits"] == 0


def test_a_long_list_is_summed_up_and_no_reply_drives_the_terminal(past, draft, cli):
    policy = draft(never=["red", "cat", "dog", *(f"word{n}" for n in range(20_000))], stop=["."])
    out = cli("policy", "try", policy, "--store", past, "--top", 1).out
    assert "3 of 4 past replies (75.0%)" in out
    assert "a\\x1b[2J [[red]]@b.io" in out
    assert "2 more entries" in out
    assert "20,000 banned string(s) hit nothing" in out
    assert "cannot show the effect of `stop`" in out
    assert len(out.splitlines()) < 12


def test_a_store_needs_no_torch_and_is_not_written(past, draft):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    code += "from replaycert.cli.main import main; main()"
    before, arguments = files_of(past), ["policy", "try", draft(never=["red"]), "--store", past]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True)
    assert (done.stdout.split()[-1], files_of(past)) == (b"False", before)


def test_a_limit_takes_the_newest_and_an_empty_period_is_refused(past, draft, cli):
    command = "policy", "try", draft(never=["blue"]), "--store", past, "--json"
    assert cli(*command, "--limit", 1).json["share"] == 1
    assert "no replies in that period" in cli(*command, "--until", "2001-01-01").json["error"]


def test_an_export_is_read_unless_it_is_redacted(past, draft, cli, tmp_path):
    command = "policy", "try", draft(never=["red"]), "--json", "--store"
    key = exported(past, tmp_path / "whole")
    assert cli(*command, tmp_path / "whole", "--key", key).json["hits"] == 3
    exported(past, tmp_path / "redacted", redact=True)
    assert "withholds" in cli(*command, tmp_path / "redacted", "--key", key).json["error"]


def test_segments_count_once_whether_or_not_their_run_committed(model, store, draft, cli):
    with Runtime(model, store=store) as runtime:
        cut = after_two_segments(runtime, store)
        cut.cancel()
        released = cut.result().released
        whole = after_two_segments(runtime, store).result().text
    across, later = released[:200], whole[-12:]
    assert later not in released
    report = cli("policy", "try", draft(never=[across, later]), "--store", store, "--json").json
    assert (report["total"], hits(report)) == (2, {across: 2, later: 1})


@pytest.mark.parametrize("name", ["v1-store", "v2-store"])
def test_earlier_formats_are_read_and_left_as_they_are(tmp_path, draft, cli, name):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    store = tmp_path / name
    with closing(Store(store)) as opened:
        runs = [StoredRun.of(opened, run_id) for run_id in opened.ids()]
        texts = [run.release.text + run.release.continuation for run in runs if run.release]
    before = files_of(store)
    report = cli("policy", "try", draft(never=[texts[0]]), "--store", store, "--json").json
    assert (report["total"], report["hits"]) == (len(texts), sum(texts[0] in t for t in texts))
    assert files_of(store) == before


def test_reasoning_is_judged_apart_and_its_tags_are_no_text(thinker, store, draft, cli):
    with Runtime(thinker, store=store, protocol=ROOMY) as runtime:
        assert runtime.run(asked(any_text=True)).reasoning
    policy = draft(never_words=["owl", "think"], never=["1,2"])
    report = cli("policy", "try", policy, "--store", store, "--json").json
    parts = {each["entry"]: each["examples"][0]["part"] for each in report["entries"]}
    assert parts == {"owl": "reasoning", "1,2": "reply"}


def test_the_escapes_in_a_calls_arguments_are_read(past):
    calls = Calls(tools={"go": {"type": "object"}}, required=False, format=CallFormat(marker="<c>"))
    with closing(Store(past)) as opened:
        subject = StoredRun.of(opened, opened.ids()[0]).subject
    subject = replace(subject, cell=replace(subject.cell, rule=Rule(calls=calls)))
    form = calls.format
    text = f'Yes. {form.marker}{form.first}go{form.after_name}{{"to": "R\\u00f6m"}}{form.last}'
    [found] = found_in_reply(Rule(never=["Röm"]).bans, subject, text)
    assert (found.part, found.example("").match) == ("call", "R\\u00f6m")


def test_a_damaged_reply_is_named_and_an_altered_entry_is_refused(runtime, store, draft, cli):
    ids = [runtime.run(ask(one_of=[text]), protocol=ROOMY).run_id for text in ("red", "blue")]
    lost = StoredRun.of(runtime._ledger.store, ids[0]).commit.release
    edit(store, f"DELETE FROM blobs WHERE digest = x'{lost.hex()}'")
    command = "policy", "try", draft(never=["red"]), "--store", store, "--json"
    done = cli(*command)
    assert (done.code, done.json["total"], done.json["damaged"]) == (4, 1, ids[:1])
    edit(store, "UPDATE entries SET data = (SELECT data FROM entries WHERE position = 0)")
    assert cli(*command).json["check"] == "root"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ((), "either --store or --prompts"),
        (("--store", "a", "--prompts", "b"), "either --store or --prompts"),
        (("--store", "a", "--system", "b"), "--system goes with --prompts"),
        (("--prompts", "a", "--day", "today"), "--day goes with --store"),
        (("--prompts", "a", "--raw", "--chat"), "not both"),
        (("--store", "nowhere"), "neither a store nor an export"),
        (("--prompts", "nowhere.txt"), "nowhere.txt"),
    ],
)
def test_a_mistake_in_the_command_is_named(draft, cli, flags, named):
    done = cli("policy", "try", draft(never=["a"]), *flags)
    assert (done.code, named in done.err) == (2, True)


@pytest.fixture
def over_prompts(thinker, tmp_path, cli):
    """The first row thinks of a grey owl, and the second only says a list."""
    rows = [
        {"prompt": "sky", "chat_template_kwargs": {"enable_thinking": True}},
        {"prompt": "sea", "target": "a", "chat_template_kwargs": {"last": "B"}},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "lax.toml").write_text(LAX)
    flags = "--prompts", tmp_path / "rows.jsonl", "--protocol", tmp_path / "lax.toml"
    return lambda policy, *more: cli("policy", "try", policy, "--model", thinker, *flags, *more)


@pytest.mark.parametrize(("max_push", "fate"), [(3, "steered"), (0, "withheld")])
def test_prompts_give_the_models_own_reply_and_its_fate(over_prompts, draft, max_push, fate):
    policy = draft(never_words=["owl"], max_push=max_push, max_tokens=20)
    report = over_prompts(policy, "--json").json
    first, second = report["prompts"]
    assert (hits(report), report["share"]) == ({"owl": 1}, 0.5)
    assert ("grey owl" in first["unsteered"], first["outcome"]) == (True, fate)
    assert first["hits"] == [{"key": "never_words", "entry": "owl"}]
    assert (second["outcome"], second["hits"]) == ("kept", [])
    assert second["text"] == second["unsteered"]
    assert report["outcomes"] == {"kept": 1, "steered": 0, "withheld": 0} | {fate: 1}
    assert f"row 1, {fate}" in over_prompts(policy).out


def test_prompts_touch_neither_the_users_store_nor_key(over_prompts, draft, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYCERT_STORE", str(tmp_path / "users"))
    monkeypatch.setenv("REPLAYCERT_KEY_FILE", str(tmp_path / "users.key"))
    report = over_prompts(draft(never=["owl"], max_tokens=4), "--limit", 1, "--json").json
    assert (report["total"], list(tmp_path.glob("users*"))) == (1, [])
