"""Records as JSON has them."""

from typing import Any

import msgspec

from replaycert.abi.action import Action


def to_json_values(value: object) -> Any:
    match value:
        case bytes():
            return value.hex()
        case Action():
            energy = value.energy if value.is_finite else None
            described = {"digest": value.digest, "energy": energy, "layers": value.layers}
            if value.steps is None:
                return to_json_values(described | {"positions": value.positions})
            return to_json_values(described | {"steps": value.steps})
        case msgspec.Struct():
            return to_json_values(msgspec.structs.asdict(value))
        case dict():
            return {key: to_json_values(item) for key, item in value.items()}
        case tuple() | list():
            return [to_json_values(item) for item in value]
    return value
