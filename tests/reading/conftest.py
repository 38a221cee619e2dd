import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from replaycert import Cell, Rule
from replaycert.audit.export import export
from replaycert.audit.store import Store
from replaycert.formats.policy_file import read_policy
from tests.cells import PROMPT
from tests.reading.logs import DAY, MARKUP, POLICY, at, bound_run
from tests.rules.asking import ROOMY

TURNS = [
    {"role": "system", "content": "one small owl"},
    {"role": "user", "content": "red cat\nblue dog"},
    {"role": "assistant", "content": "old green"},
    {"role": "user", "content": MARKUP},
]


@pytest.fixture(scope="session")
def desk(model, tmp_path_factory):
    """A day of the tiny Llama under one policy, and its exports. Leave them unharmed."""
    from replaycert.runtime.service import Service

    folder = tmp_path_factory.mktemp("desk")
    (folder / "desk.toml").write_text(POLICY)
    policy = read_policy(folder / "desk.toml")
    with Service(model, store=folder / "store") as service, at(f"{DAY}T09:30"):

        def run(rule, commits=True, **cell):
            cell = Cell.parse(cell | {"rule": policy.tightened_by(rule)})
            return bound_run(service, cell, ROOMY, policy, commits)

        runs = {
            "steered": run(Rule(), prompt=PROMPT, id=7),
            "chat": run(Rule(one_of=["red"]), messages=TURNS, id="<b>turns"),
            "uncommitted": run(Rule(regex="[c]a[t]"), commits=False, prompt=PROMPT),
            "abstained": run(Rule(max_tokens=1, max_energy=1e-9), prompt=PROMPT),
        }
    with closing(Store(folder / "store")) as store:
        export(store, folder / "whole")
        export(store, folder / "redacted", redact=True)
        key = str(store.verifier())

    def flags(name):
        return "--store", folder / name, "--key", key

    return SimpleNamespace(folder=folder, key=key, flags=flags, **runs)


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path / "v1")
