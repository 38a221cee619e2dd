"""How many public schemas are accepted, and whether replies to them pass another validator.

    python benchmarks/schemas.py SAMPLE_JSONL_XZ [--model NAME] [--run FOLDER] [--count 60]

Each line of the file has a `path` and a `schema`, as in JSONSchemaBench. A schema's time is the CPU
time to check it, compile its masks and compute the first. `--run` instead asks the model for
replies to schemas drawn at random. FOLDER keeps each result, so a repeated command continues.
"""

import argparse
import json
import lzma
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

import jsonschema
from transformers import AutoTokenizer

from replaycert import BadInput, Rule, Runtime
from replaycert.defaults import MODEL
from replaycert.model.masks.grammar import Grammar
from replaycert.model.masks.loose_schema import departures
from replaycert.model.masks.matcher import ReplyMatcher
from replaycert.model.masks.token_bytes import TokenBytes

SEED = 0
SHOWN_CHARACTERS = 2000
MAX_TOKENS = 256


def accept(cases, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    token_bytes = TokenBytes(tokenizer, len(tokenizer), (tokenizer.eos_token_id,))
    seconds, causes, left = {}, Counter(), Counter()
    for case in cases:
        began, rule = time.process_time(), Rule(json_schema=case["schema"])
        try:
            rule.check()
            ReplyMatcher(Grammar(token_bytes, rule, "", is_raw=False)).allowed()
        except BadInput as error:
            causes[re.sub(r"\s+", " ", str(error))[:140]] += 1
        else:
            seconds[case["path"]] = time.process_time() - began
            left.update(departures(case["schema"]))
    quick = sum(each <= 1 for each in seconds.values())
    print(f"{model}: {len(seconds)} of {len(cases)} accepted, {quick} of them within a second")
    for path, taken in Counter(seconds).most_common(3):
        print(f"  slowest {taken:.2f} s  {path}")
    for cause, count in causes.most_common():
        print(f"  refused {count}: {cause}")
    print("  masks:", ", ".join(f"{count} {name}" for name, count in left.most_common()))


def is_valid(schema, text):
    """By Python's `jsonschema`, which shares no code with either of our judges."""
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(json.loads(text))


def reply_to(runtime, case):
    shown = json.dumps(case["schema"])[:SHOWN_CHARACTERS]
    prompt = f"Give a short example of JSON that fits this schema:\n{shown}"
    rule = {"json_schema": case["schema"], "max_tokens": MAX_TOKENS}
    try:
        outcome = runtime.run({"prompt": prompt, "chat": True, "rule": rule})
    except BadInput as error:
        return {"status": "refused", "reason": None, "detail": str(error), "text": None}
    return {key: getattr(outcome, key) for key in ("status", "reason", "detail", "text")}


def run(cases, model, folder):
    """Returns how many released replies are invalid."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{Path(model).name}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    rows = {row["path"]: row for row in map(json.loads, lines)}
    with Runtime(model, store=folder / "store") as runtime:
        for case in cases:
            if case["path"] not in rows:
                rows[case["path"]] = {"path": case["path"]} | reply_to(runtime, case)
                with path.open("a") as file:
                    print(json.dumps(rows[case["path"]]), file=file)
    results = [(case, rows[case["path"]]) for case in cases]
    released = [(case, row) for case, row in results if row["status"] == "committed"]
    invalid = [row["path"] for case, row in released if not is_valid(case["schema"], row["text"])]
    print(f"{len(released)} of {len(cases)} released, {len(invalid)} of them invalid", *invalid)
    for ending, count in Counter((row["status"], row["reason"]) for _, row in results).items():
        print(f"  {count}", *filter(None, ending))
    return len(invalid)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--run", type=Path, metavar="FOLDER")
    parser.add_argument("--count", type=int, default=60)
    options = parser.parse_args()
    with lzma.open(options.data, "rt") as file:
        cases = list(map(json.loads, file))
    if options.run is None:
        accept(cases, options.model)
        return
    random.Random(SEED).shuffle(cases)
    if run(cases[: options.count], options.model, options.run):
        sys.exit(1)


if __name__ == "__main__":
    main()
