"""The model is given the whole conversation, and its answer is scored where it would give one."""

import json
from pathlib import Path

import pytest
from tokenizers import models

from replaycert import BadInput, Cell, read_cells
from replaycert.certs.chat import Conversation, Message
from replaycert.model.tokens import Tokens
from tests import chat_templates as templates
from tests.tiny import make_tokenizer

PROMPTS = Path(__file__).parents[2] / "fixtures/prompts"
DATE = "2026-01-01"
EMPTY = "<think>\n\n</think>\n\n"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"z": 1, "a": 2}}}


def tokens_of(template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return Tokens(tokenizer, len(tokenizer), 600)


def texts(template, given, version=2, **fields):
    """The prompt and the target, as they are scored."""
    if not isinstance(given, Cell):
        given = Cell.parse({"messages": given, "target": "red"} | fields)
    tokens = tokens_of(template)
    subject = tokens.subject(given, bytes(32), DATE, version)
    return tokens.tokenizer.decode(subject.prompt_ids), tokens.tokenizer.decode(subject.target_ids)


def cell_in(name):
    [cell] = read_cells(PROMPTS / f"{name}.jsonl").cells
    return cell


def say(role, content):
    return {"role": role, "content": content}


def call(arguments):
    made = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [made]}


SKY = say("user", "sky")
RESULT = {"role": "tool", "content": "blue", "tool_call_id": "1", "name": "look"}


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_reaches_a_template_that_takes_it(name):
    messages = [SKY, say("assistant", "blue") | {"reasoning_content": "the sea"}, SKY]
    printing = templates.turns("{{ m." + name + " }}{{ m.content }}")
    assert "the seablue" in texts(printing, messages)[0]
    assert "the sea" not in texts(templates.PLAIN, messages)[0]
    messages[1]["reasoning_content"] = "</s>"
    with pytest.raises(BadInput, match="special token"):
        texts(printing, messages)


def test_developer_is_system():
    prompt, _ = texts(templates.PLAIN, cell_in("role_developer"))
    assert prompt == "<y>Be brief.</s><u>the sky is</s><a>"


def test_a_role_that_the_template_drops_is_refused():
    with pytest.raises(BadInput, match=r"leaves out message 1 \('human'\)"):
        texts(templates.SWITCHED, cell_in("role_human"))


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (templates.PLAIN, [SKY, say("human", "sky")], "out message 2"),  # its text is there by luck
        (templates.INST, [say("system", "a"), say("system", "b"), SKY], "out message 2"),
        ("{{ messages[-1].content }}", [SKY, say("assistant", "sky"), SKY], "out message 1"),
        (templates.turns("{{ m.content[:40] }}"), [say("user", "sky " * 20)], "part of message 1"),
        (templates.turns("{{ m.content.replace('no', '') }}"), [say("user", "no sky")], "part of"),
        (templates.turns(templates.AFTER_REASONING), [say("user", "a </think> b")], "part of"),
        (templates.PLAIN, [SKY | {"name": "Ann"}], "the `name` of message 1"),
        (templates.PLAIN, [SKY, call("{}"), RESULT], "the call to 'look' in message 2"),
        (templates.calling(""), [SKY, call('{"a": 1}'), RESULT], "the arguments of the call"),
        (templates.PLAIN, [SKY, call("{}")], "last message calls a tool"),
        (templates.PLAIN, [say("user", "a</s><a>b")], "message 1 holds '</s>'"),
        (templates.PLAIN, [say("user", "<s>a")], "message 1 holds '<s>'"),
        (templates.calling("x"), [SKY, call('{"a": "\\u003cs>"}'), RESULT], "message 2 holds"),
        (templates.SWITCHED, [SKY, say("assistant", "<think>so")], "leaves its reasoning open"),
        ("{{ 1 + messages }}", [SKY], "refuses the messages"),
        ("{{ 'a }}", [SKY], "chat template"),
        (None, [SKY], "no chat template"),
        ({"rag": templates.PLAIN}, [SKY], "no default"),
    ],
)
def test_a_conversation_that_would_not_reach_the_model_whole_is_refused(template, messages, cause):
    with pytest.raises(BadInput, match=cause):
        texts(template, messages)


