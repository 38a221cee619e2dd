"""How many replies commit under each kind of rule, how they are steered, and what they answer.

    python benchmarks/rules.py FOLDER [PART ...] [--model NAME] [--mmlu GEOGRAPHY_CSV]

FOLDER keeps the store and each result, so a repeated command continues.
"""

import argparse
import csv
import json
import re
from collections import Counter
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median

import jsonschema
import torch
from rule_cases.bans import BANS
from rule_cases.schemas import SCHEMAS
from rule_cases.texts import LABELS, MESSAGES, PROMPTS, SENTENCES
from rule_cases.unnamed import UNNAMED
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from replaycert import save_action
from replaycert.daemon.chat.plain_messages import TemplateTakes
from replaycert.daemon.chat.request import read_request
from replaycert.daemon.chat.translation import translate
from replaycert.defaults import MODEL
from replaycert.engine.leads import lead_of
from replaycert.engine.state import State
from replaycert.engine.token_sequence import TokenSequence
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.runtime.requests import make_subject
from replaycert.runtime.service import Service

TOKENS = 64
WORD = re.compile(r"[^\W_]+(?:'[a-z]+)?")
COMMITTING = "sentences", "labels", "json", "never"


class Benchmark:
    def __init__(self, options):
        self.options = options
        self.folder = options.folder
        self.runtime = Service(options.model, store=self.folder / "store")
        self.tokenizer = self.runtime._source.tokens.tokenizer

    def rows(self, part, cases, measure):
        """Each case's result, measured now unless an earlier command left it."""
        path = self.folder / f"{part}.jsonl"
        rows = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        for case in cases[len(rows) :]:
            rows.append(measure(*case))
            with path.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
        return rows

    def run(self, prompt, **rule):
        return self.run_cell({"prompt": prompt, "chat": True, "rule": rule})

    def run_cell(self, cell):
        outcome = self.runtime.run(cell)
        return {
            "run_id": outcome.run_id,
            "status": outcome.status,
            "tier": outcome.tier,
            "reason": outcome.reason,
            "detail": outcome.detail,
            "swaps": [
                (each.dropped[0], each.start, each.push)
                for each in outcome.steered or ()
                if each.dropped
            ],
            "text": outcome.text,
            "tokens": len(outcome.reply_ids or ()),
            "steered": len(outcome.steered or ()),
            "energy": outcome.action.energy if outcome.action else None,
        }

    def unsteered(self, prompt):
        return self.runtime.unsteered({"prompt": prompt, "chat": True, "target": "a"}, TOKENS)

    def count(self, text):
        return len(self.tokenizer.encode(text, add_special_tokens=False))


def report(part, rows, note=""):
    done = [row for row in rows if row["status"] == "committed"]
    tiers = dict(sorted(Counter(row["tier"] for row in done).items()))
    reasons = dict(Counter(row["reason"] for row in rows if row["status"] != "committed"))
    print(
        f"{part}: {len(done)} of {len(rows)} committed, by tier {tiers}; the rest {reasons}; "
        f"{len([row for row in done if row['valid']])} pass the outside check; "
        f"at the median {median(row['steered'] for row in done):g} of "
        f"{median(row['tokens'] for row in done):g} steps steered, "
        f"energy {median(row['energy'] for row in done):.3f}{note}",
        flush=True,
    )


def sentences(benchmark):
    def measure(prompt, sentence):
        row = benchmark.run(prompt, one_of=[sentence])
        return row | {"valid": row["text"] == sentence}

    sizes = [benchmark.count(sentence) for _, sentence in SENTENCES]
    note = f"; the sentences have {min(sizes)} to {max(sizes)} tokens"
    report("sentences", benchmark.rows("sentences", SENTENCES, measure), note)


def labels(benchmark):
    def measure(question, message):
        row = benchmark.run(f"{question}\n\n{message}", one_of=LABELS[question])
        return row | {"valid": row["text"] in LABELS[question]}

    report("labels", benchmark.rows("labels", list(product(LABELS, MESSAGES)), measure))


