"""A model thinks when it is asked to. Its reasoning is held to the bans, and not to the form."""

from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from replaycert import BadInput, Cell, Runtime, Sampling, verify_log
from replaycert.abi.action import Action
from replaycert.audit.piece_reader import PieceReader
from replaycert.audit.reply_check import why_refused
from replaycert.certs.obey import Obey
from replaycert.certs.reply import Reply, Token
from replaycert.engine import rule_executor
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.tokens import Tokens
from replaycert.rules.reasoning import ReasoningSplitter, ReasoningTags
from tests import chat_templates as templates
from tests.rules.asking import END, ROOMY, exported
from tests.tiny import make_config, make_tokenizer
from tests.verify import second_verifier

TEMPLATE = (
    "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}"
    "{{ last | default('A') | replace('+', '<think>') }}"
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)
REASONING = " grey owl of the north"
SCRIPT = [
    "A",
    "<think>",
    *REASONING.replace(" ", "|Ġ").split("|")[1:],
    "</think>",
    *"Ċ[1,2]",
    "</s>",
]
LIST = {"type": "array", "items": {"type": "integer"}}


def tokenizer_with(tags):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    if tags != "spelt":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=tags == "special")
    return tokenizer


def save_thinker(folder, tags="added"):
    """A Llama whose blocks add nothing, so that each token of the script leads to the next."""
    tokenizer = tokenizer_with(tags)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(make_config(tokenizer, "llama"))
        for block in model.model.layers:
            block.self_attn.o_proj.weight.zero_()
            block.mlp.down_proj.weight.zero_()
        read, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        head *= 0.1
        leads = [(*pair, 0.25) for pair in pairwise(SCRIPT)]
        seconds = [("Ġgrey", "Ġfox"), ("Ġfox", "Ġof"), (",", "3"), ("3", "]"), ("B", "[")]
        seconds += pairwise(",{}]")
        for before, after, pull in leads + [(*pair, 0.21) for pair in seconds]:
            ids = tokenizer.convert_tokens_to_ids([before, after])
            head[ids[1]] += pull * read[ids[0]]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["added", "special"])
def thinker(request, tmp_path_factory):
    model = save_thinker(tmp_path_factory.mktemp("thinker"), request.param)
    with Runtime(model, store=tmp_path_factory.mktemp("log") / "store", protocol=ROOMY) as runtime:
        yield runtime


def asked(last="A", begun=None, thinks=True, **rule):
    messages = [{"role": "user", "content": "sky"}]
    messages += [{"role": "assistant", "content": begun}] if begun else []
    settings = {"enable_thinking": thinks, "last": last}
    rule = {"max_tokens": 20} | (rule or {"any_text": True})
    return Cell.parse({"messages": messages, "chat_template_kwargs": settings, "rule": rule})


def pieces_of(runtime, outcome):
    store = runtime._ledger.store
    pieces = PieceReader(outcome.run_id, store.blobs).read(store)
    return [(each.reasoning, each.text) for each in pieces]


@pytest.mark.parametrize(
    ("cell", "reasoning", "text"),
    [
        (asked(), REASONING, "[1,2]"),
        (asked(json_schema=LIST), REASONING, "[1,2]"),
        (asked("A+", json_schema=LIST), REASONING, "[1,2]"),
        (asked("B", json_schema=LIST), None, "[1,2]"),
        (asked(begun="<think> grey owl", json_schema=LIST), " of the north", "[1,2]"),
        (asked(thinks=False, any_text=True), None, "\n[1,2]"),
        (asked(regex=r"\[1,[34]\]"), REASONING, "[1,3]"),
        (asked(one_of=["[1,3]", "no"]), REASONING, "[1,3]"),
        (asked(never=["owl"], json_schema=LIST), REASONING.replace("owl", "fox"), "[1,2]"),
        (asked(never_words=["think"]), REASONING, "[1,2]"),
        (asked(any_text=True, stop=["owl", "\n", "<", ","]), REASONING, "[1"),
        (asked(json_schema=LIST, stop=["owl"]), REASONING, "[1,2]"),
    ],
)
def test_reasoning_comes_apart_from_the_answer(thinker, cell, reasoning, text):
    outcome = thinker.run(cell)
    assert (outcome.status, outcome.reasoning, outcome.text) == ("committed", reasoning, text)
    reasonings, texts = zip(*pieces_of(thinker, outcome), strict=True)
    assert ("".join(reasonings), "".join(texts)) == (reasoning or "", text)


