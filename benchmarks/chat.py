"""The chat route on a real daemon, through the official client.

    python benchmarks/chat.py FOLDER [PART ...] [--model NAME]

FOLDER keeps the store, and `policy`'s results, so a repeated command continues. Use a quiet
machine.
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
    parser.add_argument("--limit", type=int, help="for `policy`: only so many requests")
    parser.add_argument("--no-topics", dest="topics", action="store_false", help="for `policy`")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(cpu_name(), flush=True)
    for name in given.parts or PARTS:
        with in_process(given.model, given.folder / "store") as http:
            client = chat_client(http)
            if name == "policy":
                under_policy.measure(client, given.model, given.folder, given.topics, given.limit)
            else:
                PARTS[name](client, given.model, given.folder)
