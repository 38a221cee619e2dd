import json

import pytest

NEXT_LETTER = dict(zip("abcdefgh", "bcdefghi", strict=True))


@pytest.fixture
def plan(tmp_path, wired_model):
    def write(**changes):
        settings = {
            "model": wired_model,
            "layer": 1,
            "bos": False,
            "template": "design design {} =",
            "fit": ["1", "2", "3"],
            "cases": NEXT_LETTER,
            "prefixes": {"next": "successor ", "other": "abstract "},
        } | changes
        lines = (f"{k} = {json.dumps(v, separators=(',', '='))}" for k, v in settings.items())
        path = tmp_path / "plan.toml"
        path.write_text("\n".join(lines))
        return path

    return write
