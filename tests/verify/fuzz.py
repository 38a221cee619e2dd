"""Fuzzes the verifier with atheris: `python -m tests.verify.fuzz -max_total_time=300`.

Each input spoils one record or file of a small honest study. A spoilt record is hashed and signed
again, as its key's holder could, so that the fuzzer gets past the signature.
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["replaycert"]):
    from replaycert import ReplayCertError, verify_log
    from tests.verify.spoiling import spoilt_export

FOLDER = Path(tempfile.mkdtemp()) / "export"


def one_input(data):
    shutil.rmtree(FOLDER, ignore_errors=True)
    key = spoilt_export(FOLDER, data)
    with suppress(ReplayCertError):
        verify_log(FOLDER, key=key)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
