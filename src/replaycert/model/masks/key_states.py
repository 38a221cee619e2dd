"""A JSON reply read byte by byte, with the alternatives of its schema that it may still keep.

It is an automaton that is built as it is walked. The syntax is llguidance's to check.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from replaycert.model.masks.any_order import AnyOrder
from replaycert.model.masks.shapes import ArrayShape, ObjectShape, ScalarShape, Shape, ValueShapes

BLANKS, QUOTE, BACKSLASH = b" \t\r\n", ord('"'), ord("\\")
FIRST_BYTES = {
    "string": b'"',
    "number": b"-0123456789",
    "integer": b"-0123456789",
    "boolean": b"tf",
    "null": b"n",
}
KeyStage = Literal["value", "opened", "key", "colon", "string", "bare", "after", "end"]
"""`opened` is where a key may begin, and `bare` is inside a number, `true`, `false` or `null`."""


class OpenContainer(NamedTuple):
    """An object or a list that is open."""

    objects: tuple[ObjectShape, ...]
    arrays: tuple[ArrayShape, ...]
    outer: "OpenContainer | None"
    keys: frozenset[bytes] = frozenset()
    key: bytes = b""
    items: int = 0
    """How many are finished."""


class KeyReading(NamedTuple):
    stage: KeyStage
    frame: OpenContainer | None
    scalars: tuple[ScalarShape, ...] = ()
    text: bytes = b""
    """The key or the scalar so far, if anything depends on it."""
    is_escaped: bool = False


class KeyState:
    __slots__ = "_following", "_order", "reading"

    def __init__(self, order: AnyOrder, reading: KeyReading) -> None:
        self._order, self.reading = order, reading
        self._following: dict[int, KeyState | None] = {}

    def after(self, text: bytes) -> "KeyState | None":
        """None if no alternative is left."""
        state = self
        for byte in text:
            if byte not in state._following:
                state._following[byte] = state._step(byte)
            following = state._following[byte]
            if following is None:
                return None
            state = following
        return state

    def only_texts(self) -> list[bytes] | None:
        """What the open key or string may become, if there is a list of that."""
        stage, frame, scalars, text, _ = self.reading
        if stage == "key" and frame and not any(_takes_others(o, frame) for o in frame.objects):
            return self.keys_left()
        if stage == "string" and all(each.listed for each in scalars):
            return [one for each in scalars for one in each.listed or () if one.startswith(text)]
        return None

    def barred_keys(self) -> list[bytes] | None:
        """The only keys that the open one may not become, if there is a list of that."""
        frame = self.reading.frame
        if frame is None:
            return None
        for shape in frame.objects:
            if _takes_others(shape, frame) and not shape.patterned:
                return [*frame.keys, *(key for key, each in shape.named.items() if not each.shapes)]
        return None

    def keys_left(self) -> list[bytes]:
        """The named keys that may come next, in the schema's order."""
        frame, text = self.reading.frame, self.reading.text
        if frame is None:
            return []
        return [key for each in frame.objects for key in _left(each, frame, text)]

    def _step(self, byte: int) -> "KeyState | None":
        reading = self._read(self.reading, byte)
        if reading is None:
            return None
        return self if reading == self.reading else KeyState(self._order, reading)

    def _read(self, reading: KeyReading, byte: int) -> KeyReading | None:
        stage, frame = reading.stage, reading.frame
        if stage == "key" and frame:
            return self._in_key(reading, frame, byte)
        if stage == "string":
            return self._in_string(reading, byte)
        if stage == "bare":
            return self._in_bare(reading, byte)
        if stage == "end" or byte in BLANKS:
            return reading
        if frame and byte in b"}]":
            return self._close(frame)
        if stage == "value":
            return self._begin(frame, byte)
        if stage == "colon":
            return KeyReading("value", frame)
        if frame and stage == "opened":
            return self._in_key(KeyReading("key", frame), frame, byte)
        return _after_comma(frame) if frame else None

    def _begin(self, frame: OpenContainer | None, byte: int) -> KeyReading | None:
        values = [self._order.root]
        if frame:
            open_shapes: list[ObjectShape | ArrayShape] = [*frame.objects, *frame.arrays]
            values = [self._inside(each, frame) for each in open_shapes]
        shapes = dict.fromkeys(shape for value in values for shape in value.shapes)
        if byte in b"{":
            objects = tuple(each for each in shapes if isinstance(each, ObjectShape))
            return KeyReading("opened", OpenContainer(objects, (), frame)) if objects else None
        if byte in b"[":
            arrays = tuple(each for each in shapes if isinstance(each, ArrayShape))
            return KeyReading("value", OpenContainer((), arrays, frame)) if arrays else None
        scalars = tuple(
            each
            for each in shapes
            if isinstance(each, ScalarShape)
            and any(byte in FIRST_BYTES[kind] for kind in each.kinds)
        )
        return _longer(KeyReading("string" if byte == QUOTE else "bare", frame, scalars), byte)

    def _in_string(self, reading: KeyReading, byte: int) -> KeyReading | None:
        longer = _longer(reading, byte)
        if longer is None or byte != QUOTE or reading.is_escaped:
            return longer
        scalars = longer.scalars
        if scalars[1:]:
            begins, text = self._order.begins, longer.text
            fit = tuple(s for s in scalars if not s.on_a_string or begins(s.schema, text))
            scalars = fit or scalars  # a string that cannot be closed would be a dead end
        return self._finish(reading.frame, scalars)

    def _in_bare(self, reading: KeyReading, byte: int) -> KeyReading | None:
        if byte in b",}]" or byte in BLANKS:
            whole = [s for s in reading.scalars if s.listed is None or reading.text in s.listed]
            finished = self._finish(reading.frame, whole)
            return finished and self._read(finished, byte)
        if byte in b".":
            fractions = tuple(each for each in reading.scalars if "number" in each.kinds)
            reading = reading._replace(scalars=fractions)
        return _longer(reading, byte)

    def _in_key(self, reading: KeyReading, frame: OpenContainer, byte: int) -> KeyReading | None:
        text = reading.text + bytes([byte])
        if byte != QUOTE or reading.is_escaped or not reading.text:
            if not any(self._may_begin(each, frame, text) for each in frame.objects):
                return None
            return KeyReading("key", frame, (), text, byte == BACKSLASH and not reading.is_escaped)
        keyed = OpenContainer(frame.objects, (), frame.outer, frame.keys | {text}, text)
        objects = tuple(
            each
            for each in frame.objects
            if text in each.named or _takes_others(each, frame)
            if self._inside(each, keyed).shapes
        )
        if text in frame.keys or not objects:
            return None
        return KeyReading("colon", keyed._replace(objects=objects))

    def _may_begin(self, shape: ObjectShape, frame: OpenContainer, text: bytes) -> bool:
        if _takes_others(shape, frame):
            may_repeat = any(key.startswith(text) for key in frame.keys)
            if shape.others.shapes or not may_repeat:
                return True
            if any(self._order.matches(pattern, text) for pattern in shape.patterned):
                return True
        return any(_left(shape, frame, text))

    def _inside(self, shape: ObjectShape | ArrayShape, frame: OpenContainer) -> ValueShapes:
        """The value that is being written."""
        if isinstance(shape, ArrayShape):
            return shape.item(frame.items)
        if frame.key in shape.named:
            return shape.named[frame.key]
        matches = self._order.matches
        found = (value for each, value in shape.patterned.items() if matches(each, frame.key))
        return next(found, shape.others)

    def _close(self, frame: OpenContainer) -> KeyReading | None:
        keys = frame.keys
        objects = [o for o in frame.objects if o.required <= keys and len(keys) >= o.least]
        arrays = [each for each in frame.arrays if frame.items >= each.least]
        return self._finish(frame.outer, [*objects, *arrays])

    def _finish(self, frame: OpenContainer | None, shapes: Iterable[Shape]) -> KeyReading | None:
        """After a value of these shapes, only the alternatives that hold one of them are left."""
        kept = set(shapes)
        if not kept:
            return None
        if frame is None:
            return KeyReading("end", None)
        objects = tuple(o for o in frame.objects if kept & {*self._inside(o, frame).shapes})
        arrays = tuple(a for a in frame.arrays if kept & {*self._inside(a, frame).shapes})
        after = OpenContainer(objects, arrays, frame.outer, frame.keys, frame.key, frame.items + 1)
        return KeyReading("after", after)


