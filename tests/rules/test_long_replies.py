"""A reply may fill the context window, and its limits grow with it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from replaycert import BadInput, Runtime, verify_log
from replaycert.certs.reply import REPLY, Reply, Token
from replaycert.engine import token_sequence
from replaycert.engine.window import Window
from replaycert.rules import banned_text, normalising
from replaycert.rules.rule import Rule
from replaycert.rules.validator import breach
from replaycert.runtime.requests import make_subject
from tests.rules.asking import ROOMY, ask, exported
from tests.verify import second_verifier

NO_OWL = {"never_words": ["owl"], "max_push": 50}
ENERGY = 0.02


@pytest.fixture(scope="module")
def wide(model_of):
    return model_of(max_position_embeddings=4096)


def test_one_of_2100_tokens_outspends_a_short_one_and_verifies_and_replays(wide, store, tmp_path):
    protocol = ROOMY.extend(name="thrifty", limits={"reply_energy": ENERGY})
    with Runtime(wide, store=store, protocol=protocol) as runtime:
        outcome = runtime.run(ask(max_tokens=2100, **NO_OWL))
    assert (outcome.status, len(outcome.reply_ids)) == ("committed", 2100)
    assert outcome.action.energy > ENERGY
    verify_log(store, replay=True, model=wide)
    key = exported(store, tmp_path / "export")
    assert len(second_verifier.verify(tmp_path / "export", key)) == 1


def test_a_finder_that_spent_ahead_of_the_reply_would_be_caught(model, store, monkeypatch):
    room = Window.room.fget
    monkeypatch.setattr(Window, "room", property(lambda own: room(own)._replace(energy=99.0)))
    protocol = ROOMY.extend(name="thrifty", limits={"reply_energy": ENERGY / 2})
    with Runtime(model, store=store, protocol=protocol) as runtime:
        outcome = runtime.run(ask(max_tokens=500, **NO_OWL))
    assert (outcome.status, outcome.reason) == ("failed_closed", "limits")


def test_format_2_keeps_its_limits():
    reply = Reply(bytes(32), (Token(2, b"a"),) * 2049, "limit", ())
    with pytest.raises(BadInput, match="2048"):
        REPLY.write(reply, 2)
    assert REPLY.read(replace(reply, version=3).blob, 3).tokens == reply.tokens
    rule, text = Rule(never=["x"]), "a" * (2**17 + 1)
    assert (breach(rule, text, version=2), breach(rule, text)) == ("max_tokens", None)


PARTS = st.sampled_from([*"ab i*-\u0301\u0307\u200b猫犬", "a ", "b a", "猫犬"])
TEXTS = st.lists(PARTS, min_size=1, max_size=30).map("".join)
BANS = st.lists(st.lists(PARTS, min_size=1, max_size=3).map("".join), max_size=2)


@settings(max_examples=400)
@given(BANS, BANS, TEXTS, st.integers(1, 5))
def test_a_text_that_is_read_in_pieces_has_the_same_ban(never, words, text, piece):
    whole = banned_text.BanList(never, words).found_in(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(banned_text, "PIECE", piece)
        patch.setattr(normalising, "PIECE", piece)
        assert banned_text.BanList(never, words).found_in(text) == whole


def test_a_rule_is_compiled_once_whatever_room_the_prompt_leaves(runtime):
    def grammar(tokens):
        subject = make_subject(runtime._source, ask(regex="(red ){6}", max_tokens=tokens))
        return runtime._source.tokens.grammars.of(subject)

    first, second = grammar(100), grammar(200)
    assert first._start is second._start
    assert (first.rule.max_tokens, second.rule.max_tokens) == (100, 200)
    with pytest.raises(BadInput, match="needs more than 2 tokens"):
        grammar(2)


def test_wrong_drafts_add_only_a_part_to_the_kv_cache(runtime, monkeypatch):
    dead, take = [], token_sequence.TokenSequence._take

    def watched(own, rows, result, writes):
        dead.append(result.kept.cache.dead)
        return take(own, rows, result, writes)

    monkeypatch.setattr(token_sequence.TokenSequence, "_take", watched)
    cell = ask(any_text=True, max_tokens=200)
    text, unbounded = runtime.run(cell).text, max(dead)
    dead.clear()
    monkeypatch.setattr(token_sequence, "DEAD_SLOTS", 0)
    assert runtime.run(cell).text == text
    assert max(dead) <= 200 // 4 + 7 < unbounded
