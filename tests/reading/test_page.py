from html.parser import HTMLParser

import pytest

from replaycert.reading import run_card
from replaycert.reading.wording import Turn
from tests import records
from tests.reading.logs import FALLBACK, at, edit, three_days


class Parsed(HTMLParser):
    """The tags of a page, and its text by the tag or class that directly holds it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces, self.bars, self._holder = set(), [], [], None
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
    assert desk.steered.text[step.start : step.end] in found.within("mark")
    assert found.within("token")[:2] == [step.token, " grey"]
    for said in (
        "1 of 1 run was steered",
        "whole reply is certified",
        'never hold "grey"',
        "laxer than standard",
    ):
        assert said in found.text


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
    assert found.within("reply") == found.within("token") == []
    assert "' grey'" not in found.text
    assert f"the operator's text and not the model's: {FALLBACK}" in found.text
    assert ("sends the policy's fallback" in found.text) == (status == "abstained")


def test_a_redacted_export_gives_the_page_without_the_text(desk, page):
    found = page(*desk.flags("redacted"))
    assert "3 of 4 runs were steered" in found.text
    assert "This export is redacted" in found.text
    assert not any(said in found.text for said in ("sky", "grey", "<b>turns", FALLBACK))


def test_it_counts_over_time_and_says_what_it_leaves_out(ledger, page):
    ids = three_days(ledger)
    with at("2026-03-15T00:30"):
        ledger.start(records.TERMS, records.SUBJECT).decide("deadline")
    found = page("--limit", 2)
    assert len(found.bars) == 26
    assert [bar for bar in found.bars if "0 runs" not in bar] == [
        "2026-03-13 23:00: 1 run, 1 steered",
        "2026-03-14 00:00: 1 run, 1 steered",
        "2026-03-14 23:00: 1 run, 1 steered",
        "2026-03-15 00:00: 2 runs, 1 steered",
    ]
    assert "the newest 2 of 5 runs" in found.text
    assert [found.text.count(run_id) for run_id in ids] == [1, 1, 1, 2]
    assert 'the unsteered model found "b" likeliest' in found.text
    with at("2076-01-01T00:00"):
        records.committed(ledger)
    assert 50 < len(page().bars) <= 62
    assert "There are no such runs" in page("--day", "2020-01-01").text


def test_long_conversations_are_bounded():
    turns = run_card._bounded([Turn("user", f"{n} " + "x" * 5000 + " end") for n in range(100)])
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
