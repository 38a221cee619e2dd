"""The chat route on a real daemon, through the official client.

    python benchmarks/chat.py FOLDER [PART ...] [--model NAME]

FOLDER keeps the store, and `policy`'s results, so a repeated command continues. Time the other
parts on a quiet machine.
"""

import argparse
import sys
from pathlib import Path

from side_by_side.cpu import cpu_name

from replaycert.defaults import MODEL

sys.path.append(str(Path(__file__).parents[1]))
from chat_parts import latency, load, under_policy

from tests.daemon.serving import chat_client, in_process

PARTS = {
    "policy": under_policy.measure,
    "sharing": latency.sharing,
    "turns": latency.turns,
    "streaming": load.streaming,
    "routes": load.each_route,
    "overload": load.overload,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--model", default=MODEL)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(cpu_name(), flush=True)
    for name in given.parts or PARTS:
        flags = ["--policy", under_policy.POLICY] if name == "policy" else []
        with in_process(given.model, given.folder / "store", *flags) as http:
            PARTS[name](chat_client(http), given.model, given.folder)
