import json

import pyarrow
import pyarrow.parquet
import pytest

from replaycert import read_cells


@pytest.fixture
def read(tmp_path):
    """Takes a file's text or bytes, or records to save in the container that its name says."""

    def save_and_read(name, content, **options):
        path = tmp_path / name
        if name.endswith(".parquet") and isinstance(content, list):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
        elif isinstance(content, list):
            path.write_text("".join(json.dumps(record) + "\n" for record in content))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cells(path, **options)

    return save_and_read
