"""A space that the template puts before a reply is the model's to say, and no part of the text."""

import openai
import pytest

from replaycert import Cell, Rule, Runtime, verify_log
from replaycert.certs.reply import Reply, Token
from replaycert.model.source import ModelSource
from tests.chat_templates import INST
from tests.daemon.serving import chat_client, in_thread
from tests.model.text.test_turns import with_template
from tests.rules.asking import ROOMY
from tests.tiny import make_tokenizer

SKY = {"role": "user", "content": "the sky is"}
FREE = Rule(any_text=True, max_tokens=4)


def asking(rule, *begun):
    return Cell.parse(Cell(messages=[SKY, *begun], rule=rule))


@pytest.fixture(scope="module")
def spaced(model, tmp_path_factory):
    return with_template(model, tmp_path_factory.mktemp("spaced") / "model", INST)


def test_no_kind_of_rule_releases_the_space(spaced, store):
    with Runtime(spaced, protocol=ROOMY) as runtime:
        own = runtime.unsteered(asking(FREE), 4)
        space, first, *_ = own.split(" ")
        assert space == ""
        for rule, text in [
            (FREE, own[1:]),
            (Rule(never=["zebra", f" {first}"], max_tokens=1), first),
            (Rule(any_text=True, stop=[" "], max_tokens=4), first),
            (Rule(one_of=[first]), first),
        ]:
            assert runtime.run(asking(rule)).text == text
    assert verify_log(store, replay=True).replayed == {"exact": 4}


def test_the_model_need_not_say_it(spaced):
    tokens = ModelSource(spaced).tokens
    subject = tokens.subject(asking(FREE), bytes(32), "2026-01-01")
    assert tokens.grammars.of(subject).is_free
    for said, text in [(b"no", "no"), (b" no", "no"), (b"  no", " no")]:
        assert subject.text_of(Reply(bytes(32), (Token(5, said),), "limit", ())) == text


def test_a_begun_reply_and_format_2_keep_their_space(spaced):
    tokens = ModelSource(spaced).tokens
    begun = asking(FREE, {"role": "assistant", "content": "it is"})
    assert tokens.subject(begun, bytes(32), "2026-01-01").joiner == ""
    assert tokens.subject(asking(FREE), bytes(32), "2026-01-01", 2).joiner == ""


def test_chat_has_no_such_space_and_refuses_an_unknown_role(spaced, store):
    with Runtime(spaced, store=store.parent / "other") as runtime:
        said = make_tokenizer().decode(runtime.run(asking(FREE)).reply_ids)
    with in_thread(spaced, store) as http:
        create = chat_client(http).chat.completions.create
        reply = create(model="any", messages=[SKY], max_tokens=4)
        assert f" {reply.choices[0].message.content}" == said
        with pytest.raises(openai.BadRequestError, match="asistant"):
            create(model="any", messages=[SKY | {"role": "asistant"}, SKY])
