import pytest

from replaycert import EvidenceError, verify_log
from tests.reading.logs import edit, listed
from tests.records import asking


@pytest.mark.parametrize(
    ("text", "found"),
    [("STRASSE", [0]), ("cafe\u0301", [0]), ("%", [1]), ("_.*'", [1]), ("e", [0, 1]), ("z", [])],
)
def test_a_search_ignores_case_and_takes_text_as_text(text, found, ledger, store, cli):
    ids = [asking(ledger, "Straße CAFÉ"), asking(ledger, "100% sure_.*'")]
    assert listed(cli, "--store", store, "--search", text) == [ids[each] for each in found]


def test_a_search_finds_a_turkish_name_in_any_case(ledger, store, cli):
    run_id = asking(ledger, "\u0130lker Y\u0131ld\u0131z")
    assert listed(cli, "--store", store, "--search", "ilker YILDIZ") == [run_id]


@pytest.mark.parametrize("source", ["store", "whole"])
def test_it_covers_every_message_and_the_reply(source, desk, cli):
    def search(text, *flags):
        return listed(cli, *desk.flags(source), "--search", text, *flags)

    assert search("Small Owl") == search("old green") == [desk.chat.run_id]
    assert search("owlred") == search("small owl", "--id", "7") == []
    assert desk.steered.run_id in search(desk.steered.text.upper())


def test_what_cannot_be_searched_is_refused(desk, cli):
    assert cli("log", "list", *desk.flags("redacted"), "--search", "owl").code == 2
    assert cli("log", "list", *desk.flags("store"), "--search", "").code == 2


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE texts SET text = CAST('x' AS BLOB) WHERE position = 0",
        "UPDATE texts SET text = CAST('x' AS BLOB) WHERE position > 0",
        "UPDATE texts SET cell = CAST('x' AS BLOB)",
        "UPDATE texts SET salt = x'00'",
        "UPDATE texts SET run = 1",
        "DELETE FROM texts WHERE position > 0",
        *(f"INSERT INTO texts VALUES ({at}, 0, x'', NULL, x'78')" for at in (-1, 1, 10**6)),
    ],
)
def test_verify_checks_the_text_index_both_ways(statement, ledger, store):
    asking(ledger, "one")
    edit(store, statement)
    with pytest.raises(EvidenceError, match="`index`"):
        verify_log(store)


def test_a_run_is_not_listed_on_the_word_of_the_index(ledger, store, cli):
    asking(ledger, "one")
    edit(store, "UPDATE texts SET text = CAST('two' AS BLOB)")
    done = cli("log", "list", "--store", store, "--search", "two", "--json")
    assert (done.code, done.json["runs"]) == (4, [])
