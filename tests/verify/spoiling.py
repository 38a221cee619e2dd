"""A small honest study as an export, spoilt in the ways that some bytes choose."""

from contextlib import suppress

import msgpack
from msgspec.structs import replace

from replaycert.audit.checkpoint import Checkpoint
from replaycert.audit.merkle import Frontier
from replaycert.audit.tiles import blob_path, write_file, write_tiles
from replaycert.certs.entries import RELEASE as RELEASE_CODEC
from replaycert.certs.entries import (
    Attempt,
    CommitAttempt,
    Conclusion,
    Decision,
    Observation,
    Seal,
    Start,
    write_entry,
)
from replaycert.certs.events import TRAJECTORY, ProbeCall
from replaycert.certs.protocol import DEFAULT
from replaycert.certs.reply import Writes
from replaycert.certs.study import INPUTS, STUDY_EVENT, Inputs, WorkPeriod
from replaycert.certs.terms import SUBJECT as SUBJECT_CODEC
from replaycert.certs.terms import TERMS as TERMS_CODEC
from replaycert.errors import EvidenceError
from replaycert.protocols.cohort.judge import KIND
from replaycert.protocols.cohort.plan import Arm, CohortPlan
from replaycert.wire.codec import LATEST
from replaycert.wire.encoding import digest
from replaycert.wire.v3 import SALT_BYTES
from tests import records
from tests.records import ACTION, CERTIFIED, COMMITTED, RELEASE, SUBJECT, TERMS
from tests.verify.forging import PASSED, RUN, SIGNER

STUDY = {"study_id": "5" * 32, "time": 0}
ODD = [None, True, 0, 1, 2, 3, -1, 2**31, 2**63, 0.0, -1.0, 1.7e308, -1.7e308, "", "x", b"", [], {}]
ODD += [[0], [[]], [1.7e308, -1.7e308], "select", "fp32", "final", "supplied", "unsteered", "frame"]
RECORDS = 18
PLAN = CohortPlan(model="model", cells=1, arms=(Arm("cohort", DEFAULT),))
CODECS = {
    "plan": KIND.codec,
    "subject": SUBJECT_CODEC,
    "trajectory": TRAJECTORY,
    "inputs": INPUTS,
    "release": RELEASE_CODEC,
    "observation": STUDY_EVENT,
}


def spoilt_export(folder, choices):
    """Each four bytes are a record, two for a place in it, and what to put there."""
    edits = [choices[n : n + 4] for n in range(0, min(len(choices), 16) - 3, 4)]
    numbers = iter(range(RECORDS))

    def spoil(data, is_record=True):
        number = next(numbers)
        for which, high, low, how in edits:
            if which % RECORDS == number:
                data = edited(data, 256 * high + low, how, is_record and how < 224)
        return data

    def keep(domain, record):
        data = spoil(record if domain == "writes" else CODECS[domain].write(record, LATEST))
        if domain in ("plan", "trajectory", "observation"):
            data = bytes(SALT_BYTES) + data
        write_file(folder, blob_path(name := digest(domain, data)), data)
        return name

    plan = keep("plan", PLAN)
    terms = replace(TERMS, subject=keep("subject", SUBJECT))
    with suppress(EvidenceError):
        terms = TERMS_CODEC.read(spoil(TERMS_CODEC.write(terms, LATEST)), LATEST)
    writes = keep("writes", Writes.blob_of(ACTION, SUBJECT.salt))
    trial = replace(records.trial(terms=terms), action=writes)
    events = (
        records.restored(terms),
        records.opened(1, terms),
        ProbeCall(trial.stamp, "frame", "bf16"),
        trial,
    )
    final = keep("trajectory", [replace(records.final(terms=terms), action=writes)])
    inputs = keep("inputs", Inputs(bytes(32), (SUBJECT.cell,)))
    entries = [
        Seal(**STUDY, step=0, plan=plan, inputs=(inputs,), heading=PLAN.heading),
        Start(**RUN, step=0, terms=terms, attempt=Attempt(STUDY["study_id"], 0, 0)),
        Decision(
            **RUN,
            step=1,
            trajectory=keep("trajectory", events),
            verdict=CERTIFIED,
            trials=(PASSED,),
        ),
        CommitAttempt(
            **RUN, step=2, trajectory=final, verdict=COMMITTED, release=keep("release", RELEASE)
        ),
        Observation(**STUDY, step=1, record=keep("observation", WorkPeriod(1, 1.0, ()))),
        Conclusion(**STUDY, step=2, status="pass", reasons=()),
    ]
    entries, tree = [spoil(write_entry(entry)) for entry in entries], Frontier()
    for entry in entries:
        tree.append(entry)
    write_tiles(folder, entries)
    write_file(folder, "checkpoint", SIGNER.sign(Checkpoint("forger", tree.size, tree.root)))
    for name in ("checkpoint", "tile/entries/000.p/6", "tile/0/000.p/6"):
        write_file(folder, name, spoil((folder / name).read_bytes(), False))
    return str(SIGNER.verifier)


def edited(data, place, how, by_value):
    with suppress(ValueError, TypeError):
        if by_value and (slots := list(_slots(root := msgpack.unpackb(data)))):
            holder, key = slots[place % len(slots)]
            is_nested = isinstance(holder[key], bytes) and len(holder[key]) > 32
            if is_nested and how % 2:
                holder[key] = edited(holder[key], place // len(slots) + how, how // 2, True)
            else:
                holder[key] = ODD[how % len(ODD)]
            return msgpack.packb(root)
    at = place % len(data)
    return data[:at] + bytes([how]) + data[at + 1 :]


def _slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])
