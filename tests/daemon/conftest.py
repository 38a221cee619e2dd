import threading

import pytest

from tests.daemon.serving import in_thread


@pytest.fixture
def http(model, store):
    with in_thread(model, store) as connected:
        yield connected


@pytest.fixture
def hold(monkeypatch):
    """Makes calls of a method wait until its gate is set. `calls` has the arguments of each."""
    gates = []

    def held(owner, name, may_go=False):
        method, gate = getattr(owner, name), threading.Event()
        gate.calls = []
        gates.append(gate)
        if may_go:
            gate.set()

        def waiting(*arguments, **options):
            gate.calls.append(arguments)
            assert gate.wait(60)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, waiting)
        return gate

    yield held
    for gate in gates:
        gate.set()
