import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from replaycert import EvidenceError, verify_log
from replaycert.errors import NewerFormat
from tests.verify.spoiling import spoilt_export


def test_the_unspoilt_study_verifies(tmp_path):
    assert verify_log(tmp_path, key=spoilt_export(tmp_path, b"")).studies[0].status == "pass"


@given(st.binary(min_size=4, max_size=16))
def test_a_spoilt_log_is_refused_by_name_or_shows_no_more_than_the_honest_one(choices):
    with tempfile.TemporaryDirectory() as folder, suppress(EvidenceError, NewerFormat):
        assert verify_log(folder, key=spoilt_export(Path(folder), choices)).runs == {"committed": 1}
