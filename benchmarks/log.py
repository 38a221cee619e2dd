"""How appending and verifying scale from 10,000 to 100,000 runs, and how fast such a log is read.

For `writing`, one real run on the default model is the pattern. Each copy has its own id, salt
and action. For `reading`, real chat runs under a policy are the patterns. Each copy has its own
id and time, and shares its pattern's blobs. For `trying`, one real chat run is the pattern, and
each copy has its own prompt and reply too, drawn from the words of our docs. Those copies verify,
and do not replay. `erasing` searches that store, and erases a few of its runs.
"""

import argparse
import json
import os
import random
import re
import resource
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from msgspec.structs import replace

from replaycert import Action, Cell, Runtime, load_protocol
from replaycert.audit.commit import FinalReplay
from replaycert.audit.ledger import Ledger
from replaycert.audit.stored_run import StoredRun
from replaycert.certs.chat import Message
from replaycert.certs.events import Logged, Trial
from replaycert.certs.obey import ReplyFacts
from replaycert.certs.statement import Released, stated_digest
from replaycert.certs.terms import SaltedPolicy
from replaycert.reading.filters import DAY, parse_period
from replaycert.rules.policy import Policy
from replaycert.rules.rule import Rule
from replaycert.runtime.service import Service

SIZES = 10_000, 100_000
TIMED_APPENDS = 300
VERIFY = """
import os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from replaycert import verify_log
began = time.perf_counter()
runs = verify_log(sys.argv[1]).runs["committed"]
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(f"verified {runs / (time.perf_counter() - began):,.0f} runs/s in {int(peak) / 1000:.0f} MB")
"""
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICY = Policy(
    name="support",
    fallback="Sorry, I can't help with that.",
    rule=Rule(never=("Paris", "Apple", "blue"), max_tokens=20),
)
SYSTEM = {"role": "system", "content": "You are a shop's assistant. <b>Be brief.</b>"}
CHATS = [
    (["What is the capital of France?"], {}),
    (["Hi", "Hello! How can I help?", "Who makes the iPhone?"], {}),
    (["<script>alert(1)</script> What colour is the sky?\n<img src=x onerror=alert(2)>"], {}),
    (["What is 2 + 2? </dd></details><h1>Answer in *one* word & stop</h1>"], {}),
    (["Is the sun hot?"], {"one_of": ["yes", "no"]}),
    (["Name the capital of France."], {"max_energy": 1e-7}),
]
FIRST_DAY, DAYS, ONE_DAY = "2026-03-01", 30, "2026-03-14"
REPEATS = 5
RUNS_AT_ONCE = 2000
WORDS_OF_A_REPLY, BANNED_WORDS = (20, 120), 5000
DETAILS = (
    *("jo.smith@example.org", "help@shop.example", "+44 20 7946 0958", "4111 1111 1111 1111"),
    *("DE89 3704 0044 0532 0130 00", "https://example.com/returns", "order 48213", "£19.99"),
)
DRAFT = """
name = "draft"
[rule]
never_patterns = ["email", "phone", "card", "iban", "url"]
allow = ["help@shop.example"]
never = ["guarantee", "free of charge"]
never_words = {words}
"""


def copy_of(run, cell=None, text=None):
    """With a `text`, the tokens of its reply are respelt to give that."""
    subject = replace(run.subject, salt=secrets.token_bytes(32), cell=cell or run.subject.cell)
    terms = replace(run.terms, subject=subject.digest)
    binding, witness = terms.binding, run.released
    action, reply = witness.action, witness.reply
    if text is None:
        action = Action(action.values * np.random.uniform(0.9, 1))
    else:
        first, *between, end = reply.tokens
        words = text.encode().split(b" ", len(between))
        tokens = [replace(t, spelling=b" " + w) for t, w in zip(between, words[1:], strict=True)]
        first = replace(first, spelling=words[0])
        reply = replace(reply, salt=secrets.token_bytes(32), tokens=(first, *tokens, end))
    named = {"action": subject.name_of(action), "reply": reply and ReplyFacts.of(reply, action)}

    def moved(event):
        event = replace(event, stamp=replace(event.stamp, binding=binding))
        if isinstance(event, Trial):
            return Logged(replace(event, **named), action, reply)
        return Logged(event)

    release = replace(run.release, salt=subject.salt, text=text or run.release.text)
    return terms, subject, list(map(moved, run.events())), moved(run.final).event, release


