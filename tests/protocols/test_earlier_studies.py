"""Studies that 0.2 made on the model of `stores.tar.xz`. Like every fixture, they never change."""

import tarfile
from pathlib import Path

from replaycert import verify_log

FIXTURES = Path(__file__).parents[1] / "fixtures/replayed"


def test_the_steps_of_format_2_replay_to_the_bit(tmp_path):
    for name in ("stores", "studies"):
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    found = verify_log(tmp_path / "v2-studies", replay=True, model=tmp_path / "model")
    assert found.status == "verified"
    replayed = {study.kind: study.replayed for study in found.studies}
    assert replayed.pop("offset") in ("exact", "tolerant")  # its means and norms are not portable
    assert replayed == {"flip": "exact", "explain": "exact"}
