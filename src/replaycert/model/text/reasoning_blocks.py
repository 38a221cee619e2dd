"""The tags that thinking models put around a reasoning block, and how to close one."""

from typing import NamedTuple

SWITCHES = "enable_thinking", "thinking"
"""The variables by which templates turn thinking on and off."""


class TagPair(NamedTuple):
    opening: str
    closing: str

    @property
    def empty_block(self) -> str:
        return f"{self.opening}\n\n{self.closing}\n\n"

    def last_block(self, text: str) -> str:
        """The empty reasoning block, open or closed, that the text ends with. It may have none."""
        rest = text.rstrip().removesuffix(self.closing).rstrip()
        if rest.endswith(self.opening):
            return text[len(rest) - len(self.opening) :]
        return text[text.rindex(self.closing) :] if self.is_closed(text) else ""

    def is_closed(self, text: str) -> bool:
        """Whether the text ends with a reasoning block's end."""
        return text.rstrip().endswith(self.closing)

    def close(self, text: str) -> str:
        """Close the reasoning that the text has just opened, in the same layout."""
        if text.endswith(self.opening):
            return text + self.closing
        return text.rstrip().removesuffix(self.opening) + self.empty_block


KNOWN_TAGS = (
    TagPair("<think>", "</think>"),
    TagPair("<thinking>", "</thinking>"),
    TagPair("<thought>", "</thought>"),
    TagPair("<seed:think>", "</seed:think>"),
    TagPair("[THINK]", "[/THINK]"),
    TagPair("◁think▷", "◁/think▷"),
    TagPair("<|START_THINKING|>", "<|END_THINKING|>"),
    TagPair("<|channel>thought", "<channel|>"),
)


def tags_in(text: str) -> TagPair | None:
    return next((tags for tags in KNOWN_TAGS if any(tag in text for tag in tags)), None)


def tags_left_open(message: str) -> TagPair | None:
    _, said = split_reasoning(message)
    return next((tags for tags in KNOWN_TAGS if tags.opening in said), None)


def split_reasoning(text: str) -> tuple[str, str]:
    """An assistant's message as its closed reasoning blocks, if any, and what follows them."""
    ends = [text.rindex(closing) + len(closing) for _, closing in KNOWN_TAGS if closing in text]
    end = max(ends, default=0)
    return text[:end], text[end:]


def without_tags(text: str) -> str:
    for opening, closing in KNOWN_TAGS:
        text = text.replace(opening, " ").replace(closing, " ")
    return text
