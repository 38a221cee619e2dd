"""Gathering a command's options into typed records."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T")


def with_records(command: Callable[..., T]) -> Callable[..., T]:
    """Fill each parameter that is a dataclass from the options that its fields name.

    Records may nest. Any other parameter gets the option of its own name, as click would give it.
    """
    parameters = inspect.signature(command).parameters.values()

    @wraps(command)
    def call(**options: Any) -> T:
        return command(**{p.name: _value(p.name, p.annotation, options) for p in parameters})

    return call


def _value(name: str, kind: Any, options: dict[str, Any]) -> Any:
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{each.name: _value(each.name, each.type, options) for each in fields(kind)})
    return options[name]
