"""Released text, piece by piece, as content and then calls."""

from replaycert.rules.call_reader import CallReader
from replaycert.rules.calls import Call
from replaycert.rules.rule import Rule


class CallSplitter:
    """However the text is cut, it gives the same content and the same calls."""

    def __init__(self, rule: Rule | None) -> None:
        self._reader = CallReader(rule) if rule and rule.calls else None
        self._text = ""
        self._given = 0

    def add(self, piece: str) -> str:
        """More content. What may open a call is held back, with the white space before it."""
        if self._reader is None:
            return piece
        self._text += piece
        return self._up_to(len(self._text[: self._reader.content_end(self._text)].rstrip()))

    def end(self) -> tuple[str, list[Call]]:
        """The rest of the content, and the calls. The validator has found each whole."""
        reader, text = self._reader, self._text
        reading = reader.read(text) if reader else None
        if reader is None or reading is None:
            return self._up_to(len(text)), []
        return "", [reader.call(span, text) for span in reading.spans]

    def _up_to(self, end: int) -> str:
        start, self._given = self._given, max(self._given, end)
        return self._text[start:end]
