"""Whose turn a message is, and where the model's own turn ends."""

import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from replaycert import BadInput, Cell, Rule, Runtime, verify_log
from replaycert.model.source import ModelSource
from replaycert.model.tokenizer import hash_tokenizer
from replaycert.model.tokens import Tokens
from replaycert.runtime.requests import make_subject
from tests import chat_templates as templates
from tests.cells import log_size
from tests.tiny import make_tokenizer

ANY_ROLE = "{% for m in messages %}<{{ m['role'] }}>{{ m['content'] }}{% endfor %}<assistant>"
PROSE = "You are a helpful assistant."


def with_template(model, folder, template):
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


def after(role):
    messages = [{"role": role, "content": "sea"}, {"role": "user", "content": "sky"}]
    return {"messages": messages, "target": "red"}


@pytest.mark.parametrize("role", ["asistant", "User", "helpful", "content"])
def test_a_role_that_nothing_knows_is_refused_by_name(role, model, tmp_path, store):
    folder = with_template(model, tmp_path / "model", PROSE + ANY_ROLE)
    with Runtime(folder) as runtime, pytest.raises(BadInput, match=f"1 has the role '{role}'"):
        runtime.run(after(role))
    assert log_size(store) == 0


@pytest.mark.parametrize(
    ("role", "naming"),
    [
        ("developer", ""),
        ("function", ""),
        ("ipython", "{% if messages[0].role in ['tool', 'ipython'] %}!{% endif %}"),
        ("documents", "<|start_of_role|>documents<|end_of_role|>"),
        ("observation", "<|observation|>"),
    ],
)
def test_a_role_that_the_api_or_the_template_names_is_accepted(role, naming, model, tmp_path):
    source = ModelSource(with_template(model, tmp_path / "model", naming + ANY_ROLE))
    subject = make_subject(source, after(role))
    assert "sea<user>sky" in source.tokens.tokenizer.decode(subject.prompt_ids)


def test_a_logged_run_with_an_unknown_role_is_still_tokenised(model):
    tokens = ModelSource(model).tokens
    subject = tokens.subject(Cell.parse(after("human")), bytes(32), "2026-01-01", version=2)
    assert "h: sea" in tokens.tokenizer.decode(subject.prompt_ids)


@pytest.mark.parametrize(
    ("turn", "is_an_end"),
    [
        ("{{ m.content }}<|end|>\n", True),
        ("{{ m.content }} <|end|>{{ '</s>' if loop.last }}", True),
        ("<|end|>{{ m.content }}", True),  # only the next turn's start ends one
        ("{{ m.content }}</s><|end|>", False),
        ("{{ m.content }}\n### ", False),
        ("{{ raise_exception('no') }}", False),
    ],
)
def test_the_first_added_token_after_a_reply_ends_it(turn, is_an_end):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    tokens = Tokens(tokenizer, len(tokenizer), 600, eos_ids=(1,))
    assert tokens.eos_ids() == ((1, len(tokenizer) - 1) if is_an_end else (1,))
    assert tokens.eos_ids(version=2) == (1,)


def test_a_reply_stops_at_a_token_that_only_the_template_names(model, tmp_path, store):
    turns = templates.PLAIN.replace("</s>", "{{ 'END' if m.role == 'assistant' }}")
    folder = with_template(model, tmp_path / "model", turns)
    free = Cell(prompt="the sky is", chat=True, rule=Rule(any_text=True, max_tokens=6))
    with Runtime(folder, store=tmp_path / "other") as runtime:
        runs_on = runtime.run(free)
    first, *_ = said = runs_on.reply_ids
    end = next(token for token in said[2:] if token not in said[:2] and token > 257)

    # Give that token's number to the end of a turn, which no config names.
    tokenizer = AutoTokenizer.from_pretrained(folder)
    name = tokenizer.convert_ids_to_tokens(end)
    tokenizer.add_tokens([name], special_tokens=True)
    tokenizer.chat_template = turns.replace("END", name)
    tokenizer.save_pretrained(folder)
    turn = said[: said.index(end)]
    with Runtime(folder) as runtime:
        outcome = runtime.run(free)
        assert (outcome.reply_ids, outcome.ending) == ((*turn, end), "token")
        assert runtime.unsteered(free, 6) == outcome.text == tokenizer.decode(turn)
        target = Cell(prompt="the sky is", chat=True, target=tokenizer.decode(first), joiner=" ")
        protocol = runtime.protocol.extend(answer_must_end=False)
        assert runtime.run(target, protocol=protocol, more=5).continuation == tokenizer.decode(
            turn[1:]
        )
    assert outcome.model.tokenizer == hash_tokenizer(tokenizer, GenerationConfig(eos_token_id=1))
    assert verify_log(store, replay=True).replayed == {"exact": 2}
