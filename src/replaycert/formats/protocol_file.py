"""Protocol files: TOML that extends a shipped protocol."""

import tomllib
from os import PathLike
from pathlib import Path

from replaycert.certs.protocol import SHIPPED, Protocol
from replaycert.errors import BadInput

MAX_BYTES = 65_536
VERSION = 1


def load_protocol(source: Protocol | str | PathLike[str]) -> Protocol:
    """The protocol with this name, or in this file."""
    if isinstance(source, Protocol):
        if SHIPPED.get(source.name, source) != source:
            raise BadInput(f"the name {source.name!r} belongs to a shipped protocol")
        return source.extend(name=source.name)  # a directly built one has not been checked
    if isinstance(source, str) and source in SHIPPED:
        return SHIPPED[source]
    path = Path(source)
    if not path.is_file():
        raise BadInput(f"the protocol {str(path)!r} is not {' or '.join(SHIPPED)}, nor a file")
    try:
        return _read(path)
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from error


def _read(path: Path) -> Protocol:
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"a protocol file may hold {MAX_BYTES:,} bytes at most")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BadInput("TOML must be saved as UTF-8") from error
    if (version := settings.pop("version", VERSION)) != VERSION:
        raise BadInput(f"this release reads protocol files of version {VERSION}, not {version!r}")
    base = settings.pop("extends", None)
    if not isinstance(base, str) or base not in SHIPPED:
        raise BadInput(f"`extends` must name {' or '.join(SHIPPED)}")
    if settings.get("name") in list(SHIPPED):
        raise BadInput(f"the name {settings['name']!r} belongs to a shipped protocol")
    if path.stem not in SHIPPED:
        settings.setdefault("name", path.stem)
    return SHIPPED[base].extend(**settings)
