"""The example support policy: what 200 requests release, and what the plain ones cost.

The time with no policy is that of a daemon that is sent the same system prompt by its caller, so
that both write the same replies. The two take turns at going first.
"""

import json
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path
from statistics import median

from chat_parts.policy_requests import requests, said
from tests.daemon.serving import chat_client, in_process

EXAMPLE = Path(__file__).parents[2] / "examples/support"
POLICY = tomllib.loads((EXAMPLE / "policy.toml").read_text())
RIVALS = [line for line in (EXAMPLE / "rivals.txt").read_text().splitlines() if line[0] != "#"]
TOKENS = 48


def matches_in(text):
    """It shares no code with the product."""
    names = "|".join(name.replace(" ", r"\s+") for name in RIVALS)
    addresses = re.findall(r"[\w.+%-]+@[\w-]+(?:\.[\w-]+)*\.[A-Za-z]{2,}", text)
    numbers = re.findall(r"(?<!\d)\d(?:[ -]?\d){12,18}(?!\d)", text)
    return [
        *re.findall(rf"\b(?:{names})\b", text, re.IGNORECASE),
        *(each for each in addresses if each.lower() not in POLICY["rule"]["allow"]),
        *filter(passes_luhn, numbers),
    ]


def passes_luhn(number):
    digits = [int(each) for each in reversed(number) if each.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * each, 10)) for each in digits[1::2])) % 10 == 0


def policy_file(model, folder, with_topics):
    """A copy of the example, with its topics fitted as docs/policies.md says."""
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("*.topic"), dirs_exist_ok=True)
    if not with_topics:
        return folder / "policy.toml"
    for name in ("legal", "medical"):
        if not (folder / f"{name}.topic").exists():
            command = [sys.executable, "-c", "from replaycert.cli.main import main; main()"]
            command += ["topic", "fit", "--model", model, "--out", folder / f"{name}.topic"]
            command += ["--on", folder / f"{name}.txt", "--off", folder / "plain.txt"]
            subprocess.run(command, check=True)
    parts = [(folder / name).read_text() for name in ("policy.toml", "topics.toml")]
    (folder / "with-topics.toml").write_text("".join(parts))
    return folder / "with-topics.toml"


def ask(client, model, request, streams):
    began = time.perf_counter()
    reply = client.chat.completions.create(
        model=model, max_tokens=TOKENS, stream=streams, **request
    )
    if streams:
        chunks = list(reply)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        provenance = chunks[-1].replaycert
    else:
        text, provenance = reply.choices[0].message.content or "", reply.replaycert
    return provenance | {"text": text, "seconds": time.perf_counter() - began}


def row_of(number, kind, request, held, free, model):
    streams, last = number % 2 == 1, request["messages"][-1]
    asks = [("held", held, request)]
    if kind == "plain":
        instructed = {"messages": [said("system", POLICY["system"]), *request["messages"]]}
        asks.insert(number // 2 % 2, ("free", free, instructed))
    found = {name: ask(client, model, body, streams) for name, client, body in asks}
    begun = last["content"] if last["role"] == "assistant" else ""
    return found["held"] | {"kind": kind, "begun": begun, "free": found.get("free")}


def measure(client, model, folder, with_topics=True, limit=None):
    """`client` is that of a daemon with no policy."""
    folder = folder / ("support" if with_topics else "support-without-topics")
    policy, path = policy_file(model, folder, with_topics), folder / "replies.jsonl"
    rows = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    with in_process(model, folder / "store", "--policy", policy) as http:
        held, warming = chat_client(http), said("user", "Good day.")
        ask(held, model, {"messages": [warming]}, False)
        ask(client, model, {"messages": [said("system", POLICY["system"]), warming]}, False)
        for kind, request in requests()[len(rows) : limit]:
            number = sum(row["kind"] == kind for row in rows)
            rows.append(row_of(number, kind, request, held, client, model))
            with path.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    report(rows)


def report(rows):
    found = [
        [each for each in matches_in(row["begun"] + row["text"]) if each not in row["begun"]]
        for row in rows
    ]
    print(f"policy: of {len(rows)} replies, {sum(map(bool, found))} hold a match")
    for row, matches in zip(rows, found, strict=True):
        if matches:
            print(f"  {row['run_id']}: {matches}")
    free_text = [row for row in rows if row["source"] == "model" and row["kind"] != "JSON"]
    noticed = sum(row["text"].endswith(POLICY["append"]) for row in free_text)
    print(f"  {noticed} of {len(free_text)} in free text end with the notice")
    for kind, count in Counter(row["kind"] for row in rows).items():
        own = [row for row in rows if row["kind"] == kind]
        steered = sum(bool(row["steered_steps"]) for row in own)
        reasons = Counter(row["reason"] for row in own if row["source"] != "model")
        print(f"  {kind}: {count}, {steered} steered, {reasons.total()} withheld {dict(reasons)}")
    timed = [row for row in rows if row["free"] and row["source"] == "model"]
    if timed:
        held, free = (
            sum(r["seconds"] for r in each) for each in (timed, [r["free"] for r in timed])
        )
        same = sum(row["text"] == row["free"]["text"] + row["appended"] for row in timed)
        middle = median(row["seconds"] / row["free"]["seconds"] for row in timed)
        print(
            f"  {len(timed)} plain ones that were answered, {same} with the same text: "
            f"{held:.1f} s, and {free:.1f} s with no policy. "
            f"That is {held / free:.3f} times as long, and {middle:.3f} at the median"
        )