def pattern_of(store, run_id):
    """A committed run with one trial, whose blobs are read only once."""
    run = StoredRun.find(Ledger(store).store, run_id)
    events = list(run.events())
    run.events, [run.final] = lambda: events, run.blobs.events(run.commit)
    return run


def append(ledger, run):
    """Seconds for one run through the ledger's own three durable transactions."""
    terms, subject, events, final, release = copy_of(run)
    began = time.perf_counter()
    opened = ledger.start(terms, subject)
    opened.record(events)
    opened.decide("exhausted")
    ledger.commit(opened.id, FinalReplay(final, release))
    return time.perf_counter() - began


def fill(ledger, run, count, copy=copy_of):
    """The same entries, many runs to a transaction."""
    for first in range(0, count, RUNS_AT_ONCE):
        with ledger._writing() as batch:  # `writing` refuses the entries of a run
            for _ in range(min(RUNS_AT_ONCE, count - first)):
                terms, subject, events, final, release = copy(run)
                run_id = secrets.token_hex(16)
                committed = replace(run.verdict, action=final.action)
                released = Released.at_commit(committed, "", release, run.released.reply)
                batch.keep("subject", subject.blob)
                batch.entries += [
                    replace(run.start, run_id=run_id, terms=terms),
                    replace(
                        run.decision,
                        run_id=run_id,
                        step=1,
                        trajectory=batch.keep_trajectory([each.event for each in events]),
                        trials=batch.keep_trials(events, terms, subject),
                        verdict=replace(committed, status="certified"),
                    ),
                    replace(
                        run.commit,
                        run_id=run_id,
                        step=2,
                        trajectory=batch.keep_trajectory([final]),
                        verdict=committed,
                        release=batch.keep_release(release),
                        statement=stated_digest(terms, subject, released),
                    ),
                ]


def writing(folder):
    cell = json.loads(
        (Path(__file__).parents[1] / "examples/two-digit.jsonl").read_text().split("\n")[0]
    )
    with Runtime(store=folder / "pattern", protocol="paper") as runtime:
        run_id = runtime.run(cell).run_id
    pattern = pattern_of(folder / "pattern", run_id)
    ledger, held = Ledger(folder / "log"), 0
    for size in SIZES:
        fill(ledger, pattern, size - held - TIMED_APPENDS)
        os.sync()
        each = statistics.median(append(ledger, pattern) for _ in range(TIMED_APPENDS))
        print(f"{size:,} runs: appending takes {1000 * each:.1f} ms; ", end="", flush=True)
        subprocess.run([sys.executable, "-c", VERIFY, folder / "log"], check=True)
        held = size


def chat_patterns(store):
    salted = SaltedPolicy(secrets.token_bytes(32), POLICY)
    protocol = load_protocol("default").extend(
        name="brief", tiers=[{"finder": "short-solve", "budget": 8}]
    )
    with Service(CHAT_MODEL, store=store) as service:
        for number, (texts, asked) in enumerate(CHATS):
            turns = [
                {"role": "assistant" if place % 2 else "user", "content": text}
                for place, text in enumerate(texts)
            ]
            rule = POLICY.tightened_by(Rule(**asked))
            cell = Cell.parse({"messages": [SYSTEM, *turns], "id": f"chat-{number}", "rule": rule})
            request = service.make_request(cell, protocol, more=0)
            request = request._replace(subject=replace(request.subject, policy=salted))
            service.begin(request, secrets.token_hex(16), None).result()


def fill_month(source, store, count):
    with closing(Ledger(source)) as pattern, closing(Ledger(store)) as ledger:
        runs = [StoredRun.of(pattern.store, run_id) for run_id in pattern.store.ids()]
        began, chance = parse_period(FIRST_DAY, None, None).since, random.Random(0)
        times = sorted(began + int(chance.triangular(0, DAYS * DAY)) for _ in range(count))
        for first in range(0, count, 5000):
            with ledger._writing() as batch:
                for run in runs if first == 0 else ():
                    for entry in run.entries:
                        for domain, name in run.blobs.references(entry):
                            batch.keep(domain, run.blobs.read(domain, name))
                for started in times[first : first + 5000]:
                    own = {"run_id": secrets.token_hex(16), "time": started}
                    batch.entries += [replace(each, **own) for each in chance.choice(runs).entries]


def timed(label, *arguments, repeats=REPEATS):
    """The whole command, from the start of Python, at the median."""
    command = [sys.executable, "-c", "from replaycert.cli.main import main; main()", *arguments]
    walls, busy = [], []
    for _ in range(repeats):
        began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        walls.append(time.perf_counter() - began)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        busy.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    print(f"{label}: {statistics.median(walls):.2f} s, {statistics.median(busy):.2f} s of CPU")


