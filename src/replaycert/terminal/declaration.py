"""A function's signature as the one declaration of its settings, for Python and the command line.

    @declared
    def study(starts: Annotated[int, Meta(ge=1), Option("Random starts.")] = 1) -> ...

A parameter with a marker (`Option`, `Positional` or `Flags`) is on the command line too. One
without takes the command's option of the same name, if there is one. Keywords that several
functions share are a `TypedDict`, given as `**shared: Unpack[...]`, and their markers hold their
defaults.
"""

import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import wraps
from inspect import Parameter
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

import click
from msgspec import Meta

from replaycert.errors import BadInput
from replaycert.terminal.options import together
from replaycert.terminal.records import with_records

Given = ParamSpec("Given")
R = TypeVar("R")
Decorator = Callable[[Any], Any]

COMPARISONS = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Marker:
    default: Any = None
    """For a field of a `TypedDict`, which cannot state its own."""
    read: Callable[..., Any] | None = None
    """Makes the value from the command's options that its parameters name."""

    def declare(self, setting: "DeclaredParameter") -> Decorator:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Option(Marker):
    """Its type, range and default are the parameter's. A sequence takes one flag for each item."""

    help: str
    _: KW_ONLY
    flag: str | None = None
    metavar: str | None = None
    type: "click.ParamType[Any] | None" = None
    """For a path, since a parameter's type does not tell a file from a folder."""
    more: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else `click.option` is to be given."""

    def declare(self, setting: "DeclaredParameter") -> Decorator:
        keywords = {"help": self.help, "metavar": self.metavar, **self.more}
        if setting.item is bool:
            keywords["is_flag"] = True
        else:
            keywords |= {"type": self.type or setting.click_type, "multiple": setting.is_sequence}
        if setting.default is Parameter.empty:
            keywords.setdefault("required", True)
        elif setting.default is not None:
            keywords |= {"default": setting.default, "show_default": True}
        flag = self.flag or "--" + setting.name.replace("_", "-")
        return click.option(flag, setting.name, **keywords)


@dataclass(frozen=True, eq=False)
class Positional(Marker):
    type: "click.ParamType[Any] | None" = None

    def declare(self, setting: "DeclaredParameter") -> Decorator:
        is_required = setting.default is Parameter.empty
        return click.argument(setting.name, type=self.type, required=is_required)


@dataclass(frozen=True, eq=False)
class Flags(Marker):
    """Options that other commands have too, or several that make one value."""

    options: Decorator = field(default_factory=together)

    def declare(self, setting: "DeclaredParameter") -> Decorator:
        return self.options


class DeclaredParameter:
    """One parameter of a declared function."""

    def __init__(self, name: str, annotation: Any, default: Any = Parameter.empty) -> None:
        self.name = name
        self.annotation = annotation
        self.default = default
        self.marker: Marker | None = None
        self.bounds = Meta()
        self.is_sequence = False
        self.item = self._unwrapped(annotation)
        """The type of its value, or of each of its values."""

    @classmethod
    def keyword(cls, name: str, annotation: Any) -> "DeclaredParameter":
        """A field of a `TypedDict`."""
        setting = cls(name, annotation)
        setting.default = setting.marker.default if setting.marker else None
        return setting

    @property
    def click_type(self) -> Any:
        """Whatever is not a number is text."""
        limits = self._limits()
        if not limits:
            return self.item if self.item in (int, float) else str
        within: Any = click.IntRange if self.item is int else click.FloatRange
        low, high = limits.get("ge", limits.get("gt")), limits.get("le", limits.get("lt"))
        return within(low, high, min_open="gt" in limits, max_open="lt" in limits)

    def declare(self) -> Decorator:
        return self.marker.declare(self) if self.marker else together()

    def require_valid(self, given: Any) -> None:
        if given is None and self.default is None:
            return
        if get_origin(self.item) is Literal and given not in get_args(self.item):
            choices = ", ".join(get_args(self.item))
            raise BadInput(f"`{self.name}` is one of {choices}, and not {given!r}")
        limits = self._limits()
        if not limits:
            return
        if self.is_sequence and not isinstance(given, Collection):
            raise BadInput(f"`{self.name}` is a list, and not {given!r}")
        for value in given if self.is_sequence else [given]:
            holds = (getattr(operator, name)(value, limit) for name, limit in limits.items())
            if not isinstance(value, Integral if self.item is int else Real) or not all(holds):
                words = " and ".join(f"{COMPARISONS[name]} {limits[name]:,}" for name in limits)
                noun = "whole number" if self.item is int else "number"
                raise BadInput(f"`{self.name}` is a {noun}, {words}, and not {value!r}")

    def _limits(self) -> dict[str, float]:
        limits = {name: getattr(self.bounds, name) for name in COMPARISONS}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def _unwrapped(self, annotation: Any) -> Any:
        origin, parts = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            for note in parts[1:]:
                if isinstance(note, Marker):
                    self.marker = note
                elif isinstance(note, Meta):
                    self.bounds = note
        elif origin is Sequence:
            self.is_sequence = True
        elif origin not in (Union, UnionType) or parts[1:] != (NoneType,):
            return annotation
        return self._unwrapped(parts[0])


def declared(function: Callable[Given, R]) -> Callable[Given, R]:
    """Hold each call to the bounds, and fill in the shared keywords, which `help` then lists."""
    signature, settings = inspect.signature(function), list(_settings(function))
    parameters = []
    for each in settings:
        own = signature.parameters.get(each.name, Parameter(each.name, Parameter.KEYWORD_ONLY))
        is_marked = get_origin(each.annotation) is Annotated
        annotation = get_args(each.annotation)[0] if is_marked else each.annotation
        parameters.append(own.replace(annotation=annotation, default=each.default))
    whole = signature.replace(parameters=parameters)

    @wraps(function)
    def call(*arguments: Given.args, **keywords: Given.kwargs) -> R:
        bound = whole.bind(*arguments, **keywords)
        bound.apply_defaults()
        for each in settings:
            each.require_valid(bound.arguments[each.name])
        return function(*bound.args, **bound.kwargs)

    call.__signature__ = whole  # type: ignore[attr-defined]
    return call


def options_of(function: Callable[..., Any], omit: Iterable[str] = ()) -> Decorator:
    """The decorator that gives a command the options of a declared function, or of a class."""
    return together(*(each.declare() for each in _settings(function) if each.name not in omit))


def arguments_of(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """What to call it with, from the options that click has parsed."""
    arguments = {}
    for each in reversed(list(_settings(function))):  # a file of tensors comes first, and is slow
        if each.marker and each.marker.read:
            arguments[each.name] = with_records(each.marker.read)(**options)
        elif each.name in options:
            arguments[each.name] = options[each.name]
    return arguments


def _settings(function: Any) -> Iterator[DeclaredParameter]:
    own = inspect.unwrap(vars(function).get("__init__", function))
    for each in inspect.signature(own).parameters.values():
        if each.kind is Parameter.VAR_KEYWORD:
            [shared] = get_args(each.annotation)
            yield from (
                DeclaredParameter.keyword(*field) for field in shared.__annotations__.items()
            )
        else:
            yield DeclaredParameter(each.name, each.annotation, each.default)
