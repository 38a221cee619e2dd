"""The masks of a reasoning block, where no form holds and no LLMatcher follows the reply."""

from replaycert.errors import BadInput
from replaycert.model.masks.token_bytes import Mask, TokenBytes
from replaycert.rules.reasoning import BLANKS, ReasoningTags

GAP = BLANKS.encode()


class ReasoningMasks:
    def __init__(
        self, token_bytes: TokenBytes, reasoning_tags: ReasoningTags, has_form: bool
    ) -> None:
        self._token_bytes, self._reasoning_tags, self._has_form = (
            token_bytes,
            reasoning_tags,
            has_form,
        )
        self._opening, self._closing = (
            reasoning_tags.opening.encode(),
            reasoning_tags.closing.encode(),
        )
        self._opener = self._first_token(self._opening)
        self._inside = token_bytes.plain | token_bytes.mask_of([self._first_token(self._closing)])
        self._inside[list(token_bytes.eos_ids)] = not has_form
        # Where any text may come, a plain token needs no leave to open a reasoning block.
        is_text = not (has_form or token_bytes.tokenizer.is_special_token(self._opener))
        self._adds_opener = not (reasoning_tags.is_open or is_text)

    def mask(self, said: bytes) -> Mask | None:
        """None where llguidance has the say."""
        token_bytes = self._token_bytes
        rest = self._rest_of_opening(said)
        if rest:
            return token_bytes.going_on_with(rest)
        if not self._reasoning_tags.is_open_after(said):
            return None
        allowed = self._inside.copy()
        if self._has_form:
            allowed[self._running_into_the_answer(said)] = False
        return allowed

    def openers(self, said: bytes) -> list[int]:
        """What may come besides all that llguidance allows."""
        return [self._opener] if self._adds_opener and not said.strip(GAP) else []

    def takes(self, said: bytes, token: int) -> bool:
        """Whether this token is the reasoning's, and is kept from llguidance."""
        is_opening = token in self.openers(said) or bool(self._rest_of_opening(said))
        return is_opening or self._reasoning_tags.is_open_after(said)

    def _rest_of_opening(self, said: bytes) -> bytes:
        """Of a tag of several tokens, which a form cannot go on from."""
        if not (self._has_form and self._adds_opener):
            return b""
        begun = said.lstrip(GAP)
        is_begun = begun.startswith(self._token_bytes.of[self._opener])
        return self._opening[len(begun) :] if is_begun and self._opening.startswith(begun) else b""

    def _running_into_the_answer(self, said: bytes) -> list[int]:
        """Tokens that would finish the closing tag and say more, which llguidance would miss."""
        token_bytes, closing = self._token_bytes, self._closing
        rests = [closing[cut:] for cut in range(len(closing)) if said.endswith(closing[:cut])]
        return [
            token
            for rest in rests
            for token in token_bytes.starting_with_bytes(rest)
            if token_bytes.of[token][len(rest) :].strip(GAP)
        ]

    def _first_token(self, tag: bytes) -> int:
        """The longest that the tag begins with. It may be a special token."""
        for size in range(len(tag), 0, -1):
            for token in self._token_bytes.starting_with_bytes(tag[:size])[:1]:
                if self._token_bytes.of[token] == tag[:size]:
                    return token
        raise BadInput(f"the tokenizer cannot spell {tag.decode()!r}, so the model cannot think")
