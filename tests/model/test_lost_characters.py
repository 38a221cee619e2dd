import pytest
from tokenizers import normalizers

from replaycert import BadInput, Cell
from replaycert.model.tokens import Tokens
from tests import tiny


def test_a_character_that_the_tokenizer_drops_is_refused_but_for_version_1():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("\x04", "")
    tokens, cell = Tokens(tokenizer, len(tokenizer), 100), Cell(prompt="the\x04 sky", target="is")
    with pytest.raises(BadInput, match=r"cannot spell U\+0004"):
        tokens.subject(cell, bytes(32), "2026-01-01")
    assert tokens.subject(cell, bytes(32), "2026-01-01", version=1).prompt_ids
