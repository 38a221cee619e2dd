"""The option that names the blocks of a static vector."""

import re

import click


def _blocks(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[int]:
    blocks: list[int] = []
    for word in (word for words in given for word in words.split(",")):
        span = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", word)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise click.BadParameter(f"{word!r} is not a block from 0, or a range such as 10-20")
        blocks += range(int(span[1]), int(span[2] or span[1]) + 1)
    return blocks


layer_options = click.option(
    "--layer",
    "layers",
    metavar="N|A-B",
    multiple=True,
    callback=_blocks,
    help="The blocks, from 0, for a bare vector, or to choose from a file that has many.",
)