@pytest.mark.parametrize("required", [False, True])
def test_it_thinks_first_and_then_calls(thinker, required):
    layout = {"marker": "[", "first": "", "after_name": ",", "between": None, "last": "]"}
    calls = {"tools": {"1": {"type": "object"}}, "required": required, "format": layout}
    outcome = thinker.run(asked(calls=calls, never=["x"]))
    assert (outcome.reasoning, outcome.text) == (REASONING, "[1,{}]")


def test_a_steered_step_has_its_place_in_the_answer(thinker):
    outcome = thinker.run(asked(never=["owl"], regex=r"\[1,[34]\]"))
    assert [outcome.text[each.start : each.end] for each in outcome.steered] == ["", "3"]


def test_a_reply_may_run_out_of_tokens_while_it_thinks(thinker):
    free = thinker.run(asked(any_text=True, max_tokens=3))
    assert (free.ending, free.reasoning, free.text) == ("limit", " grey owl", "")
    formed = thinker.run(asked(json_schema=LIST, max_tokens=3))
    assert (formed.status, formed.reason, formed.text) == ("abstained", "length", None)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (asked(one_of=["no"], max_tokens=4), "length"),
        (asked(one_of=["[1,2]", "[1,3]"], never=["2"]), "push"),  # which is infinite
        (asked(one_of=["[1,2]", "[1,3]"], never=["2", "owl"]), "push"),
    ],
)
def test_both_verifiers_agree_that_no_choice_could_follow_the_reasoning(
    thinker, tmp_path, monkeypatch, cell, reason
):
    monkeypatch.setattr("replaycert.engine.segments.TOKENS", 1)
    outcome = thinker.run(cell)
    assert (outcome.status, outcome.reason) == ("abstained", reason)
    key = exported(thinker._ledger.store.folder, tmp_path / "export")
    assert verify_log(tmp_path / "export", key=key).status == "verified"
    assert second_verifier.verify(tmp_path / "export", key)


def test_reasoning_is_released_in_segments_and_a_form_is_not(thinker, monkeypatch):
    monkeypatch.setattr("replaycert.engine.segments.TOKENS", 1)
    *earlier, last = pieces_of(thinker, thinker.run(asked(json_schema=LIST)))
    assert [each for each in earlier if any(each)] == [
        (word, "") for word in (" grey", " owl", " of", " the")
    ]
    assert last == (" north", "[1,2]")


def test_a_write_that_later_words_show_to_garble_abstains_and_does_not_fail_closed(tmp_path):
    cell = asked(begun="[7,", never_words=["think", "1,"], max_push=30, max_tokens=12)
    cell = replace(cell, sampling=Sampling(temperature=1.5, min_p=0.1, seed=119))
    model = save_thinker(tmp_path / "model")
    with Runtime(model, store=tmp_path / "store", protocol=ROOMY) as runtime:
        for outcome in runtime.run(cell), runtime.certify(cell):
            assert (outcome.status, outcome.reason) == ("abstained", "push")


def test_both_verifiers_and_a_replay_agree(thinker, tmp_path):
    thinker.run(asked(never=["owl"], regex=r"\[1,[34]\]"))
    key = exported(thinker._ledger.store.folder, tmp_path / "export")
    assert verify_log(tmp_path / "export", key=key, replay=True).status == "verified"
    assert second_verifier.verify(tmp_path / "export", key)


def test_the_audit_refuses_a_segment_that_reaches_into_a_form(tmp_path, monkeypatch):
    def too_late(matcher, start, clear):
        return 9 if clear > 9 and not start else None

    monkeypatch.setattr(rule_executor, "segment_end", too_late)
    with Runtime(save_thinker(tmp_path / "model"), store=tmp_path / "store") as runtime:
        outcome = runtime.run(asked(json_schema=LIST))
    assert (outcome.status, outcome.reason) == ("failed_closed", "segment")


