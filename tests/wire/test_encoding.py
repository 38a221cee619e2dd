import msgpack
import pytest

from replaycert import EvidenceError
from replaycert.certs.entries import Start, read_entry, write_entry
from replaycert.certs.events import TRAJECTORY
from replaycert.wire.encoding import digest, encode
from tests.records import ACTION, TERMS, trial

START = Start(run_id="0" * 32, step=0, time=1, terms=TERMS, attempt=None)
BYTES = write_entry(START)
FIELDS = msgpack.unpackb(BYTES)


def test_a_record_is_plain_msgpack_with_its_kind_and_version_first():
    assert list(FIELDS)[:2] == ["kind", "version"]
    assert msgpack.packb(FIELDS) == BYTES
    assert read_entry(BYTES) == START


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(BYTES[:-1], id="torn"),
        pytest.param(BYTES + BYTES[:9], id="torn second record"),
        pytest.param(bytes([BYTES[0] + 1]) + BYTES[1:] + b"\xa4time\x02", id="equal keys"),
        pytest.param(msgpack.packb(FIELDS | {"time": msgpack.Timestamp(1)}), id="timestamp"),
        pytest.param(msgpack.packb(FIELDS | {"time": msgpack.ExtType(1, b"1")}), id="extension"),
        pytest.param(msgpack.packb(dict(reversed(FIELDS.items()))), id="key order"),
        pytest.param(msgpack.packb(FIELDS | {"more": 1}), id="unknown key"),
        pytest.param(msgpack.packb(FIELDS | {"version": 0}), id="no such version"),
        pytest.param(msgpack.packb(FIELDS, use_single_float=True), id="short floats"),
        pytest.param(BYTES.replace(b"time\x01", b"time\xcc\x01"), id="long integer"),
        pytest.param(b"\x82\xa1x" + b"\x91" * 60_000, id="deep nesting"),
    ],
)
def test_any_other_spelling_is_refused(data):
    with pytest.raises(EvidenceError, match="encoding"):
        read_entry(data)


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_a_number_that_is_not_finite_is_refused(number):
    with pytest.raises(EvidenceError, match="encoding"):
        TRAJECTORY.read(encode([trial(ending=number)]), 1)


def test_each_kind_of_content_has_its_own_domain():
    assert digest("action", ACTION.blob) == ACTION.digest != digest("subject", ACTION.blob)
