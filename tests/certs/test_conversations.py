"""A cell's messages, tools and template settings: what is refused, and how the rest is stored."""

import json

import msgspec
import pytest

from replaycert import BadInput, Cell, EvidenceError, read_cells
from replaycert.certs.cell import CELL
from replaycert.client.messages import Certify
from replaycert.wire.encoding import encode
from replaycert.wire.v1 import CellV1, MessageV1

USER = {"role": "user", "content": "sky"}
TOOL = {"type": "function", "function": {"name": "look", "z": [1.5, None], "a": True}}


def calling(arguments, role="assistant"):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": role, "content": None, "tool_calls": [call]}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def parse(**fields):
    return Cell.parse({"messages": [USER], "target": "red"} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "'image_url' cannot be used"),
        ({"messages": [USER | {"content": [{"type": "text"}]}]}, "needs its `text`"),
        ({"messages": [USER, {"role": "user"}]}, "message 2 has neither"),
        ({"messages": [USER, calling("{}", "user")]}, "only an assistant's"),
        ({"messages": [USER, calling("[1]")]}, "not a JSON object"),
        ({"messages": [USER, calling(json.dumps(nested(33)))]}, "32 deep"),
        ({"tools": [{"type": "web_search"}]}, "tool 1 is not a function"),
        ({"tools": [TOOL] * 513}, "length <= 512"),
        ({"tools": [TOOL | {"x": "x" * 10**6}]}, "too long"),
        ({"tools": [TOOL | {"x": 2**64}]}, "64 bits"),
        ({"tools": [TOOL | {"x": {1: 2}}]}, "keys are text"),
        ({"tools": [TOOL | {"x": "\udc80"}]}, "UTF-8"),
        ({"chat_template_kwargs": {"x": float("nan")}}, "finite"),
        ({"chat_template_kwargs": nested(33)}, "32 deep"),
        *(
            ({"chat_template_kwargs": {key: 1}}, f"may not set `{key}`")
            for key in ("messages", "tokenize", "chat_template", "clock", "bos_token", "tools")
        ),
    ],
)
def test_a_bad_conversation_is_refused_by_name(fields, cause):
    with pytest.raises(BadInput, match=cause):
        parse(**fields)


def test_json_is_stored_with_its_keys_in_order():
    cell = parse(
        messages=[USER, calling({"z": 1, "a": 2})], tools=[TOOL], chat_template_kwargs=nested(32)
    )
    again = CELL.read(CELL.write_oldest(cell), 2)
    assert json.dumps(again.tools) == json.dumps([TOOL])
    assert encode(again) == encode(cell) == encode(Cell.parse(cell.to_dict()))
    assert cell.prompt_key != parse(messages=cell.messages).prompt_key


def test_stored_json_holds_nothing_but_json():
    fields = msgspec.msgpack.decode(CELL.write(parse(), 2))
    with pytest.raises(EvidenceError, match="bytes"):
        CELL.read(encode(fields | {"chat_template_kwargs": {"a": b"x"}}), 2)


def test_a_cell_that_version_1_could_hold_keeps_its_bytes_and_its_json():
    first = CellV1(None, (MessageV1("user", "sky"),), "red", (), False, None, None)
    cell = parse(tools=[], chat_template_kwargs={})
    assert CELL.write_oldest(cell) == encode(first)
    assert json.loads(json.dumps(cell.to_dict())) == {"messages": [USER], "target": "red"}


def test_a_request_is_known_by_its_tools_too():
    def stored(**fields):
        return msgspec.convert({"prompt": "sky", "target": "red"} | fields, Certify).stored()

    assert stored(tools=[TOOL]) != stored()
    with pytest.raises(msgspec.ValidationError, match="64 bits"):
        stored(tools=[TOOL | {"x": 2**64}])


def test_a_file_of_cells_takes_a_system_message_and_settings(tmp_path):
    path = tmp_path / "cells.csv"
    path.write_text(
        "prompt;messages;target;chat_template_kwargs\n"
        'sky;;red;{"a": 1}\n;[{"role": "developer", "content": "x"}];red;\n'
    )
    read = read_cells(path, system="Be brief.", tools=[TOOL], chat_template_kwargs={"a": 0, "b": 0})
    [cell] = read.cells
    assert [(m.role, m.content) for m in cell.messages] == [
        ("system", "Be brief."),
        ("user", "sky"),
    ]
    assert (cell.tools, cell.chat_template_kwargs) == ([TOOL], {"a": 1, "b": 0})
    assert "system message of its own" in read.unusable[0].cause