def _after_comma(frame: OpenContainer) -> KeyReading | None:
    if frame.arrays:
        has_room = any(each.item(frame.items).shapes for each in frame.arrays)
        return KeyReading("value", frame) if has_room else None
    has_room = any(_takes_others(o, frame) or any(_left(o, frame, b"")) for o in frame.objects)
    return KeyReading("opened", frame) if has_room else None


def _takes_others(shape: ObjectShape, frame: OpenContainer) -> bool:
    """Keys that the schema does not name wait for the required ones. A model that is kept from
    closing could otherwise invent keys for ever.
    """
    is_open = shape.others.shapes or any(each.shapes for each in shape.patterned.values())
    return bool(is_open) and shape.required <= frame.keys


def _left(shape: ObjectShape, frame: OpenContainer, begun: bytes) -> Iterable[bytes]:
    named, given = shape.named, frame.keys
    return (k for k in named if k.startswith(begun) and k not in given and named[k].shapes)


def _longer(reading: KeyReading, byte: int) -> KeyReading | None:
    """A scalar with one more byte."""
    stage, frame, scalars, text, is_escaped = reading
    needs_text = any(each.listed or (each.on_a_string and scalars[1:]) for each in scalars)
    text = text + bytes([byte]) if needs_text else b""
    scalars = tuple(
        each
        for each in scalars
        if each.listed is None or any(one.startswith(text) for one in each.listed)
    )
    if not scalars:
        return None
    return KeyReading(stage, frame, scalars, text, byte == BACKSLASH and not is_escaped)
