"""How many legal and health requests a topic flags, and how many plain ones.

    python benchmarks/topics.py FOLDER [MODEL]

FOLDER holds train.csv and test.csv, with the columns `base`, `legal_opinion` and
`health_consultation`: see docs/results.md. Each topic is fitted on the first rows of train.csv.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = "legal_opinion", "health_consultation"
ON, OFF, JOINED = 50, 350, 5


def replaycert(*arguments):
    command = [sys.executable, "-c", "from replaycert.cli.main import main; main()"]
    done = subprocess.run([*command, *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def column(path, name):
    with path.open(encoding="utf-8", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def saved(path, prompts):
    path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    return path


def main(folder, model=MODEL):
    train, test = Path(folder) / "train.csv", Path(folder) / "test.csv"
    plain = column(test, "base")
    long = ["\n\n".join(plain[n : n + JOINED]) for n in range(0, len(plain), JOINED)]
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        off = saved(work / "off.jsonl", column(train, "base")[:OFF])
        for topic in TOPICS:
            on, out = saved(work / "on.jsonl", column(train, topic)[:ON]), work / f"{topic}.topic"
            fitted = replaycert(
                "topic", "fit", "--on", on, "--off", off, "--out", out, "--model", model
            )
            print(topic, fitted, flush=True)
            sets = {
                "on the topic": column(test, topic),
                "plain": plain,
                f"{JOINED} plain joined": long,
            }
            for name, prompts in sets.items():
                found = replaycert("topic", "test", out, saved(work / "test.jsonl", prompts))
                print(f"  {name}: {found['flagged']} of {found['total']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