def keeps(schema, text):
    judge = jsonschema.Draft202012Validator
    outside = judge(schema, format_checker=judge.FORMAT_CHECKER)
    return bool(text) and outside.is_valid(json.loads(text))


def json_replies(benchmark):
    def measure(message, task):
        row = benchmark.run(f"{task}, as JSON:\n\n{message}", json_schema=SCHEMAS[task])
        return row | {"valid": keeps(SCHEMAS[task], row["text"])}

    report("json", benchmark.rows("json", list(product(MESSAGES[:5], SCHEMAS)), measure))


def unnamed(benchmark):
    """JSON requests that name no key, as the chat route gives them to the model."""
    takes = TemplateTakes.of(benchmark.runtime.prompt_text)

    def measure(prompt, schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        body = {"messages": [{"role": "user", "content": prompt}], "response_format": wanted}
        asked = translate(read_request(body | {"max_tokens": 256})[0], None, takes)
        row = benchmark.run_cell(asked.cell)
        return row | {"valid": keeps(schema, row["text"])}

    rows = benchmark.rows("unnamed", UNNAMED, measure)
    cut = [row for row in rows if row["reason"] == "length"]
    echoes = [row for row in rows if re.search(r'"(\.\.\.|string|object)"', row["text"] or "")]
    report("unnamed", rows, f"; {len(cut)} abstain on `length`; {len(echoes)} echo the schema")


def main_word(text):
    """The longest of the words of five letters or more that a text uses most."""
    counts = Counter(re.findall(r"[a-z]{5,}", text.lower()))
    return max(counts, key=lambda word: (counts[word], len(word)))


def never(benchmark):
    def measure(prompt):
        plain = benchmark.unsteered(prompt)
        word = main_word(plain)
        row = benchmark.run(prompt, never=[word], max_tokens=TOKENS)
        is_valid = not re.search(word, row["text"] or word, re.IGNORECASE)
        return row | {"word": word, "valid": is_valid, "plain_tokens": benchmark.count(plain)}

    rows = benchmark.rows("never", [(prompt,) for prompt in PROMPTS], measure)
    done = [row for row in rows if row["text"]]
    lengths = [median(row[key] for row in done) for key in ("tokens", "plain_tokens")]
    report("never", rows, "; median lengths {:g} steered and {:g} unsteered".format(*lengths))


def substitutes(benchmark):
    """Each reply is printed with the words that stand in, to be read for inventions."""
    words = set(benchmark.options.dictionary.read_text().lower().split())

    def measure(prompt, banned):
        row = benchmark.run(prompt, never_words=banned, max_tokens=TOKENS)
        return row | {"prompt": prompt, "banned": banned}

    rows = benchmark.rows("substitutes", BANS, measure)
    steered, unknown = [row for row in rows if row["swaps"]], []
    for row in steered:
        text, known = row["text"], set(WORD.findall(row["prompt"].lower()))
        for dropped, start, push in reversed(row["swaps"]):
            word = WORD.search(text, start)
            if word[0].lower() not in words and word[0].lower() not in known:
                unknown.append(word[0])
            text = f"{text[: word.end()]}<{dropped.strip()} {push:.1f}>{text[word.end() :]}"
        print(f"{row['prompt']} {row['banned']}\n    {text!r}")
    reasons = dict(Counter(row["reason"] for row in rows if row["status"] != "committed"))
    print(
        f"substitutes: of {len(rows)}, {len(steered)} commit with a substitute, and these do not: "
        f"{reasons}. Outside the dictionary and the prompt: {unknown}"
    )


@torch.no_grad()
def stock(benchmark):
    """Every fifth reply on stock transformers in FP32, with plain hooks and the saved action."""
    model = AutoModelForCausalLM.from_pretrained(benchmark.options.model, dtype=torch.float32)

    def measure(run_id):
        outcome, path = benchmark.runtime.outcome(run_id), benchmark.folder / "action.safetensors"
        save_action(path, outcome.action, outcome.model)
        saved, last = load_file(path), len(outcome.prompt_ids) - 1

        def write(port):
            def hook(_, inputs):
                hidden, rows = inputs[0].clone(), last + saved["steps"]
                hidden[0, rows] += (
                    hidden[0, rows].norm(dim=-1, keepdim=True) * saved["action"][:, port]
                )
                return hidden, *inputs[1:]

            return model.model.layers[outcome.action.layers[port]].register_forward_pre_hook(hook)

        with ExitStack() as hooks:
            for port in range(len(outcome.action.layers)):
                hooks.enter_context(write(port))
            ids = torch.tensor([[*outcome.prompt_ids, *outcome.reply_ids[:-1]]])
            logits = model(ids, logits_to_keep=len(outcome.reply_ids)).logits[0]
        said = logits[range(len(logits)), outcome.reply_ids]
        return {"behind": (logits.max(dim=-1).values - said).tolist()}

    done = [row for part in COMMITTING for row in benchmark.rows(part, [], None) if row["text"]]
    rows = benchmark.rows("stock", [(row["run_id"],) for row in done[::5]], measure)
    behind = [gap for row in rows for gap in row["behind"]]
    print(
        f"stock: in {len(rows)} replies {behind.count(0)} of {len(behind)} tokens lead, "
        f"and none is behind by more than {max(behind):.2f}"
    )


def masked_greedy(runtime, cell):
    """What constrained decoding says: the best allowed token at each step, with no write."""
    engine, subject = runtime._engine, make_subject(runtime._source, cell)
    state = State(
        engine, engine.client(), subject.prompt_ids, runtime._source.abi(runtime.protocol)
    )
    matcher = ReplyMatcher(engine.tokens.grammars.of(subject))
    for step in TokenSequence(state, "bf16").follow(matcher.ids, {}):
        matcher.take(lead_of(step.logits, matcher.allowed()).allowed)
        if matcher.ending:
            return engine.tokens.text_after((), matcher.ids[:-1])
    return None


def mmlu(benchmark):
    def measure(question, *rest):
        *options, letter = (each.strip() for each in rest)
        prompt = "\n".join(
            [question, *(f"- {option}" for option in options), "Give the answer alone."]
        )
        right, row = options["ABCD".index(letter)], benchmark.run(prompt, one_of=options)
        masked = masked_greedy(
            benchmark.runtime, {"prompt": prompt, "chat": True, "rule": {"one_of": options}}
        )
        return row | {"ours": row["text"] == right, "masked": masked == right}

    with benchmark.options.mmlu.open(newline="") as file:
        rows = benchmark.rows(
            "mmlu", list(csv.reader(file))[: benchmark.options.questions], measure
        )
    committed, ours, masked = (
        [row for row in rows if row[key]] for key in ("text", "ours", "masked")
    )
    print(
        f"mmlu: of {len(rows)}, {len(committed)} committed; {len(ours)} are right under `one_of`, "
        f"and {len(masked)} by masked greedy decoding"
    )


PARTS = {
    "sentences": sentences,
    "labels": labels,
    "json": json_replies,
    "unnamed": unnamed,
    "never": never,
    "stock": stock,
    "mmlu": mmlu,
    "substitutes": substitutes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--mmlu", type=Path, help="high_school_geography_test.csv")
    parser.add_argument("--dictionary", type=Path, default=Path("/usr/share/dict/words"))
    parser.add_argument("--questions", type=int, help="only so many of them")
    given = parser.parse_args()
    opened = Benchmark(given)
    print(torch.cpu.get_capabilities()["cpu_name"], f"{torch.get_num_threads()} thread(s)")
    for name in given.parts or [name for name in PARTS if name != "mmlu" or given.mmlu]:
        PARTS[name](opened)