def reading(folder):
    if not (folder / "chats").exists():
        chat_patterns(folder / "chats")
    if not (folder / "month").exists():
        fill_month(folder / "chats", folder / "month", SIZES[-1])
    with closing(Ledger(folder / "month")) as ledger:
        key, run_id = str(ledger.store.verifier()), ledger.store.ids(limit=1)[0]
    store, day, page = ("--store", folder / "month"), ("--day", ONE_DAY), folder / "month.html"
    timed("list a day's hardest", "log", "list", *store, *day, "--hardest")
    timed("list by status", "log", "list", *store, "--status", "abstained")
    timed("list by id", "log", "list", *store, "--id", "chat-1")
    timed("list by policy", "log", "list", *store, "--policy", POLICY.name)
    timed("show a run", "log", "show", run_id, *store)
    timed("report all", "log", "report", *store, "--out", page, repeats=1)
    print(f"the page has {page.stat().st_size / 1000:,.0f} kB")
    shutil.rmtree(folder / "day", ignore_errors=True)
    timed("export a day", "log", "export", folder / "day", *store, *day, repeats=1)
    export = "--store", folder / "day", "--key", key
    timed("list that export's hardest", "log", "list", *export, "--hardest", repeats=1)


def words_of_the_docs():
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    prose = " ".join(page.read_text() for page in pages)
    return re.findall(r"(?<= )[A-Za-z]+[,.]?(?= )", prose)


def fill_distinct(folder, count):
    policy = Policy(name="support", rule=Rule(never_words=("Zyxwv",)))
    asked = [SYSTEM, {"role": "user", "content": "What is the capital of France?"}]
    with Service(CHAT_MODEL, store=folder / "one-chat") as service:
        cell = Cell.parse({"messages": asked, "rule": {"regex": ".+"}})  # a form is one segment
        salted = service.salted(policy, service.protocol)
        request = service.make_request(cell, service.protocol, more=0, policy=salted)
        run_id = service.begin(request, secrets.token_hex(16), None).result().run_id
    words, chance, numbers = words_of_the_docs(), random.Random(0), iter(range(count))

    def copy(run):
        number, said = next(numbers), chance.choices(words, k=chance.randint(*WORDS_OF_A_REPLY))
        if chance.random() < 0.25:
            said.insert(chance.randrange(1, len(said)), chance.choice(DETAILS))
        messages = [Message(**SYSTEM), Message("user", " ".join(chance.choices(words, k=12)))]
        cell = replace(run.subject.cell, messages=messages, id=f"ticket-{number}")
        return copy_of(run, cell, " ".join(said))

    with closing(Ledger(folder / "distinct")) as ledger:
        fill(ledger, pattern_of(folder / "one-chat", run_id), count, copy)


def trying(folder):
    if not (folder / "distinct").exists():
        fill_distinct(folder, SIZES[-1])
    chance, known = random.Random(1), sorted(set(filter(str.isalpha, words_of_the_docs())))
    made_up = ["".join(chance.choices(ascii_lowercase, k=7)) for _ in range(BANNED_WORDS - 100)]
    words = made_up + chance.sample([each for each in known if len(each) > 5], 100)
    (folder / "draft.toml").write_text(DRAFT.format(words=json.dumps(words)))
    store = "--store", folder / "distinct"
    timed("try a policy", "policy", "try", folder / "draft.toml", *store, repeats=1)


def erasing(folder):
    if not (folder / "distinct").exists():
        fill_distinct(folder, SIZES[-1])
    store = "--store", folder / "distinct"
    os.sync()
    timed("search for common text", "log", "list", *store, "--search", "THE")
    timed("search for rare text", "log", "list", *store, "--search", "Order 48213 the")
    timed("search for absent text", "log", "list", *store, "--search", "nobody said this")
    with closing(Ledger(folder / "distinct")) as ledger:
        oldest = ledger.store.ids()[::-1]
        left = (each for each in oldest if each not in ledger.store.blobs.erased)
        chosen = list(islice(left, REPEATS))
    for run_id in chosen:  # the oldest have the most runs after them that could quote them
        timed("erase a run", "log", "erase", "--run", run_id, *store, repeats=1)


PARTS = {"writing": writing, "reading": reading, "trying": trying, "erasing": erasing}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="writing")
    parser.add_argument(
        "--keep", type=Path, help="A folder for the stores, which all parts but `writing` reuse."
    )
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        PARTS[asked.part](asked.keep or Path(scratch))
