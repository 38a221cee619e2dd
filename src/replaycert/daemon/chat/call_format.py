"""How a model writes calls, as its chat template shows when it is given some that we know."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from replaycert.certs.chat import Conversation, FunctionCall, Message, ToolCall
from replaycert.errors import BadInput
from replaycert.model.text.reasoning_blocks import split_reasoning
from replaycert.rules.calls import CallFormat, Parameters

QUESTION, ANSWER, RESULT = "sample question", "sample answer", "sample result"
NAME, CALL_ID = "sample_tool", "sampleid"
ARGUMENTS = {"key_one": "value_one", "key_two": "value_two"}
TOOL = {"type": "function", "function": {"name": NAME, "description": "", "parameters": {}}}
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
ID = re.compile(rf',\s*"id":\s*"{CALL_ID}\d"|\[CALL_ID\]{CALL_ID}\d')
"""Mistral's templates print a call's id, which is ours to choose."""
AS_JSON = re.compile(r'\{\s*"key_one":\s*"value_one",\s*"key_two":\s*"value_two"\s*\}')
ONE_BY_ONE = re.compile(
    r"(<[^<>]*)key_one([^<]+?)value_one(.+?)\1key_two\2value_two\3", flags=re.DOTALL
)
LLAMA_ARGUMENTS, LLAMA_MARKER = '"parameters"', "<|python_tag|>"
"""Llama 3 may write this marker before a call, though its template writes none."""

Render = Callable[[Conversation], str | None]


def call_format(render: Render) -> CallFormat | None:
    """None if the template leaves calls out, or writes them in no way that we can read."""
    one = _written(render, 1) or ""
    found = AS_JSON.search(one) or ONE_BY_ONE.search(one)
    if found is None or one.count(NAME) != 1 or CALL_ID in one:
        return None
    opening, _, after_name = one[: found.start()].partition(NAME)
    tag = TAG.match(opening)
    marker = tag[0] if tag else ""
    written = CallFormat(
        marker=marker or (LLAMA_MARKER if LLAMA_ARGUMENTS in after_name else ""),
        needs_marker=bool(marker),
        first=opening.removeprefix(marker),
        after_name=after_name,
        between=None,
        last=one[found.end() :],
        parameters=Parameters(*found.groups()) if found.groups() else None,
    )
    two = _written(render, 2) or ""
    if two.startswith(one[: found.end()]) and two.count(NAME) == 2:
        written = replace(written, between=two[found.end() :].partition(NAME)[0])
    try:
        written.check()
    except BadInput:
        return None
    return written


def _written(render: Render, count: int) -> str | None:
    """So many calls, without what the template puts around any message of the model's."""
    asked, ids = Message("user", QUESTION), [f"{CALL_ID}{n}" for n in range(count)]
    calls = [ToolCall(id=each, function=FunctionCall(NAME, ARGUMENTS)) for each in ids]
    results = [Message("tool", RESULT, tool_call_id=each) for each in ids]
    called = render(Conversation([asked, Message("assistant", tool_calls=calls), *results], [TOOL]))
    said = render(Conversation([asked, Message("assistant", ANSWER), Message("user", RESULT)]))
    if called is None or said is None:
        return None
    before, _, after = said.partition(QUESTION)[2].partition(ANSWER)
    turn, end = called.partition(QUESTION)[2].partition(RESULT)[0], TAG.search(after)
    reasoning, text = split_reasoning(turn)
    if end is None or not (reasoning or turn.startswith(before.rstrip())):
        return None
    text, is_ended, _ = (text if reasoning else turn[len(before.rstrip()) :]).partition(end[0])
    return ID.sub("", text).strip() if is_ended else None
