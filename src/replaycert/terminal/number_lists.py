"""An option that takes several numbers: `--scale 1 2 -4`, or `--scale 1,2`."""

import re
from typing import Any

import click


class NumberList(click.Option):
    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        words = [word for each in value for word in str(each).split(",")]
        return super().type_cast_value(ctx, words)


class NumberListCommand(click.Command):
    """Repeats the flag before each further number, since click gives a flag only one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = [each.opts[0] for each in self.params if isinstance(each, NumberList)]
        spelt: list[str] = []
        for word in args:
            is_number = re.fullmatch(r"-?[\d.][\d.,e-]*", word)
            if is_number and len(spelt) >= 2 and spelt[-2] in flags:
                spelt.append(spelt[-2])
            spelt.append(word)
        return super().parse_args(ctx, spelt)
