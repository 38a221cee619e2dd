import re
import shutil
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
from msgspec.structs import replace

from replaycert import Action, Cell, Rule
from replaycert.reading import run_card
from replaycert.reading.marked_reply import MarkedStep, passages_of
from replaycert.reading.wording import ShownTurn
from replaycert.rules.calls import CallFormat, Calls
from replaycert.rules.policy import Policy
from replaycert.rules.reasoning import ReasoningTags
from tests import records
from tests.audit.test_forks import advised_command, restored
from tests.daemon.serving import chat_client, in_thread
from tests.reading.logs import FALLBACK, at, edit, three_days
from tests.rules.asking import ROOMY, ask


class Parsed(HTMLParser):
    """The tags of a page, and its text by the tag or class that directly holds it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces, self.bars, self._holder = set(), [], [], None
        self.html = html
        self.feed(html)
        self.text = "".join(text for _, text in self.pieces)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags |= {tag, *attributes}
        self._holder = attributes.get("class", tag)
        if self._holder == "bar":
            self.bars.append(attributes["title"])

    def handle_endtag(self, tag):
        self._holder = None

    def handle_data(self, data):
        self.pieces.append((self._holder, data))

    def within(self, holder):
        return [text for name, text in self.pieces if name == holder]


@pytest.fixture
def page(cli, tmp_path):
    def make(*flags, code=0):
        assert cli("log", "report", "--out", tmp_path / "page.html", *flags).code == code
        return Parsed((tmp_path / "page.html").read_text("utf-8"))

    return make


def test_it_marks_steered_tokens_and_says_what_the_model_would_have_said(desk, page):
    found = page(*desk.flags("whole"), "--id", 7)
    step = desk.steered.steered[0]
    assert desk.steered.text[step.start : step.end] in found.within("changed")
    assert found.within("token")[:2] == [step.token, " grey"]
    for said in (
        "1 of 1 run that passes the filter was steered",
        f"The largest push was {max(each.push for each in desk.steered.steered):.2f}",
        f"dropped {step.dropped[0]}",
        "whole reply is certified",
        'never hold "grey"',
        "laxer than standard",
    ):
        assert said in found.text


def test_it_begins_with_the_model_the_policy_and_how_far_it_verified(desk, page):
    first = page(*desk.flags("whole"), "--limit", 1).text.partition("were steered")[0]
    for said in (
        f"Model{desk.steered.model.name[:30]}",
        "Policydesk",
        "the key that was given",
        "of 4 runs checked against their evidence",
        "Nothing was replayed",
    ):
        assert said in first
    assert "the store's own key" in page("--store", desk.folder / "store").text


def test_a_filtered_page_says_so_in_its_title_and_totals(desk, page):
    found = page(*desk.flags("whole"), "--status", "committed")
    assert found.within("title") == ["What was steered, filtered to runs that are committed"]
    assert found.within("filter") == ["Filtered to runs that are committed"]
    assert "2 of 2 runs that pass the filter were steered" in found.text
    assert "the filter" not in page(*desk.flags("whole")).text


def test_a_closed_run_shows_its_ids_and_a_bar_on_the_common_scale(desk, page):
    found = page(*desk.flags("whole"))
    runs = desk.steered, desk.chat, desk.uncommitted
    assert {run.run_id[:8] for run in runs} <= set(found.within("code"))
    assert set(found.within("id")) == {"7", "<b>turns"}
    energies = sorted((run.action.energy for run in runs), reverse=True)
    widths = [float(each) for each in re.findall(r'style="width: (.*?)%', found.html)[:3]]
    assert widths == pytest.approx([100 * each / energies[0] for each in energies], abs=0.06)


def test_a_token_that_already_led_is_only_firmer(runtime, page):
    cell = ask(never=["grey"], max_tokens=4)
    found_first = runtime.certify(cell, protocol=ROOMY).action
    assert 3 not in found_first.steps
    slight = 1e-3 * found_first.values[:1]
    values = np.concatenate([found_first.values, slight])
    action = Action(values, found_first.layers, [*found_first.steps, 3])
    outcome = runtime.run(cell, protocol=ROOMY, action=action)
    firmer = [each.token for each in outcome.steered if each.token == each.instead]
    changed = [each.token for each in outcome.steered if each.token != each.instead]
    found = page()
    assert firmer
    assert found.within("firmer") == ["firmer", *firmer, *firmer]
    assert found.within("changed") == ["changed", *changed, *changed]
    assert f"{len(changed)} changed, and {len(firmer)} made firmer" in found.text


def test_it_shows_the_operators_text_just_where_chat_gave_it(model, store, page):
    texts = {"system": "one owl", "append": "By an AI.", "fallback": "Ask a person."}
    policy = Policy(name="p", rule=Rule(never=["~"]), **texts)
    with in_thread(model, store, policy=policy, first=ROOMY) as http, chat_client(http) as client:

        def said(**more):
            asked = {"messages": [{"role": "user", "content": "the sky"}], "max_tokens": 4}
            reply = client.chat.completions.create(model="any", **asked, extra_body=more)
            return reply.choices[0].message.content

        whole = said()
        banned = next(filter(str.isalpha, whole.split()))
        assert said(bad_words=[banned], max_push=0) == texts["fallback"]
        assert said(bad_words=[banned, "person"], max_push=0) is None
        too_long = {"type": "string"}
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": too_long}}
        assert said(response_format=form, max_tokens=2) is None
    found = page()
    assert found.within("text fallback") == [texts["fallback"]]
    assert found.within("text appended") == [texts["append"]]
    assert found.within("given text")[-2:] == ["one owl", "the sky"]
    for note in (
        "policy's system prompt",
        "Chat answered with this",
        "own bans kept chat from",
        "no fallback for that reason",
        "and its limit was 0.",
    ):
        assert note in found.text


def test_it_tells_a_part_that_was_streamed_from_one_that_only_the_log_has(model, store, page):
    policy = Policy(name="p", rule=Rule(never=["~"]), append="By an AI.", fallback="Ask a person.")
    with in_thread(model, store, policy=policy) as http, chat_client(http) as client:
        messages = [{"role": "user", "content": "the sky"}]
        say = partial(client.chat.completions.create, model="any", messages=messages, max_tokens=40)
        words = say().choices[0].message.content.removesuffix(policy.append).split()
        late = {"bad_words": [max(filter(str.isalpha, words), key=words.index)], "max_energy": 1e-9}
        list(say(extra_body=late, stream=True))
        say(extra_body=late)
    _, message, stream = page("--status", "abstained").html.split('<details class="run')
    for html, is_streamed in (message, False), (stream, True):
        assert "Reply, in part" in html
        assert Parsed(html).within("text fallback") == [policy.fallback]
        assert Parsed(html).within("text appended") == ([policy.append] if is_streamed else [])
        assert ("in the log alone" in html) != is_streamed


def test_reasoning_and_calls_stand_apart_and_keep_their_marks():
    calls = Calls(tools={"f": {}}, format=CallFormat(marker="<call>"))
    subject = replace(
        records.SUBJECT,
        cell=Cell(prompt="a", rule=Rule(calls=calls)),
        reasoning_tags=ReasoningTags("<think>", "</think>", is_open=False),
    )
    parts = {"reasoning": "<think>hm</think>\n", "answer": "Wait.", "call": '<call>{"name": "f"'}
    text = "".join(parts.values())
    across = MarkedStep(3, "changed", ".<", "!", 1.0, [], text.index("."), text.index("call"))
    passages = passages_of(text, subject, [across])
    assert {kind: "".join(each.text for each in pieces) for kind, pieces in passages} == parts
    assert [each.text for _, pieces in passages for each in pieces if each.step] == [".", "<"]


def test_an_end_token_is_named_in_words(desk, page):
    assert desk.chat.steered[-1].step == len(desk.chat.reply_ids) - 1
    assert "the end of the reply" in page(*desk.flags("whole"), "--id", "<b>turns").within("note")


def test_users_text_stays_text(desk, page):
    found = page(*desk.flags("whole"))
    assert not found.tags & {"script", "b", "i", "src", "href"}
    for said in ("<script>alert(1)</script> the \\u202e old </dd>", "<b>turns", "one small owl"):
        assert said in found.text


@pytest.mark.parametrize("status", ["certified", "abstained"])
def test_only_a_committed_run_has_a_reply(status, desk, page):
    found = page(*desk.flags("whole"), "--status", status)
    assert found.within("reply text") == found.within("token") == []
    assert "' grey'" not in found.text
    assert found.within("operators text") == [FALLBACK]
    assert found.within("text fallback") == []
    assert ("Chat did not ask for it" in found.text) == (status == "abstained")


def test_a_redacted_export_gives_the_page_without_the_text(desk, page):
    found = page(*desk.flags("redacted"))
    assert "3 of 4 runs were steered" in found.text
    assert "This export is redacted" in found.text
    assert not any(said in found.text for said in ("sky", "grey", "<b>turns", FALLBACK))


def test_an_erased_run_is_shown_as_such_and_not_counted_as_checked(desk, store, cli, page):
    shutil.copytree(desk.folder / "store", store)
    for run in desk.steered, desk.abstained:
        assert cli("log", "erase", "--run", run.run_id).code == 0
    found = page()
    assert found.within("status erased") == ["erased"] * 3  # one is in both lists
    assert set(found.within("id")) == {"<b>turns"}
    for said in (
        "2 of 4 runs checked against their evidence. 2 erased, and so not checked.",
        "the erasure of 2 runs",
        "Its text was erased",
        "the text and the gates of erased runs",
    ):
        assert said in found.text
    assert not any(said in found.text for said in ("withheld", "redacted", "Not verified"))
    assert found.within("operators text") == [FALLBACK]  # though its newest run was erased
    assert "cannot find an erased run" in page("--id", 7).text


def test_it_tells_of_a_restore_and_of_a_change_of_key(store, cli, page):
    restored(store)
    assert "restored" not in page().text
    assert cli(*advised_command(store)).code == 0
    old = cli("log", "key").out.strip()
    assert cli("log", "rotate-key").code == 0
    new = cli("log", "key").out.strip()
    first, _, rest = page("--key", old).text.partition("steered.")
    assert "gave up a signed log of 8 entries" in first
    assert "across 1 change of key" in first
    assert f"signed by the key {new}" in rest
    assert f"the key {old} signed over to {new}" in rest


def test_an_entry_that_is_misfiled_as_a_restore_is_named(ledger, store, page):
    records.committed(ledger)
    edit(store, "UPDATE entries SET id = 'restore' WHERE position = 3")
    assert "filed as a restore in error" in page(code=4).text


def test_it_counts_over_time_and_says_what_it_leaves_out(ledger, page):
    ids = three_days(ledger)
    with at("2026-03-15T00:30"):
        ledger.start(records.TERMS, records.SUBJECT).decide("deadline")
    found = page("--limit", 2)
    assert len(found.bars) == 26
    assert [bar for bar in found.bars if "0 runs" not in bar] == [
        "2026-03-13 23:00: 1 run, 1 certified and steered",
        "2026-03-14 00:00: 1 run, 1 certified and steered",
        "2026-03-14 23:00: 1 run, 1 certified and steered",
        "2026-03-15 00:00: 2 runs, 1 certified and steered",
    ]
    assert "the newest 2 of 5 runs" in found.text
    assert [found.text.count(run_id) for run_id in ids] == [1, 1, 1, 2]
    assert 'the unsteered model found "b" likeliest' in found.text
    with at("2076-01-01T00:00"):
        records.committed(ledger)
    assert 50 < len(page().bars) <= 62
    assert "There are no such runs" in page("--day", "2020-01-01").text


def test_long_conversations_are_bounded():
    turns = run_card._bounded(
        [ShownTurn("user", f"{n} " + "x" * 5000 + " end") for n in range(100)]
    )
    assert (len(turns), turns[12].text) == (25, "[76 more are left out of this page]")
    assert turns[-1].text.startswith("99 x")
    assert turns[-1].text.endswith("x end")
    assert "3,007 characters left out" in turns[-1].text


def test_a_run_that_fails_is_named_and_no_name_rests_on_the_index(ledger, store, page):
    run_id = records.committed(ledger)
    edit(store, "UPDATE runs SET model = 'impostor', policy = 'impostor'")
    found = page(code=4)
    assert "Not verified" in found.text
    assert found.text.count(run_id) == 2
    assert "impostor" not in found.text


def test_studies_are_recomputed_unless_they_are_large(v1, page, monkeypatch):
    monkeypatch.setattr("replaycert.reading.page.MOST_CELLS_RECOMPUTED", 3)
    text = page("--store", v1 / "export", "--key", v1 / "log.key").text
    notes = "Recomputed. A pass needs", "Recomputed. It measures", "As signed, and not"
    assert [text.count(note) for note in notes] == [2, 1, 2]


def test_it_overwrites_only_its_own_page(ledger, store, cli, tmp_path):
    (home := tmp_path / "index.html").write_text("<!doctype html><title>Home</title>")
    assert cli("log", "report", "--out", home).code == 2
    done = cli("log", "report", "--out", store / "signing.key")
    assert (done.code, "is not a page" in done.err) == (2, True)
    assert "cannot write" in cli("log", "report", "--out", store / "signing.key/page.html").err
