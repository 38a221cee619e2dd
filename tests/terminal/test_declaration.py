"""A declared function and its command keep the same bounds and defaults."""

import inspect
from collections.abc import Sequence
from math import nan
from typing import Annotated, Literal, TypedDict, Unpack

import click
import pytest
from msgspec import Meta

from replaycert import BadInput, fit
from replaycert.terminal.declaration import Option, Positional, arguments_of, declared, options_of
from replaycert.terminal.number_lists import NumberList, NumberListCommand

Small = Annotated[int, Meta(ge=1, le=9)]


class Shared(TypedDict, total=False):
    tries: Annotated[Small, Option("", default=3)]
    scales: Annotated[Sequence[float], Option("", default=(1,), more={"cls": NumberList})]


@declared
def study(
    name: Annotated[str, Positional(read=lambda name: name.title())],
    *,
    share: Annotated[float | None, Meta(gt=0, lt=1), Option("")] = None,
    layers: Annotated[Sequence[Small], Option("", flag="--layer")] = (),
    is_dry: Annotated[bool, Option("")] = False,
    kind: Literal["a", "b"] = "a",
    **shared: Unpack[Shared],
):
    return name, share, layers, is_dry, kind, shared


@click.command(cls=NumberListCommand)
@options_of(study)
def command(**given):
    return study(**arguments_of(study, given))


def run(words):
    return command.main(["x", *words.split()], standalone_mode=False)


def test_both_have_the_same_defaults_and_take_the_same_values():
    assert run("") == study("X") == ("X", None, (), False, "a", {"tries": 3, "scales": (1,)})
    given = run("--share 0.5 --layer 1 --scales 1 -2,3 --layer 9 --is-dry --tries 9")
    assert given == study("X", share=0.5, layers=(1, 9), is_dry=True, tries=9, scales=(1, -2, 3))


@pytest.mark.parametrize(
    ("words", "keywords"),
    [
        ("--share 0", {"share": 0}),
        ("--share 1", {"share": 1}),
        ("--share nan", {"share": nan}),
        ("--layer 1 --layer 10", {"layers": [1, 10]}),
        ("--layer x", {"layers": 1}),
        ("--tries 0", {"tries": 0}),
        ("--tries 1.5", {"tries": 1.5}),
        ("--tries x", {"tries": None}),
        ("--kind a", {"kind": "c"}),
    ],
)
def test_both_refuse_what_is_out_of_bounds(words, keywords):
    with pytest.raises((click.UsageError, BadInput)) as refused:
        run(words)
    assert words.split()[0][2:] in getattr(refused.value, "format_message", refused.exconly)()
    with pytest.raises(BadInput, match=f"`{min(keywords)}` is"):
        study("X", **keywords)


def test_the_signature_lists_the_shared_keywords_and_no_others():
    assert inspect.signature(fit).parameters["controls"].default == 3
    with pytest.raises(TypeError, match="unexpected keyword argument 'control'"):
        fit([], "out.gguf", control=1)
