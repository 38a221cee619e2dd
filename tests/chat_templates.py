"""Small chat templates, each with the habits of one family of models."""

TOOLS_FIRST = "{% for tool in tools or [] %}tool {{ tool | tojson }};{% endfor %}"


def turns(body, reply="<a>", roles=("system", "user", "assistant", "tool")):
    """`body` prints one message `m`, and `reply` opens the model's turn."""
    return (
        "{% for m in messages if m.role in " + repr(list(roles)) + " %}"
        "<{{ m.role[0] | replace('s', 'y') }}>" + body + "</s>{% endfor %}"
        "{% if add_generation_prompt %}" + reply + "{% endif %}"
    )


def calling(arguments):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}(" + arguments + "){% endfor %}"
    return TOOLS_FIRST + turns("{{ m.content }}" + calls)


PLAIN = turns("{{ m.content }}")
TRIMMING = turns("{{ m.content | trim }}")
EMPTY_REASONING = "{{ '<think>\\n\\n</think>\\n\\n' }}"
AFTER_REASONING = "{{ m.content.split('</think>')[-1].lstrip() }}"

# As Qwen3: a switch, no reasoning in earlier turns, and an empty one in a last reply.
SWITCHED = turns(
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "{% if loop.last %}" + EMPTY_REASONING + "{% endif %}" + AFTER_REASONING + "{% endif %}",
    "<a>{% if enable_thinking is false %}" + EMPTY_REASONING + "{% endif %}",
)

# As SmolLM3: a word in the system message overrules the switch, and a thinking model opens its own.
COMMANDED = (
    "{% set on = enable_thinking is not false or '/think' in messages[0].content %}"
    "{% set gap = '' if on else '<think>\\n</think>\\n' %}{{ 'on' if on else 'off' }}"
) + turns(
    "{{ gap if m.role == 'assistant' }}{{ m.content.replace(' /think', '') }}", "<a>{{ gap }}"
)

# As DeepSeek-R1: later templates open the reasoning, and earlier ones leave that to the model.
STRIPPING = (
    "{% if m.role == 'assistant' %}" + AFTER_REASONING + "{% else %}{{ m.content }}{% endif %}"
)
ALWAYS_OPEN = turns(STRIPPING, "<a>{{ '<think>\\n' }}")
NEVER_OPEN = turns(STRIPPING)

# As gpt-oss: an answer stands in a channel that the generation prompt does not open.
CHANNELS = turns("{{ '[final]' if m.role == 'assistant' }}{{ m.content }}")

# As Mistral: a space before a reply, and the system message only beside a last user message.
INST = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}[/INST]{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)


def _with_calls(calls, reply="<a>", end="</s>"):
    """`calls` prints those of one message `m`."""
    body = "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
    return TOOLS_FIRST + turns(body, reply).replace("</s>", end)


def _each(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{{{ {between!r} if not loop.first }}}}{call}{{% endfor %}}"
    )


NAME, ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"
NAMED = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS
PARAMETERS = (
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is mapping or value is sequence and value is not string"
    " else value }}\n</parameter>\n{% endfor %}"
)
CALLING = {
    "hermes": _with_calls(_each("<tool_call>\n" + NAMED + "}\n</tool_call>", "\n")),
    "llama3": _with_calls(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at once') }}{% endif %}"
        + _each(NAMED.replace('"arguments"', '"parameters"') + "}")
    ),
    "old_mistral": _with_calls(
        "[TOOL_CALLS] [" + _each(NAMED + ', "id": "{{ c.id }}"}', ", ") + "]"
    ),
    "mistral": _with_calls(_each("[TOOL_CALLS]" + NAME + "[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS)),
    "qwen_xml": _with_calls(
        EMPTY_REASONING
        + _each(
            "<tool_call>\n<function=" + NAME + ">\n" + PARAMETERS + "</function>\n</tool_call>",
            "\n",
        )
    ),
}
