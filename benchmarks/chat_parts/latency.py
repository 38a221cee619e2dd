"""A short request beside long ones, and the later turns of a conversation."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from rule_cases.texts import PROMPTS, SENTENCES

LONG_REPLY_TOKENS, TURN_SENTENCES = 256, 12
_numbers = itertools.count(1000)


def timed(client, model, messages, max_tokens):
    began = time.perf_counter()
    reply = client.chat.completions.create(
        model=model, messages=messages, max_tokens=max_tokens, extra_body={"deadline": 600}
    )
    if reply.replaycert["status"] != "committed":
        raise RuntimeError(reply.replaycert)
    return time.perf_counter() - began, reply


def fresh(text):
    """A conversation that shares no more than its first few tokens with any other."""
    system = {"role": "system", "content": f"{next(_numbers)}. You are a helpful assistant."}
    return [system, {"role": "user", "content": text}]


def notes(first, count):
    return " ".join(sentence for _, sentence in (2 * SENTENCES)[first : first + count])


def sharing(client, model, _):
    def short():
        return timed(client, model, fresh("What is the capital of France?"), 8)[0]

    story = "Write a very long story, in ten chapters."
    long_prompt = f"{notes(0, 122)}\n\n{story}"
    short()
    alone = median(short() for _ in range(5))
    cases = {
        "one request": [(long_prompt, LONG_REPLY_TOKENS)],
        "two requests": [(long_prompt, 8), (story, LONG_REPLY_TOKENS)],
    }
    for name, asked in cases.items():
        with ThreadPoolExecutor() as pool:
            longs = [pool.submit(timed, client, model, fresh(text), most) for text, most in asked]
            beside = []
            time.sleep(1)
            while not all(each.done() for each in longs):
                beside.append(short())
                time.sleep(2)
        usages = [each.result()[1].usage for each in longs]
        sizes = ", ".join(f"{each.prompt_tokens} + {each.completion_tokens}" for each in usages)
        print(
            f"sharing, beside {name} of {sizes} tokens: {median(beside) / alone:.1f} times its "
            f"{alone:.2f} s alone at the median of {len(beside)}, "
            f"and {max(beside) / alone:.1f} at worst"
        )


def turns(client, model, _):
    system, _ = fresh("")
    messages, seconds = [system], []
    timed(client, model, fresh("Hello"), 1)
    for turn in range(5):
        text = f"{notes(turn * TURN_SENTENCES, TURN_SENTENCES)}\n\n{PROMPTS[turn]}"
        messages.append({"role": "user", "content": text})
        took, reply = timed(client, model, messages, 16)
        seconds.append(f"{took:.2f}")
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    cold, _ = timed(client, model, [fresh("")[0], *messages[1:-1]], 16)
    print(
        f"turns: {', '.join(seconds)} s. The fifth has {reply.usage.prompt_tokens} tokens, "
        f"and takes {cold:.2f} s when nothing of it has been read"
    )
