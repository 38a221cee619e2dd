"""Refusing a repeat of an option that takes one value. click alone would keep the last."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import click


def refuse_repeats(command: click.Command) -> None:
    """In this command and in all those below it, whatever their classes."""
    command.make_parser = partial(_strict_parser, command.make_parser)  # type: ignore[method-assign]
    if isinstance(command, click.Group):
        for below in command.commands.values():
            refuse_repeats(below)


def _strict_parser(make_parser: Callable[[click.Context], Any], context: click.Context) -> Any:
    """Only click's parser sees each use of an option."""
    parser = make_parser(context)
    parse = parser.parse_args

    def parse_once(args: list[str]) -> tuple[Any, ...]:
        values, rest, used = parse(args)
        for option, count in Counter(used).items():
            if count > 1 and _takes_one_value(option) and not context.resilient_parsing:
                message = f"{max(option.opts, key=len)} takes one value, and is given {count} times"
                raise click.UsageError(message, context)
        return values, rest, used

    parser.parse_args = parse_once
    return parser


def _takes_one_value(option: click.Parameter) -> bool:
    return isinstance(option, click.Option) and not (
        option.multiple or option.count or option.is_flag
    )
