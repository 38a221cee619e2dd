"""What is stored does not move when the live code does, and later versions have a way in."""

import importlib
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgpack
import pytest

from replaycert import BadInput, StoreError, verify_log
from replaycert.audit import schema
from replaycert.audit.store import Store
from replaycert.certs.entries import write_entry
from replaycert.protocols.frame.request_wire import MeasurementRequest
from replaycert.wire import v3
from replaycert.wire.codec import Codec
from replaycert.wire.encoding import Record
from replaycert.wire.v1 import Stored, default_layers, probe_allowance
from tests import records
from tests.test_format_3 import unpack
from tests.verify.forging import forge, start

ROOT = Path(__file__).parents[2]
EDITS = [
    ("certs/cell.py", "    chat: bool = False\n", "    chat: bool = False\n    added: int = 0\n"),
    ("certs/protocol.py", "    seed: Count = 0\n", "    seed: Count = 0\n    added: int = 0\n"),
    ("certs/terms.py", "    matmul: str\n", "    matmul: str\n    added: int = 0\n"),
    ("certs/protocol.py", "SHRINK = 16", "SHRINK = 17"),
    ("certs/protocol.py", 'Tier("stride", 96)', 'Tier("stride", 64)'),
    ("engine/probe.py", "FRAME_SIZE = 8", "FRAME_SIZE = 4"),
    ("protocols/explain/*.py", "FreezeUpdates", "Renamed"),
    ("protocols/explain/*.py", "FreezeAll", "AlsoRenamed"),
]
VERIFY = """
import sys
from pathlib import Path
import replaycert
assert replaycert.load_protocol("default").tiers[1].budget == 64
for folder in map(Path, sys.argv[1:]):
    key = (folder / "log.key").read_text()
    for name in ("store", "export"):
        print(replaycert.verify_log(folder / name, key=key, allow_erased=True).runs["committed"])
    print(replaycert.verify_log(folder / "one-run", key=key, protocol="default").status)
"""


def test_versions_1_and_3_verify_after_edits_to_the_live_classes(tmp_path):
    source = shutil.copytree(ROOT / "src/replaycert", tmp_path / "replaycert")
    for pattern, old, new in EDITS:
        holding = [path for path in source.glob(pattern) if old in path.read_text("utf-8")]
        assert holding, old
        for path in holding:
            path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    v1 = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")
    done = subprocess.run(
        [sys.executable, "-c", VERIFY, v1, unpack(tmp_path / "v3")],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["4", "4", "verified", "16", "16", "verified"], done.stderr


def descendants(kind):
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


def test_no_ask_inherits_from_a_live_class():
    for path in ROOT.glob("src/replaycert/protocols/*/wire*.py"):
        importlib.import_module(f"replaycert.protocols.{path.parent.name}.{path.stem}")
    modules = {base.__module__ for ask in descendants(MeasurementRequest) for base in ask.__mro__}
    ours = {module for module in modules if module.startswith("replaycert.")}
    assert "replaycert.protocols.p3c.wire" in ours
    others = {module for module in ours if not module.endswith(("wire", "wire_v2", "wire_v3"))}
    assert others == {"replaycert.wire.v1"}


def test_the_unstored_rules_of_version_1_are_as_they_were_released():
    assert [default_layers(depth) for depth in (4, 7, 30)] == [(1, 2, 3), (1, 3, 5), (7, 15, 22)]
    allowed = [probe_allowance(call, 32, 16) for call in ("read", "gradient", "frame")]
    assert allowed == [49, 48, 1]


def test_the_unstored_rules_of_version_3_are_as_they_were_released():
    assert [v3.rule_layers(depth) for depth in (4, 30)] == [(1, 2, 3), (7, 15, 22, 27, 28, 29)]
    assert (v3.ENERGY_TOKENS, v3.MOST_UNDONE) == (256, 16)
    assert v3.PHASE_STEPS == {"subject": (0,), "last": (0,), "answer": (1, 2)}


class First(Stored, frozen=True):
    size: int


class Third(Stored, frozen=True):
    size: int
    colour: str


class Live(Record, frozen=True):
    size: int
    colour: str = "grey"


CODEC = Codec(Live, {1: First, 3: Third})


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_record_reads_back_in_every_version_that_can_hold_it(version):
    data = CODEC.write(Live(7), version)
    assert CODEC.read(data, version) == Live(7)
    assert ("colour" in msgpack.unpackb(data)) == (version == 3)


def test_a_setting_is_never_dropped_to_fit_an_older_version():
    with pytest.raises(BadInput, match="version 1 cannot store"):
        CODEC.write(Live(7, "red"), 1)
    assert CODEC.write_oldest(Live(7, "red")) == CODEC.write(Live(7, "red"), 3)
    assert CODEC.write_oldest(Live(7)) == CODEC.write(Live(7), 1)


def from_the_future(batch):
    fields = msgpack.unpackb(write_entry(start()(batch)))
    return msgpack.packb(fields | {"version": 99, "novelty": True})


def test_a_signed_entry_of_a_later_version_asks_for_a_newer_release(cli, tmp_path):
    done = cli("verify", tmp_path, "--key", forge(tmp_path, from_the_future))
    assert "cannot read format version 99. Install a newer release" in done.err
    assert done.code == 2


def test_an_unsigned_one_is_only_damage(cli, tmp_path):
    key = forge(tmp_path / "signed", start())
    forge(tmp_path / "swapped", from_the_future)
    shutil.copy(tmp_path / "signed/checkpoint", tmp_path / "swapped")
    done = cli("verify", tmp_path / "swapped", "--key", key)
    assert done.code == 4, done.err
    assert cli("log", "list", "--store", tmp_path / "swapped", "--key", key).code == 4


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_store_migrates_whole_or_not_at_all_at_its_next_write(
    is_sound, ledger, store, monkeypatch
):
    records.committed(ledger)
    now = max(schema.VERSIONS)
    table = "CREATE TABLE notes (text TEXT) STRICT"
    migration = (table,) if is_sound else (table, "NOT SQL")
    later = schema.StoreVersion(migration, schema.VERSIONS[now].tables | {table})
    monkeypatch.setitem(schema.VERSIONS, now + 1, later)

    def version():
        with closing(Store(store)) as opened:
            return opened.version()

    assert verify_log(store).runs == {"committed": 1}
    assert version() == now
    if is_sound:
        records.committed(ledger)
    else:
        with pytest.raises(StoreError, match="syntax error"):
            records.committed(ledger)
    assert version() == (now + 1 if is_sound else now)
    assert verify_log(store).runs == {"committed": 2 if is_sound else 1}
