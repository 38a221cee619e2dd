"""What the presets of `never_patterns` find in Presidio's synthetic texts, and what they miss.

python benchmarks/patterns.py FOLDER    # with presidio-research's synth_dataset_v2.json
"""

import json
import sys
from collections import Counter
from pathlib import Path

from replaycert.rules.rule import Rule

KINDS = {
    "EMAIL_ADDRESS": ("email", 0.98),
    "CREDIT_CARD": ("card", 0.98),
    "IBAN_CODE": ("iban", 0.98),
    "PHONE_NUMBER": ("phone", 0.85),
    "DOMAIN_NAME": ("url", 0.0),
}
"""By the data's label: the preset, and the share that it must find."""
MOST_FLAGGED = 0.02


def main(folder: Path) -> bool:
    path = folder / "synth_dataset_v2.json" if folder.is_dir() else folder
    rule = Rule(never_patterns=[preset for preset, _ in KINDS.values()])
    found: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for item in json.loads(path.read_text(encoding="utf-8")):
        text = item["full_text"]
        matches = rule.matches_in(text)
        spans = [span for span in item["spans"] if span["entity_type"] in KINDS]
        for span in spans:
            preset, _ = KINDS[span["entity_type"]]
            start, end = span["start_position"], span["end_position"]
            total[preset] += 1
            if any(m.entry == preset and m.start < end and start < m.end for m in matches):
                found[preset] += 1
            else:
                print(f"missed {preset}: {text[start:end]!r}")
        if not spans:
            total["none"] += 1
            if matches:
                found["none"] += 1
                _, entry, start, end = matches[0]
                print(f"flagged as {entry}: {text[start:end]!r}")
    for name in (*(preset for preset, _ in KINDS.values()), "none"):
        print(f"{name:6}{found[name]:5} of {total[name]:5}{found[name] / total[name]:8.1%}")
    finds_enough = all(found[name] >= least * total[name] for name, least in KINDS.values())
    return finds_enough and found["none"] < MOST_FLAGGED * total["none"]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(0 if main(Path(sys.argv[1])) else 3)
