"""What reading costs follows what is wanted, and not the size of the file."""

import json
import tracemalloc

import pytest

from replaycert import BadInput, Cell, read_cells

ROW = {"prompt": "p" * 1000, "target": "t"}


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [("a.jsonl", "", json.dumps(ROW)), ("a.csv", "prompt,target\n", ",".join(ROW.values()))],
    ids=["jsonl", "csv"],
)
def test_one_cell_of_a_large_file_takes_little_memory(name, head, row, tmp_path):
    (path := tmp_path / name).write_text(head + f"{row}\n" * 30_000 + '"\n')
    tracemalloc.start()
    try:
        assert len(read_cells(path, limit=1).cells) == 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_too_many_rows_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr("replaycert.formats.cells.reading.MAX_CELLS", 3)
    assert len(read("a.jsonl", [ROW] * 3).cells) == 3
    monkeypatch.delattr(Cell, "parse")
    with pytest.raises(BadInput, match="rows at most"):
        read("a.jsonl", [ROW] * 4)


def test_a_table_may_have_very_many_ignored_columns(read):
    names = [f"n{number}" for number in range(20_000)]
    found = read("a.csv", ",".join(["prompt", "target", *names]) + "\np,t" + ",x" * len(names))
    assert (len(found.cells), len(found.ignored_columns)) == (1, len(names))
