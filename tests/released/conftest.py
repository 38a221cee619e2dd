import json

import pytest

from replaycert import Runtime, save_action
from tests.cells import EASY, GRID
from tests.wired import p3c_plan

pytest.register_assert_rewrite("tests.released.frozen")

OFFSET_PLAN = """
model = "replaced by the caller"
layer = 1
bos = false
template = "design design {} ="
fit = ["1", "2", "3"]
controls = 2
cases = { a = "b", b = "c", c = "d", d = "e", e = "f", f = "g", g = "h", h = "i" }
prefixes = { next = "successor ", other = "abstract " }
"""


@pytest.fixture(scope="session")
def certified(model, tmp_path_factory):
    """An outcome whose action makes the tiny Llama say "green"."""
    with Runtime(model, store=tmp_path_factory.mktemp("certified") / "store") as runtime:
        return runtime.certify(EASY)


@pytest.fixture
def action_file(certified, tmp_path):
    save_action(path := tmp_path / "green.safetensors", certified.action, certified.model)
    return path


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "signing.key"


@pytest.fixture
def own_store(tmp_path):
    """Not the folder in $REPLAYCERT_STORE, so only a call that heeds `store` finds it."""
    return tmp_path / "own-store"


@pytest.fixture
def write(tmp_path):
    def write_file(name, text, encoding="utf-8"):
        (path := tmp_path / name).write_text(text, encoding)
        return path

    return write_file


@pytest.fixture
def write_rows(write):
    def write_file(name, rows, encoding="utf-8"):
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
        return write(name, "\n".join(lines), encoding)

    return write_file


@pytest.fixture
def grid_file(write_rows):
    return write_rows("grid.jsonl", [cell.to_dict() for cell in GRID])


@pytest.fixture
def roomy_file(write):
    """A protocol under which the tiny Llama is steered in a few updates."""
    limits = "write", "prompt_energy", "answer_energy", "energy", "cohort_energy"
    lines = ['extends = "paper"', *(f"limits.{name} = 1" for name in limits)]
    return write("roomy.toml", "\n".join(lines))


@pytest.fixture
def offset_plan(write):
    return write("offset.toml", OFFSET_PLAN)


@pytest.fixture
def transfer_plan(write):
    return write("p3c.toml", p3c_plan("replaced by the caller", replicate="[]"))
