"""Protocol files: TOML that extends a shipped protocol."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from replaycert.certs.protocol import SHIPPED, Protocol, editions
from replaycert.certs.utility import Utility
from replaycert.defaults import AnyPath
from replaycert.errors import BadInput
from replaycert.file_access import trying_to
from replaycert.formats.toml_file import settings_of


def load_protocol(source: Protocol | AnyPath) -> Protocol:
    """The protocol with this name, or in this file."""
    return load_editions(source)[0]


def load_editions(source: Protocol | AnyPath) -> tuple[Protocol, ...]:
    """What a name or a file means today, and then what it meant in earlier releases."""
    if isinstance(source, Protocol):
        if source.name not in SHIPPED:
            return (source.extend(name=source.name),)  # a directly built one has not been checked
        if source not in editions(source.name):
            raise BadInput(f"the name {source.name!r} belongs to a shipped protocol")
        return editions(source.name) if source == SHIPPED[source.name] else (source,)
    if isinstance(source, str) and source in SHIPPED:
        return editions(source)
    if not isinstance(source, str | PathLike):
        raise BadInput(
            f"a protocol is a name, a file or a `Protocol`, not {source!r}. "
            'For a Utility, give `load_protocol("default").extend(utility=TheClass)`'
        )
    path = Path(source)
    if not path.is_file():
        raise BadInput(f"the protocol {str(path)!r} is not {' or '.join(SHIPPED)}, nor a file")
    with settings_of(path, "protocol") as settings:
        return _extended(path, settings)


def save_protocol(path: Path, protocol: Protocol) -> None:
    """Every setting is written out, so that the file means the same in any release."""
    settings = msgspec.to_builtins(protocol)
    limits, gates, tiers = (settings.pop(name) for name in ("limits", "gates", "tiers"))
    custom = [("[utility]", settings.pop("utility"))] if protocol.custom else []
    tables = [("", {"extends": Utility.kind_of(protocol).standard} | settings), *custom]
    tables += [("[limits]", limits), ("[gates]", gates), *(("[[tiers]]", tier) for tier in tiers)]
    lines = []
    for heading, table in tables:
        pairs = ((key, value) for key, value in table.items() if value is not None)
        lines += [heading, *(f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in pairs), ""]
    with trying_to("write", path):
        path.write_text("\n".join(lines).lstrip(), "utf-8")


def _extended(path: Path, settings: dict[str, Any]) -> tuple[Protocol, ...]:
    base = settings.pop("extends", None)
    if not isinstance(base, str) or base not in SHIPPED:
        raise BadInput(f"`extends` must name {' or '.join(SHIPPED)}")
    if settings.get("name") in list(SHIPPED):
        raise BadInput(f"the name {settings['name']!r} belongs to a shipped protocol")
    if path.stem not in SHIPPED:
        settings.setdefault("name", path.stem)
    return tuple(edition.extend(**settings) for edition in editions(base))