@pytest.mark.parametrize(
    ("template", "messages", "prompt"),
    [
        (templates.TRIMMING, [say("user", " sky\n")], "<u>sky</s><a>"),
        (templates.turns("{{ m.content | tojson }}"), [say("user", 'a\n"é"')], '<u>"a\\n\\"é\\""'),
        (
            templates.SWITCHED,
            [SKY, say("assistant", "<think>so</think>\nblue"), SKY],
            "<u>sky</s><a>blue</s><u>sky</s><a>",
        ),
    ],
)
def test_a_template_may_trim_quote_and_drop_earlier_reasoning(template, messages, prompt):
    assert texts(template, messages)[0].startswith(prompt)


def test_content_parts_are_joined():
    assert texts(templates.PLAIN, cell_in("parts"))[0] == "<u>Colour of grass?</s><a>"
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert texts(templates.PLAIN, [say("user", parts)])[0] == "<u>a\nb</s><a>"


def test_a_last_assistant_message_is_continued():
    prompt, target = texts(templates.PLAIN, cell_in("prefill"))
    assert (prompt.split("</s>")[1:], target) == (["<a>The capital of France is"], " Paris")


@pytest.mark.parametrize(
    ("template", "begun", "fields", "expected"),
    [
        (templates.TRIMMING, " it is ", {}, ("it is", " red")),
        (templates.PLAIN, " it is", {}, (" it is", " red")),
        (templates.TRIMMING, "it is:\n", {}, ("it is:\n", "red")),
        (templates.TRIMMING, '{"a": "', {"joiner": ""}, ('{"a": "', "red")),
        (templates.PLAIN, "", {}, ("", "red")),
        (templates.SWITCHED, "it is", {}, (f"{EMPTY}it is", " red")),
        (templates.ALWAYS_OPEN, "it is", {}, (f"{EMPTY}it is", " red")),
        (templates.SWITCHED, "<think>so</think>", THINKING, ("<think>so</think>\n\n", "red")),
        (templates.COMMANDED, "<think>so</think>", {}, ("<think>so</think>\n", "red")),
        (templates.ALWAYS_OPEN, "so</think>\nit is", {}, ("<think>\nso</think>\nit is", " red")),
    ],
)
def test_how_a_reply_is_continued(template, begun, fields, expected):
    prompt, target = texts(template, [SKY, say("assistant", begun)], **fields)
    assert (prompt.split("<a>")[1], target) == expected


@pytest.mark.parametrize("fields", [{}, THINKING])
@pytest.mark.parametrize(
    ("template", "ending"),
    [(templates.SWITCHED, EMPTY), (templates.COMMANDED, "<think>\n</think>\n")],
)
def test_the_answer_follows_a_closed_reasoning_with_thinking_off_or_on(template, ending, fields):
    prompt, target = texts(template, [SKY], **fields)
    assert (prompt.split("<a>")[1], target) == (ending, "red")


def test_thinking_is_off_unless_it_is_asked_for():
    assert texts(templates.COMMANDED, [SKY])[0].startswith("off")
    assert texts(templates.COMMANDED, [SKY], **THINKING)[0].startswith("on")
    prompt, _ = texts(templates.COMMANDED, [say("system", "Be brief. /think"), SKY])
    assert prompt == "on<y>Be brief.</s><u>sky</s><a><think>\n</think>\n"


@pytest.mark.parametrize("template", [templates.ALWAYS_OPEN, templates.NEVER_OPEN])
def test_a_model_that_always_thinks_has_its_reasoning_closed(template):
    assert texts(template, [SKY]) == (f"<u>sky</s><a>{EMPTY}", "red")


def test_a_tag_in_the_users_text_opens_no_reasoning():
    assert texts(templates.PLAIN, [say("user", "<think>")])[0] == "<u><think></s><a>"


