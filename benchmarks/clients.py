"""Client libraries against a running daemon, with only the URL and the key changed.

    pip install openai langchain langchain-openai litellm instructor 'pydantic-ai-slim[openai]'
    replaycert serve --token-file token --model ibm-granite/granite-4.0-350m
    python benchmarks/clients.py http://127.0.0.1:8765/v1 token [CLIENT ...]

Wait for /readyz first. It does not import ReplayCert, so the libraries can be installed apart.
Each takes a streamed turn, a structured reply, and a tool loop of a call and then an answer.
"""

import argparse
import json
import os
import sys
import traceback
from pathlib import Path

from openai import OpenAI
from pydantic import BaseModel

OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}
TURN = "In one sentence, what is the capital of France?"
FACTS = "Extract the person: Ada Lovelace is 36 years old."
QUESTION = "What is the temperature in Paris?"
DEGREES = "17"
cities_asked: list[str] = []


class Person(BaseModel):
    name: str
    age: int


class Place(BaseModel):
    city: str


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    cities_asked.append(city)
    return f"{DEGREES} degrees Celsius"


FUNCTION = {
    "name": "get_temperature",
    "description": get_temperature.__doc__,
    "parameters": Place.model_json_schema(),
}


def user(text):
    return [{"role": "user", "content": text}]


class OpenAIChat:
    def __init__(self, model):
        self.model, self.api = model, OpenAI().chat.completions

    def create(self, **fields):
        return self.api.create(model=self.model, **fields)

    def streamed(self):
        chunks = self.create(messages=user(TURN), stream=True)
        return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices]

    def structured(self):
        reply = self.api.parse(model=self.model, messages=user(FACTS), response_format=Person)
        return reply.choices[0].message.parsed

    def tool_loop(self):
        messages, tools = user(QUESTION), [{"type": "function", "function": FUNCTION}]
        message = self.create(messages=messages, tools=tools).choices[0].message
        messages.append(message)
        for call in message.tool_calls or ():
            result = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return self.create(messages=messages, tools=tools).choices[0].message.content


class OpenAIResponses:
    def __init__(self, model):
        self.model, self.api = model, OpenAI().responses

    def streamed(self):
        with self.api.stream(model=self.model, input=TURN) as events:
            return [each.delta for each in events if each.type == "response.output_text.delta"]

    def structured(self):
        return self.api.parse(model=self.model, input=FACTS, text_format=Person).output_parsed

    def tool_loop(self):
        items, tools = user(QUESTION), [{"type": "function", **FUNCTION}]
        output = self.api.create(model=self.model, input=items, tools=tools).output
        items += output
        for call in (item for item in output if item.type == "function_call"):
            result = get_temperature(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
        return self.api.create(model=self.model, input=items, tools=tools).output_text


class LangChain:
    def __init__(self, model):
        from langchain_openai import ChatOpenAI

        self.chat = ChatOpenAI(model=model)

    def streamed(self):
        return [chunk.text for chunk in self.chat.stream(TURN)]

    def structured(self):
        return self.chat.with_structured_output(Person).invoke(FACTS)

    def tool_loop(self):
        from langchain.agents import create_agent

        agent = create_agent(self.chat, tools=[get_temperature])
        return agent.invoke({"messages": user(QUESTION)})["messages"][-1].text


class LiteLLM(OpenAIChat):
    def __init__(self, model):
        import litellm

        self.model, self.completion = f"openai/{model}", litellm.completion

    def create(self, **fields):
        return self.completion(model=self.model, **fields)

    def structured(self):
        reply = self.create(messages=user(FACTS), response_format=Person)
        return Person.model_validate_json(reply.choices[0].message.content)


class Instructor:
    """It gives only typed replies. Its stream is of partial ones, and its call is one too."""

    streams = "Ada Lovelace, 36"

    def __init__(self, model):
        import instructor

        self.model, self.client = model, instructor.from_openai(OpenAI())

    def create(self, kind, messages):
        return self.client.create(model=self.model, response_model=kind, messages=messages)

    def streamed(self):
        *_, person = self.client.create_partial(
            model=self.model, response_model=Person, messages=user(FACTS)
        )
        return [f"{person.name}, {person.age}"]

    def structured(self):
        return self.create(Person, user(FACTS))

    def tool_loop(self):
        class Answer(BaseModel):
            degrees: int

        messages = user(QUESTION)
        place, reply = self.client.create_with_completion(
            model=self.model, response_model=Place, messages=messages
        )
        message, result = reply.choices[0].message, get_temperature(place.city)
        messages.append(message.model_dump())
        messages.append(
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
        )
        return str(self.create(Answer, messages).degrees)


class PydanticAI:
    def __init__(self, model):
        from pydantic_ai import Agent

        self.agent = lambda **fields: Agent(f"openai:{model}", **fields)

    def streamed(self):
        return list(self.agent().run_stream_sync(TURN).stream_text(delta=True, debounce_by=None))

    def structured(self):
        return self.agent(output_type=Person).run_sync(FACTS).output

    def tool_loop(self):
        return self.agent(tools=[get_temperature]).run_sync(QUESTION).output


def streamed(client):
    text = "".join(filter(None, client.streamed()))
    return getattr(client, "streams", "Paris") in text, text


def structured(client):
    person = client.structured()
    return (person.name, person.age) == ("Ada Lovelace", 36), person


def tool_loop(client):
    cities_asked.clear()
    answer = client.tool_loop() or ""
    return any("Paris" in city for city in cities_asked) and DEGREES in answer, answer


def result_of(task, client):
    """An error is the server's or the library's. A wrong reply may be only the model's."""
    try:
        is_right, reply = task(client)
    except Exception:
        traceback.print_exc(limit=-3)
        return "error"
    print(f"{type(client).__name__}, {task.__name__}: {reply!r}", file=sys.stderr)
    return "right" if is_right else "wrong"


CLIENTS = {
    kind.__name__: kind
    for kind in (OpenAIChat, OpenAIResponses, LangChain, LiteLLM, Instructor, PydanticAI)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("token_file", type=Path)
    parser.add_argument("clients", nargs="*", help=", ".join(CLIENTS))
    given = parser.parse_args()
    key = given.token_file.read_text().strip()
    os.environ.update(OFFLINE, OPENAI_BASE_URL=given.url, OPENAI_API_KEY=key)
    served = OpenAI().models.list().data[0].id
    rows = {}
    for name in given.clients or CLIENTS:
        made = CLIENTS[name](served)
        rows[name] = [result_of(task, made) for task in (streamed, structured, tool_loop)]
    print("| Client | Streamed turn | Structured reply | Tool loop |\n|---|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row)} |")
    sys.exit(any(result != "right" for row in rows.values() for result in row))
