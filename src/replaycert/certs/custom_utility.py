"""A user's own Utility as a protocol holds it: a description that is logged, and code that is not.

Whatever is read from a log or a file has the description alone. Only a caller can add the code.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from replaycert.errors import MissingUtility
from replaycert.wire import v3
from replaycert.wire.encoding import Record

ShippedUtility = Literal["select", "emit"]


class CustomUtility(Record, frozen=True, dict=True):
    name: v3.CustomName
    extends: ShippedUtility | None = None
    """The shipped Utility whose gates apply too."""
    parameters: v3.JsonText = "{}"

    def __str__(self) -> str:
        return self.name if self.parameters == "{}" else f"{self.name} {self.parameters}"

    @property
    def has_code(self) -> bool:
        return "code" in self.__dict__

    @property
    def code(self) -> Any:
        """The user's instance of `Utility`."""
        if not self.has_code:
            raise MissingUtility(self.name)
        return self.__dict__["code"]

    def attach(self, code: object) -> "CustomUtility":
        self.__dict__["code"] = code
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """So that the code goes with a copy, and to a Ray worker."""
        return type(self), msgspec.structs.astuple(self), self.__dict__


class Describable:
    """What `Protocol.extend` takes as a `utility`, beside a name."""

    def describe(self) -> ShippedUtility | CustomUtility:
        raise NotImplementedError


def custom_utilities(record: object) -> Iterator[CustomUtility]:
    """Those anywhere in a protocol, a run's terms or a study's plan."""
    if isinstance(record, CustomUtility):
        yield record
    elif isinstance(record, msgspec.Struct):
        yield from custom_utilities(msgspec.structs.astuple(record))
    elif isinstance(record, tuple | list):
        for item in record:
            yield from custom_utilities(item)


def attach_code(record: object, given: Iterable[CustomUtility]) -> None:
    """Give each Utility in a record that was just read the code of its equal among `given`."""
    known = {each: each.code for each in given if each.has_code}
    for each in custom_utilities(record):
        if each in known and not each.has_code:
            each.attach(known[each])