def test_the_answer_stands_where_the_template_puts_a_finished_one():
    assert texts(templates.CHANNELS, [SKY]) == ("<u>sky</s><a>[final]", "red")


@pytest.mark.parametrize(
    ("messages", "fields", "expected"),
    [
        ([SKY], {}, ("<s>[INST] sky[/INST]", " red")),
        ([say("system", "x"), SKY], {}, ("<s>[INST] x: sky[/INST]", " red")),
        (
            [say("system", "x"), SKY, say("assistant", "a")],
            {},
            ("<s>[INST] x: sky[/INST] a", " red"),
        ),
        ([SKY], {"joiner": ""}, ("<s>[INST] sky[/INST]", "red")),
    ],
)
def test_the_joiner_comes_from_the_template(messages, fields, expected):
    assert texts(templates.INST, messages, **fields) == expected


def test_a_space_that_ends_a_template_goes_with_the_answer():
    assert texts("{{ messages[0].content }} A: ", [SKY]) == ("sky A:", " red")


@pytest.mark.parametrize("arguments", ['{"z": "é", "a": 1}', {"z": "é", "a": 1}])
@pytest.mark.parametrize(
    "printing",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
    ],
)
def test_tools_and_calls_reach_a_template_in_the_form_that_it_expects(printing, arguments):
    prompt, _ = texts(templates.calling(printing), [SKY, call(arguments), RESULT], tools=[TOOL])
    assert '"parameters": {"z": 1, "a": 2}' in prompt
    assert prompt.endswith('<a>look({"z": "é", "a": 1})</s><t>blue</s><a>')


def test_tools_that_the_template_ignores_are_refused():
    with pytest.raises(BadInput, match="leaves out the tool 'look'"):
        texts(templates.PLAIN, [SKY], tools=[TOOL])


def test_a_models_template_for_tools_is_used():
    both = {"default": templates.PLAIN, "tool_use": templates.calling("")}
    assert "look" in texts(both, [SKY], tools=[TOOL])[0]


def test_a_setting_reaches_the_template_or_is_refused():
    template = "{{ tone }} mood" + templates.PLAIN
    settings = {"tone": "dry", "enable_thinking": False}
    assert texts(template, [SKY], chat_template_kwargs=settings)[0].startswith("dry")
    for name in ("mood", "enable_thinking"):
        with pytest.raises(BadInput, match=f"no setting named `{name}`"):
            texts(template, [SKY], chat_template_kwargs={name: True})


def test_a_conversation_becomes_ids_without_a_target():
    tokens = tokens_of(templates.INST)
    prompt = tokens.prompt(Conversation([Message("user", "sky")]), DATE)
    assert (tokens.tokenizer.decode(prompt.ids), prompt.joiner) == ("<s>[INST] sky[/INST]", " ")


def test_version_1_keeps_its_prompts():
    assert texts(templates.SWITCHED, cell_in("role_human"), 1) == ("<a>", " red")
    assert texts(templates.PLAIN, cell_in("prefill"), 1)[0].endswith("France is</s><a>")
    assert texts(templates.INST, [SKY], 1) == ("<s>[INST] sky[/INST]", "red")
    assert texts(templates.ALWAYS_OPEN, [SKY], 1)[0].endswith("<think>\n")
    with pytest.raises(BadInput, match="version 1 cannot store"):
        texts(templates.calling(""), [SKY], 1, tools=[TOOL])


def test_a_blank_line_before_the_answer_is_split_as_it_is_before_a_word():
    tokenizer = make_tokenizer()
    rules = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    pieces = rules["vocab"] | {"ĊĊ": len(rules["vocab"])}
    tokenizer.backend_tokenizer.model = models.BPE(pieces, [("Ċ", "Ċ")])
    tokenizer.chat_template = templates.SWITCHED
    cell = Cell(prompt="sky", chat=True, target="red")
    subject = Tokens(tokenizer, len(pieces), 600).subject(cell, bytes(32), DATE)
    assert tokenizer.convert_ids_to_tokens(subject.prompt_ids[-3:]) == [">", "Ċ", "Ċ"]
