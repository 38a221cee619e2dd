"""What release 0bc29c9 offered, and how to read the same facts from the code of today.

This folder is a program written against that release, and every later one must run it unchanged.
A later release may add names, flags, routes and keys, so each comparison is "at least these".
`surface.json` and `documents.json` were written once, by that release. Never write them again.
"""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text("utf-8"))
DOCUMENTS = json.loads(Path(__file__).with_name("documents.json").read_text("utf-8"))

# The keys of these tables follow what happened, such as which tiers certified.
COUNTS = "tiers", "runs", "replayed", "blobs"


def assert_keys(name, document):
    """The document has every key, at every depth, that the release's document of this name had."""
    today = keys_of(document)
    lost = [
        f"{place}.{key}"
        for place, keys in DOCUMENTS[name].items()
        for key in keys
        if key not in today.get(place, ())
    ]
    assert not lost, f"{name} has lost {lost}"


def keys_of(document):
    """The keys of each object by its place. `[]` is any item, and `*` any P3C candidate."""
    found = defaultdict(set)

    def visit(place, value):
        if isinstance(value, list | tuple):
            for item in value:
                visit(f"{place}[]", item)
        elif isinstance(value, dict):
            for key, item in value.items():
                name = "*" if "|" in str(key) else str(key)
                found[place].add(name)
                is_count = key in COUNTS and isinstance(item, dict) and "of" not in item
                if not is_count:
                    visit(f"{place}.{name}", item)

    visit("$", document)
    return found


def assert_plain(value, place="$"):
    """It is made of dicts, lists and scalars, with no record or array of ours or numpy's."""
    if type(value) is dict:
        for key, item in value.items():
            assert isinstance(key, str), f"{place} has the key {key!r}"
            assert_plain(item, f"{place}.{key}")
    elif type(value) in (list, tuple):
        for item in value:
            assert_plain(item, f"{place}[]")
    else:
        assert isinstance(value, str | int | float | None), f"{place} is a {type(value)}"


def json_of(done, codes=(0,)):
    """The document that a command printed, once its exit code has been checked."""
    assert done.code in codes, done.err or done.out
    return done.json


def parameters_of(function):
    """Each parameter's kind, in order, with ` optional` after it if it has a default."""
    return {
        each.name: each.kind.name.lower() + ("" if each.default is each.empty else " optional")
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    }


def flags_of(help_text):
    """Each flag, spelt `--flag=` if it takes a value."""
    options = help_text.partition("\nOptions:\n")[2].partition("\nCommands:\n")[0]
    found = []
    for names, value in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", options, re.MULTILINE):
        found += [f"{name}=" if value else name for name in names.split(", ")]
    return found


def arguments_of(help_text):
    """The words after `[OPTIONS]` in the usage line. An optional one is in brackets."""
    usage = help_text.partition("\n\n")[0].partition("[OPTIONS]")[2]
    return re.sub(r"\{[^}]*\}", "CHOICE", usage).split()  # a list of choices may be wrapped


def routes_of(openapi):
    """Each route as its method and path, with its query and header parameters."""
    return {
        f"{method.upper()} {path}": [
            each["name"].lower() for each in operation.get("parameters", ()) if each["in"] != "path"
        ]
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    }
