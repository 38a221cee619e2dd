import functools
import gc
import json
import os
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import pytest
from hypothesis import settings

from replaycert.audit.ledger import Ledger
from replaycert.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_model"):
            item.add_marker("slow")
    # Files with long tests go first, so that no process is left to finish one alone.
    long = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in long)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks torch and transformers again


@pytest.fixture(scope="session", autouse=True)
def _states(tmp_path_factory):
    """No store, not even a session's, leaves its newest checkpoint in the real home."""
    folder = tmp_path_factory.mktemp("states")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPLAYCERT_STATE", str(folder / "session"))
        yield folder


@pytest.fixture(autouse=True)
def _no_outer_settings(monkeypatch, tmp_path, _states):
    monkeypatch.setenv("REPLAYCERT_STATE", str(_states / uuid4().hex))  # tests copy one log
    monkeypatch.setenv("REPLAYCERT_STORE", str(tmp_path / "store"))
    monkeypatch.delenv("REPLAYCERT_KEY_FILE", raising=False)
    monkeypatch.delenv("REPLAYCERT_MATMUL", raising=False)


@pytest.fixture(autouse=True)
def _unrendered_plots(request, monkeypatch):
    """Rendering is most of a small study's time. Our own code still draws on every figure."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def one_arbitrary_target(monkeypatch):
    """`explain` searches for six, which the tiny models spell letter by letter."""
    monkeypatch.setattr("replaycert.protocols.explain.study.ARBITRARY_WORDS", ("north",))


@pytest.fixture
def on_stock(monkeypatch):
    """Kernels whose bits belong to one machine, so that the environment names it."""
    monkeypatch.setenv("REPLAYCERT_MATMUL", "stock")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    from tests import tiny

    @functools.cache
    def make(family="llama", **changes):
        return str(tiny.save_model(tmp_path_factory.mktemp(family), family, **changes))

    return make


@pytest.fixture(scope="session")
def model(model_of):
    return model_of()


@pytest.fixture(scope="session")
def wired_model(tmp_path_factory):
    from tests import wired

    return str(wired.save_model(tmp_path_factory.mktemp("wired")))


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def ledger(store):
    with closing(Ledger(store)) as opened:
        yield opened


@pytest.fixture(scope="session")
def public_data():
    """Other projects' test files, which we do not redistribute. See docs/development.md."""
    folder = Path(os.environ.get("REPLAYCERT_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("REPLAYCERT_TEST_DATA names no folder")
    return folder


@pytest.fixture
def runtime(model, store):
    from replaycert import Runtime

    with Runtime(model, store=store) as opened:
        yield opened


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the real entry point in this process, which has already paid for importing torch."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        done = Finished(stopped.value.code, *capsys.readouterr())
        print(done.out, done.err)  # so that a failing test shows what the last command said
        return done

    return call
