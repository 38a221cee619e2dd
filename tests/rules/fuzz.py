"""Fuzzes the parser of rules with atheris: `python -m tests.rules.fuzz -max_total_time=600`.

An input is a rule's JSON. One that is accepted is also compiled into masks, and given some texts to
judge. Only `BadInput` may come of it.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from tests import tiny

with atheris.instrument_imports(
    include=["replaycert.rules", "replaycert.formats", "replaycert.model.masks"]
):
    from replaycert import BadInput, Cell
    from replaycert.formats.json_text import json_object
    from replaycert.formats.rule_file import rule_of
    from replaycert.model.tokens import Tokens
    from replaycert.rules.validator import breach

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^x+$", "maxLength": 3, "format": "date"},
        "b": {"anyOf": [{"$ref": "#/$defs/n"}, {"enum": [1.5, None]}, {"const": "c"}]},
        "c": {"type": "array", "items": {"type": ["integer", "null"]}, "minItems": 1},
    },
    "$defs": {"n": {"type": "number", "minimum": -1, "exclusiveMaximum": 9, "multipleOf": 2}},
    "required": ["a"],
    "additionalProperties": False,
}
SEEDS = [
    {"one_of": ["Yes", "No é"], "max_tokens": 8, "max_energy": 0.5},
    {"regex": r"(?i)(a|[b-d\s]){1,3}\d+\p{L}?", "never": ["ab"]},
    {"never": ["cat", "ß"], "stop": ["\n"]},
    {"any_text": True},
    {"json_schema": SCHEMA, "never": ["x"]},
    *({"json_schema": part} for part in (*SCHEMA["properties"].values(), SCHEMA["$defs"]["n"])),
]
TEXTS = "", "Yes", "a1", '{"a": "x", "b": [1e999, "\\ud800"]}', "2"
TOKENIZER = tiny.make_tokenizer()
TOKENS = Tokens(TOKENIZER, len(TOKENIZER), window=4096, eos_ids=(1,))


def one_input(data):
    with suppress(BadInput):
        rule = rule_of(json_object(data.decode(errors="replace")))
        cell = Cell.parse({"prompt": "a", "rule": rule})
        TOKENS.subject(cell, bytes(32), "2026-01-01")
        for text in TEXTS:
            breach(cell.rule, text)


if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp())
    for number, seed in enumerate(SEEDS):
        (corpus / str(number)).write_text(json.dumps(seed))
    atheris.Setup([*sys.argv, str(corpus)], one_input)
    atheris.Fuzz()
