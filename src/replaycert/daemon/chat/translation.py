"""A chat request as the body that `/v1/run` would take."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from replaycert.certs.chat import Conversation
from replaycert.certs.policy import why_settings_refused
from replaycert.certs.sampling import Sampling
from replaycert.client.messages import CertifyAndCommit
from replaycert.daemon.chat.history import messages_of
from replaycert.daemon.chat.outline import ANY, outline
from replaycert.daemon.chat.plain_messages import (
    TemplateTakes,
    in_plain_messages,
    with_answer_schema,
    with_schema,
)
from replaycert.daemon.chat.request import ChatRequest, StructuredOutputs, converted
from replaycert.daemon.chat.tools import as_json, calls_of
from replaycert.daemon.problems import BadField
from replaycert.errors import BadInput
from replaycert.formats.json_text import json_object
from replaycert.model.text.reasoning_blocks import SWITCHES
from replaycert.rules.calls import CallFormat, Calls
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.wire.v2 import JsonObject
from replaycert.wire.v3 import MAX_REPLY_TOKENS

WITHOUT_CALLS = "To show the model tools that it may not call, set `tool_choice` to `none`"
QUOTED = re.compile(r"`(\w+)`")

AskedForm = tuple[str, dict[str, Any]]
"""The field of the request that asks for it, and the keys of the rule."""


def translate(
    request: ChatRequest, policy: Policy | None, template_takes: TemplateTakes
) -> CertifyAndCommit:
    """Its rule is the request's alone. A policy's rule and `system` are joined to it later."""
    if policy and policy.system:  # it takes the place of the template's own
        template_takes = template_takes._replace(default_system="")
    settings = _template_kwargs(request, template_takes)
    if policy and (why := why_settings_refused(settings, policy)):
        raise BadField("chat_template_kwargs", why)
    conversation = Conversation(messages_of(request), request.tools, settings)
    conversation.check()
    calls = calls_of(request, template_takes.calls or CallFormat())
    form = _form(request, calls, policy)
    rule = _checked(_rule(request, form, policy), _callers_names(request, form))
    if calls and "json_schema" in form:
        conversation = with_answer_schema(conversation, form["json_schema"], template_takes.system)
    elif not calls:
        schema = form.get("json_schema", policy.rule.json_schema if policy else None)
        if schema is not None:
            rule = _without_placeholders(rule, schema, conversation)
            conversation = with_schema(conversation, schema, template_takes)
    if template_takes.calls is None:
        conversation = in_plain_messages(conversation, calls is not None, template_takes.system)
    fields = {
        "messages": conversation.messages,
        "tools": conversation.tools,
        "chat_template_kwargs": conversation.template_kwargs,
        "id": (request.metadata or {}).get("id", request.request_id),
        "rule": rule,
        "sampling": _sampling(request, policy),
        "deadline": request.deadline,
    }
    return converted(msgspec.to_builtins(fields), CertifyAndCommit)


def _without_placeholders(rule: Rule, schema: JsonObject, conversation: Conversation) -> Rule:
    """A small model may give the outline's "..." as a value. The caller's own stays allowed."""
    placeholder = as_json(ANY)
    given = as_json(schema), *(message.text for message in conversation.messages)
    if placeholder not in outline(schema) or any(placeholder in each for each in given):
        return rule
    return replace(rule, never=(placeholder,), any_text=False)


def _template_kwargs(request: ChatRequest, template_takes: TemplateTakes) -> JsonObject | None:
    """A switch that the request sets itself overrules `reasoning_effort`."""
    given = request.chat_template_kwargs or {}
    thinks = request.reasoning_effort not in (None, "none") and template_takes.thinking
    is_set = any(name in given for name in SWITCHES)
    return given | {SWITCHES[0]: True} if thinks and not is_set else request.chat_template_kwargs


def _form(request: ChatRequest, calls: Calls | None, policy: Policy | None) -> dict[str, Any]:
    """The rule's keys for the one form of the reply, which leaves room for any call."""
    forms = _forms(request)
    if len(forms) > 1:
        raise BadField(forms[1][0], f"cannot go with `{forms[0][0]}`: a reply has one form")
    if policy and policy.rule.form and (forms or calls):
        field = forms[0][0] if forms else "tools"
        advice = "" if forms else f". {WITHOUT_CALLS}"
        why = f"is refused: the policy {policy.name!r} sets the reply's form{advice}"
        raise BadField(field, why)
    if calls is None:
        return forms[0][1] if forms else {}
    if calls.required or not forms:  # a form is that of the content, and a call has none
        return {"calls": calls}
    [(field, form)] = forms
    if "json_schema" not in form:
        raise BadField(field, f"leaves no room for a call to `tools`. {WITHOUT_CALLS}")
    return form | {"calls": calls}


