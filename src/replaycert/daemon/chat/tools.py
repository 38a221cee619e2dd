"""A request's tools, as the `calls` of its rule."""

import json
from typing import Any

from msgspec.structs import replace

from replaycert.certs.chat import function_of
from replaycert.daemon.chat.request import ChatRequest, NamedTool
from replaycert.daemon.problems import BadField
from replaycert.errors import BadInput
from replaycert.rules.calls import CallFormat, Calls
from replaycert.rules.schema_drafts import BY_NAME, HOLD_DATA
from replaycert.wire.v2 import JsonObject

NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
SAY_NOTHING_OF_KEYS = {"type", "properties", "required", "title", "description", "$schema"}


def calls_of(request: ChatRequest, written: CallFormat) -> Calls | None:
    """None if the reply may call no tool."""
    if any(tool.get("type", "function") != "function" for tool in request.tools):
        raise BadField("tools", "can only be functions")
    functions, choice = list(map(function_of, request.tools)), request.tool_choice
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each["name"] == choice.function.name]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise BadField("tool_choice", "asks for a tool that `tools` does not hold")
    tools = {each["name"]: _parameters(each) for each in functions}
    if len(tools) < len(functions):
        raise BadField("tools", "cannot be used: two have the same name")
    if isinstance(choice, NamedTool) or not request.parallel_tool_calls:
        written = replace(written, between=None)
    calls = Calls(tools=tools, required=choice != "auto", format=written)
    try:
        calls.check()
    except BadInput as error:
        raise BadField("tools", f"cannot be used: {error}") from error
    return calls


def _parameters(function: JsonObject) -> Any:
    given = function.get("parameters") or {}
    if not isinstance(given, dict):
        return given
    schema = {"type": "object"} | _with_nulls(given)
    says_more = schema.get("properties") or schema.get("required") or schema["type"] != "object"
    return schema if says_more or set(schema) - SAY_NOTHING_OF_KEYS else NO_ARGUMENTS


def _with_nulls(schema: Any) -> Any:
    """OpenAPI's `nullable`, which tools often have, as JSON Schema says it."""
    if isinstance(schema, list):
        return list(map(_with_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    said = dict(schema)
    for key, value in schema.items():
        if key in BY_NAME and isinstance(value, dict):
            said[key] = {name: _with_nulls(each) for name, each in value.items()}
        elif key not in HOLD_DATA:
            said[key] = _with_nulls(value)
    if said.pop("nullable", None) is True and isinstance(said.get("type"), str):
        said["type"] = list(dict.fromkeys([said["type"], "null"]))
    return said


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
