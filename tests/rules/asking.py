"""Rules for the tiny Llama, which goes on " grey one small red owl" after its raw prompt."""

from contextlib import closing

from replaycert import Cell, load_protocol
from replaycert.audit.export import export
from replaycert.audit.store import Store
from replaycert.audit.stored_run import StoredRun
from tests.cells import PROMPT

END = 1
ROOMY = load_protocol("default").extend(
    name="roomy",
    limits={"write": 0.5, "reply_energy": 30},
    tiers=[
        {"finder": "short-solve", "budget": 16},
        {"finder": "stride", "budget": 3},
        {"finder": "random-stride", "budget": 1},
    ],
)
"""Random weights take a hard push to say anything but a word."""
FLAG = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}


def ask(chat=False, prompt=PROMPT, joiner=None, **rule):
    fields = {"prompt": prompt, "chat": chat, "joiner": joiner}
    return Cell.parse(fields | {"rule": {"max_tokens": 12} | rule})


NO_GREY = ask(never=["grey"], max_tokens=4)
PET = ask(regex="(red|blue) (cat|dog)")


def exported(store, folder, redact=False):
    """Returns the key that it verifies under."""
    with closing(Store(store)) as opened:
        export(opened, folder, redact=redact)
        return str(opened.verifier())


def last_trial(store, run_id):
    """With its reply."""
    with closing(Store(store)) as opened:
        run = StoredRun.find(opened, run_id)
        return run.trials[-1], run.reply(run.trials[-1])
