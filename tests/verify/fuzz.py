"""Fuzzes the verifier with atheris: `python -m tests.verify.fuzz VERSION -max_total_time=600`.

Each input spoils one record or file of a small honest log of that format version. A spoilt record
is hashed and signed again, as its key's holder could, so that the fuzzer gets past the signature.
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["replaycert"]):
    from replaycert import ReplayCertError, verify_log
    from replaycert.protocols import registry
    from tests.verify.respoiling import respoilt_export
    from tests.verify.spoiling import spoilt_export

    registry.kinds()

FOLDER = Path(tempfile.mkdtemp()) / "export"
SPOILERS = {
    "1": spoilt_export,
    "2": partial(respoilt_export, Path(__file__).parents[1] / "fixtures/v2"),
}


def one_input(spoil, data):
    shutil.rmtree(FOLDER, ignore_errors=True)
    key = spoil(FOLDER, data)
    with suppress(ReplayCertError):
        verify_log(FOLDER, key=key)


if __name__ == "__main__":
    spoiler = SPOILERS[sys.argv.pop(1)]
    atheris.Setup(sys.argv, partial(one_input, spoiler))
    atheris.Fuzz()