def subject_of(cell, tags="added", template=TEMPLATE, version=3):
    tokenizer = tokenizer_with(tags)
    tokenizer.chat_template = template
    tokens = Tokens(tokenizer, len(tokenizer), 600, (END,))
    return tokens, tokens.subject(cell, bytes(32), "2026-01-01", version)


@pytest.mark.parametrize("tags", ["added", "special", "spelt"])
@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("<think> no\n</think>\n\n[1]", "token"),
        ("\n[1]", "token"),
        ("<think> no</think> no", "miss"),
        ("<think> no", "miss"),
        ("<thin[1]", "miss"),
        ("[1]<think></think>", "miss"),
    ],
)
def test_the_masks_hold_only_the_answer_to_the_form(tags, text, ending):
    tokens, subject = subject_of(asked(json_schema=LIST, max_tokens=40), tags)
    matcher = ReplyMatcher(tokens.grammars.of(subject))
    for token in [*tokens.tokenizer.encode(text, add_special_tokens=False), END]:
        if matcher.ending is None:
            matcher.take(token)
    assert matcher.ending == ending


@pytest.mark.parametrize("required", [False, True])
def test_reasoning_may_speak_of_a_call_and_opens_none(required):
    calls = {"tools": {"f": {"type": "object"}}, "required": required, "format": {"marker": "<c>"}}
    tokens, subject = subject_of(asked(calls=calls, never=["x"], max_tokens=80))
    matcher = ReplyMatcher(tokens.grammars.of(subject))
    text = '<think>use <c>, no?</think>\n\n<c>{"name": "f", "arguments": {}}'
    for token in [*tokens.tokenizer.encode(text, add_special_tokens=False), END]:
        assert matcher.ending is None
        matcher.take(token)
    assert matcher.ending == "token"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("<think>a fox</think>[1]", None),
        ("<think>an owl</think>[1]", "never"),
        ("<think>[1]</think>no", "JSON"),
        ("<think>[1]", "JSON"),
        ('<think></think>["\\u006fwl"]', "never"),
    ],
)
def test_the_validator_judges_each_part(text, key):
    tokens, subject = subject_of(asked(json_schema={"type": "array"}, never=["owl", "think"]))
    reply = Reply(b"", (Token(5, text.encode()), Token(END, b"</s>")), "token", (), 3)
    obey = Obey(ROOMY, tokens.grammars.terms(subject))
    refusal = why_refused(subject, obey, Action(torch.zeros(0, 1, 8).numpy(), (0,), ()), reply)
    assert key in refusal.cause if key else refusal is None


def test_only_a_rule_of_this_format_thinks_and_only_when_asked():
    cell = replace(asked(), chat_template_kwargs={"enable_thinking": True})
    always, opened = templates.ALWAYS_OPEN, ReasoningTags("<think>", "</think>", is_open=True)
    assert subject_of(cell, template=always)[1].reasoning_tags == opened
    assert (
        subject_of(replace(cell, chat_template_kwargs=None), template=always)[1].reasoning_tags
        is None
    )
    assert subject_of(cell, version=2)[1].reasoning_tags is None
    assert subject_of(replace(cell, rule=None, target="red"))[1].reasoning_tags is None
    with pytest.raises(BadInput, match="leaves its reasoning open"):
        subject_of(asked(begun="<think> grey", thinks=False))


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    "text", ["\n<think>\na\n\n</b>é\n</think>\n\n b</think>", "<thin", "<b>", "<think>a</thi", ""]
)
def test_the_pieces_add_up_however_a_reply_is_cut(text, is_open):
    reasoning_tags = ReasoningTags("<think>", "</think>", is_open)
    for size in range(1, len(text) + 2):
        splitter = ReasoningSplitter(reasoning_tags)
        parts = [splitter.read(text[at : at + size]) for at in range(0, len(text), size)]
        parts.append(splitter.read("", is_last=True))
        assert tuple(map("".join, zip(*parts, strict=True))) == reasoning_tags.split(text)
