"""Streams, each route under many clients, and overload."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx2
import openai

from chat_parts.latency import fresh, notes

STORY = "Write a very long story, in ten chapters."
STREAMED_TOKENS, PAIRS = 200, 5
CLIENTS, REPLY_TOKENS, LEAST_REQUESTS = (1, 8, 64), 24, 4
HISTORY_TURNS, TURN_SENTENCES = 5, 12
OVERLOAD, DEADLINE_SECONDS, OVERLOAD_SECONDS = 4, 15, 45


class Routes:
    """Each asks for a reply, and returns its tokens and when its first text came."""

    def __init__(self, client, model):
        self._client, self._model = client, model

    def chat(self, messages, tokens, deadline=3600):
        reply = self._client.chat.completions.create(
            model=self._model,
            messages=messages,
            max_tokens=tokens,
            extra_body={"deadline": deadline},
        )
        return reply.usage.completion_tokens, time.perf_counter()

    def streamed(self, messages, tokens):
        first = None
        for chunk in self._client.chat.completions.create(
            model=self._model,
            messages=messages,
            max_tokens=tokens,
            stream=True,
            extra_body={"deadline": 3600},
        ):
            if first is None and chunk.choices[0].delta.content:
                first = time.perf_counter()
        return chunk.usage.completion_tokens, first

    def responses(self, messages, tokens):
        reply = self._client.responses.create(
            model=self._model,
            input=messages,
            max_output_tokens=tokens,
            extra_body={"deadline": 3600},
        )
        return reply.usage.output_tokens, time.perf_counter()

    def run(self, messages, tokens):
        rule = {"any_text": True, "max_tokens": tokens}
        body = {"messages": messages, "rule": rule, "deadline": 3600}
        outcome = self._client.post("/run", body=body, cast_to=httpx2.Response).json()
        return len(outcome["reply_ids"]), time.perf_counter()


def timed(route, messages, tokens):
    """Its tokens, and the seconds to its first text and to its end."""
    began = time.perf_counter()
    said, first = route(messages, tokens)
    return said, first - began, time.perf_counter() - began


def together(route, conversations, clients):
    """The tokens a second, and each request's figures."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        found = list(pool.map(lambda each: timed(route, each, REPLY_TOKENS), conversations))
    return sum(tokens for tokens, _, _ in found) / (time.perf_counter() - began), found


def streaming(client, model, _):
    """The first text is timed on a new prompt, and the cost on one that is cached for both."""
    routes, plain, cold, warm = Routes(client, model), [], [], []
    routes.chat(fresh(STORY), 8)
    for _ in range(PAIRS):
        messages = fresh(STORY)
        cold.append(timed(routes.streamed, messages, STREAMED_TOKENS))
        plain.append(timed(routes.chat, messages, STREAMED_TOKENS))
        warm.append(timed(routes.streamed, messages, STREAMED_TOKENS))
    tokens, first, whole = (median(column) for column in zip(*cold, strict=True))
    cost = median(ours[2] / theirs[2] for ours, theirs in zip(warm, plain, strict=True)) - 1
    print(
        f"streaming {tokens} tokens: first text after {first:.2f} s of {whole:.2f} s "
        f"({first / whole:.1%}). It costs {cost:+.1%} beside a plain request"
    )


def each_route(client, model, _):
    """A long conversation's history is shared and cached, as in a later turn. Its end is new."""
    routes, history = Routes(client, model), fresh("")[:1]
    for turn in range(HISTORY_TURNS):
        history.append({"role": "user", "content": notes(turn * TURN_SENTENCES, TURN_SENTENCES)})
        history.append({"role": "assistant", "content": "Noted."})

    def long():
        number = fresh("")[0]["content"].partition(".")[0]
        return [*history, {"role": "user", "content": f"{number}. {STORY}"}]

    routes.chat(long(), 1)
    print("| Conversation | Clients | Route | Tokens a second | First text, s | Whole, s |")
    for length, make in {"short": lambda: fresh(STORY), "long": long}.items():
        for clients in CLIENTS:
            for route in routes.chat, routes.streamed, routes.responses, routes.run:
                conversations = [make() for _ in range(max(clients, LEAST_REQUESTS))]
                rate, found = together(route, conversations, clients)
                _, first, whole = (median(column) for column in zip(*found, strict=True))
                figures = f"{rate:.0f} | {first:.2f} | {whole:.2f}"
                print(f"| {length} | {clients} | {route.__name__} | {figures} |", flush=True)


def overload(client, model, _):
    routes = Routes(client, model)
    rate, _ = together(routes.chat, [fresh(STORY) for _ in range(32)], 32)
    capacity = rate / REPLY_TOKENS

    def ask():
        began = time.perf_counter()
        try:
            routes.chat(fresh(STORY), REPLY_TOKENS, DEADLINE_SECONDS)
        except openai.APIStatusError as error:
            return error.status_code, time.perf_counter() - began
        return 200, time.perf_counter() - began

    began, asked = time.perf_counter(), []
    with ThreadPoolExecutor(256) as pool:
        for number in range(int(OVERLOAD * capacity * OVERLOAD_SECONDS)):
            time.sleep(max(began + number / (OVERLOAD * capacity) - time.perf_counter(), 0))
            asked.append(pool.submit(ask))
    found, took = [each.result() for each in asked], time.perf_counter() - began
    print(
        f"overload: {OVERLOAD} times {capacity:.1f} requests a second, due in {DEADLINE_SECONDS} s"
    )
    for status, count in sorted(Counter(status for status, _ in found).items()):
        seconds = [each for code, each in found if code == status]
        print(
            f"  {status}: {count}, or {count / took:.1f} a second, after {median(seconds):.2f} s "
            f"at the median and {max(seconds):.2f} s at worst"
        )
