import json

import pytest

from replaycert import BadInput, Rule
from replaycert.formats.rule_file import read_rule, read_schema

RULE = Rule(regex="a\nb", never=["é"], max_tokens=9)
TEXTS = {
    "rule.json": '{\n"regex": "a\\nb",\n"never": ["é"],\n"max_tokens": 9\n}\n',
    "RULE.TOML": 'regex = """\na\nb"""\nnever = ["é"]\nmax_tokens = 9\n',
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_file_is_the_same_rule_however_it_was_saved(name, newline, encoding, tmp_path):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    rule = read_rule(tmp_path / name)
    assert (rule.regex, list(rule.never), rule.max_tokens) == (RULE.regex, RULE.never, 9)


@pytest.mark.parametrize(
    ("name", "text"), [("r.json", '{"never_words": %s}'), ("r.toml", "never_words = %s")]
)
def test_a_file_holds_the_longest_list(name, text, tmp_path):
    words = [f"{number:020}" for number in range(100_000)]
    (tmp_path / name).write_text(text % json.dumps(words, indent=4))
    assert read_rule(tmp_path / name).never_words == words


def test_a_schema_keeps_the_order_of_its_keys(tmp_path):
    (path := tmp_path / "s").write_text('{"properties": {"b": {}, "a": {}}}', "utf-8-sig")
    assert list(read_schema(path)["properties"]) == ["b", "a"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("r.yaml", b"never: [a]", "ends in .json or .toml"),
        ("r.json", b'{"oneof": ["a"]}', "no key 'oneof'. Its keys are one_of"),
        ("r.json", b'{"type": "object"}', "goes under `json_schema`"),
        ("r.toml", b'never = "Apple"', r"Expected `array`.*never"),
        ("r.toml", b"", "empty"),
        ("r.toml", b"max_tokens = 0", "max_tokens"),
        ("r.toml", b'json_schema = "ticket.json"', "json_schema"),
        ("r.json", b'{"never": ["a"], "never": ["b"]}', "given twice"),
        ("r.json", b'{\n"never": ["a",]}', "line 2"),
        ("r.json", b'["a"]', "not a JSON object"),
        ("r.json", b'{"never": ["\xe9"]}', "saved as UTF-8"),
        ("r.json", b"[" * 100_000, "nested too deeply"),
        ("r.json", b" " * (2**23 + 1), "bytes at most"),
    ],
    ids=lambda value: str(value[:30]),
)
def test_a_bad_file_is_refused_by_name(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"{name}: .*{cause}"):
        read_rule(tmp_path / name)
