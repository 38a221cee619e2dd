"""Tool calls. A call is the JSON object {"name": ..., "arguments": ...}, whatever the model."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from replaycert.certs.chat import (
    function_of,
)
from replaycert.daemon.chat.request import BadField, ChatRequest, NamedTool
from replaycert.errors import BadInput
from replaycert.rules.rule import Rule
from replaycert.rules.schema_drafts import BY_NAME, HOLD_DATA, plain
from replaycert.rules.validator import breach
from replaycert.wire.v2 import JsonObject

OPENING, CLOSING = "<tool_call>", "</tool_call>"
"""What most open models put around a call that they choose to make."""
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Call(NamedTuple):
    name: str
    arguments: str
    """A stretch of the certified text, unquoted if the model gave it as a string."""


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw


class Offer(NamedTuple):
    """The functions that a reply may call, and whether it must."""

    functions: Sequence[JsonObject]
    is_forced: bool
    answer: JsonObject | None = None
    """The schema of a reply that is no call, if it has one."""

    @classmethod
    def of(cls, request: ChatRequest) -> "Offer":
        if any(tool.get("type", "function") != "function" for tool in request.tools):
            raise BadField("tools", "can only be functions")
        functions, choice = list(map(function_of, request.tools)), request.tool_choice
        if choice == "none":
            return cls([], is_forced=False)
        if isinstance(choice, NamedTool):
            functions = [each for each in functions if each["name"] == choice.function.name]
        offer = cls(functions, is_forced=choice != "auto")
        if functions:
            try:
                Rule(json_schema=offer.schema).check()
            except BadInput as error:
                raise BadField("tools", f"cannot be used: {error}") from error
        elif offer.is_forced:
            raise BadField("tool_choice", "asks for a tool that `tools` does not hold")
        return offer

    @property
    def schema(self) -> JsonObject:
        """Of a call to any of them."""
        definitions, calls = {}, []
        for number, function in enumerate(self.functions):
            place = f"#/$defs/f{number}"
            definitions[f"f{number}"] = _moved(_parameters(function), place)
            calls.append(
                {
                    "type": "object",
                    "properties": {
                        "name": {"const": function["name"]},
                        "arguments": {"$ref": place},
                    },
                    "required": ["name", "arguments"],
                    "additionalProperties": False,
                }
            )
        return ({"anyOf": calls} if calls[1:] else calls[0]) | {"$defs": definitions}

    @property
    def reply_schema(self) -> JsonObject:
        """Of a call, or else of an answer."""
        if self.answer is None:
            return self.schema
        calls, place = self.schema, "#/$defs/answer"
        definitions = calls.pop("$defs") | {"answer": _moved(_embeddable(self.answer), place)}
        return {"anyOf": [*calls.get("anyOf", [calls]), {"$ref": place}], "$defs": definitions}

    def calls_in(self, text: str, bans: Rule | None) -> list[Call]:
        """The calls, if the reply is nothing but valid ones. Otherwise it is plain text."""
        if not self.functions:
            return []
        is_one_value = self.is_forced or self.answer is not None
        parts = [text] if is_one_value else text.strip().removesuffix(CLOSING).split(CLOSING)
        parts = [part.strip().removeprefix(OPENING) for part in parts]
        try:
            calls = list(map(_call_in, parts))
        except (msgspec.DecodeError, RecursionError):
            return []
        # An escape could spell a banned string in the arguments of a call that was not forced.
        rule = Rule(json_schema=self.schema)
        if bans:
            rule = replace(rule, never=bans.never, never_words=bans.never_words)
        whole = (
            f'{{"name": {as_json(call.name)}, "arguments": {call.arguments}}}' for call in calls
        )
        return [] if any(breach(rule, each) for each in whole) else calls


def _call_in(text: str) -> Call:
    call = msgspec.json.decode(text, type=_Call)
    arguments = bytes(call.arguments).decode()
    if arguments.startswith('"'):  # Granite quotes them
        arguments = msgspec.json.decode(arguments, type=str)
        msgspec.json.decode(arguments, type=dict)
    return Call(call.name, arguments)


def _parameters(function: JsonObject) -> JsonObject:
    given = function.get("parameters") or NO_ARGUMENTS
    if not isinstance(given, dict):
        raise BadInput(f"the `parameters` of {function['name'][:100]!r} are not a schema")
    return {"type": "object"} | _embeddable(given)


def _embeddable(schema: JsonObject) -> JsonObject:
    """With no anchor or `$id`, which another tool's could be taken for."""
    return {key: value for key, value in plain(schema).items() if key != "$schema"}


def _moved(schema: Any, place: str) -> Any:
    """A schema whose pointers into itself still hold when it stands at `place`."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for key, value in schema.items():
        if key in BY_NAME and isinstance(value, dict):
            moved[key] = {name: _moved(each, place) for name, each in value.items()}
        elif key not in HOLD_DATA:
            moved[key] = _moved(value, place)
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = place + reference[1:]
    return moved


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