def _rule(request: ChatRequest, form: dict[str, Any], policy: Policy | None) -> dict[str, Any]:
    usual = policy.rule.max_tokens if policy else MAX_REPLY_TOKENS
    most = request.max_completion_tokens or request.max_tokens or usual
    rule = {
        "max_tokens": min(most, MAX_REPLY_TOKENS),
        "max_energy": request.max_energy,
        "max_push": request.max_push,
        "never_words": request.bad_words,
        "stop": request.stops,
        "any_text": not (form or request.bad_words),
    }
    return rule | form


def _callers_names(request: ChatRequest, form: dict[str, Any]) -> dict[str, str]:
    """The field of the request that each key of its rule came from. Its form's is first."""
    names = {key: field for field, keys in _forms(request) for key in keys if key in form}
    if "calls" in form:
        names["calls"] = "tools"
    return names | {"never_words": "bad_words", "stop": "stop"}


def _checked(keys: dict[str, Any], names: dict[str, str]) -> Rule:
    """The request's rule by itself, so that each fault is one of the caller's own fields."""
    try:
        rule = converted(keys, Rule)
        rule.check()
    except BadField as error:
        key = error.field.partition("[")[0]
        raise BadField(names.get(key, key), error.why) from error
    except BadInput as error:
        text = str(error).replace("`never` and ", "")
        named = [names[key] for key in QUOTED.findall(text) if key in names]
        field = [*named, *names.values()][0]
        text = QUOTED.sub(lambda key: f"`{names.get(key[1], key[1])}`", text)
        raise BadField(field, f"cannot be used: {text}") from error
    return rule


def _sampling(request: ChatRequest, policy: Policy | None) -> Sampling | None:
    if request.top_logprobs and not request.logprobs:
        raise BadField("top_logprobs", "needs `logprobs` to be true")
    if request.top_logprobs and policy:
        raise BadField("top_logprobs", "is refused under a policy: no gate judges those tokens")
    sampling = Sampling(
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        top_logprobs=request.top_logprobs,
    )
    if request.temperature:
        return replace(
            sampling,
            temperature=request.temperature,
            top_k=max(request.top_k, 0),
            top_p=request.top_p,
            min_p=request.min_p,
            seed=request.seed,
        )
    return None if sampling == Sampling() else sampling


def _forms(request: ChatRequest) -> list[AskedForm]:
    forms: list[AskedForm] = []
    wanted, outputs = request.response_format, request.structured_outputs
    if wanted and wanted.type == "json_object":
        forms.append(("response_format", {"json_schema": {"type": "object"}}))
    if wanted and wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise BadField("response_format", "of the type `json_schema` needs its `json_schema`")
        forms.append(("response_format", {"json_schema": wanted.json_schema.schema}))
    if outputs:
        forms += _given_forms("structured_outputs.", outputs)
    guided = StructuredOutputs(request.guided_choice, request.guided_regex, request.guided_json)
    return forms + _given_forms("guided_", guided)


def _given_forms(prefix: str, outputs: StructuredOutputs) -> list[AskedForm]:
    forms: list[AskedForm] = []
    if outputs.choice is not None:
        forms.append((f"{prefix}choice", {"one_of": outputs.choice}))
    if outputs.regex is not None:
        forms.append((f"{prefix}regex", {"regex": outputs.regex}))
    if outputs.json is not None:
        forms.append((f"{prefix}json", {"json_schema": _schema(f"{prefix}json", outputs.json)}))
    if outputs.json_object:
        forms.append((f"{prefix}json_object", {"json_schema": {"type": "object"}}))
    return forms


def _schema(field: str, given: JsonObject | str) -> JsonObject:
    try:
        return json_object(given) if isinstance(given, str) else given
    except BadInput as error:
        raise BadField(field, f"is not a schema: {error}") from error
