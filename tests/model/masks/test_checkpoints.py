from hypothesis import given
from hypothesis import strategies as st

from replaycert.model.masks.checkpoints import KEPT, Checkpoints


@given(st.lists(st.tuples(st.integers(0, 6), st.text("ab", max_size=4))))
def test_the_state_is_that_of_reading_from_the_start(edits):
    states, text = Checkpoints(b"", lambda state, text, offset: state + text[offset:]), b""
    for cut, more in edits:
        text = text[: max(len(text) - cut, 0)] + more.encode()
        assert states.at_end_of(text) == text


def test_undoing_a_draft_reads_nothing_again_and_going_far_back_starts_afresh():
    offsets = []
    states = Checkpoints(0, lambda _, text, offset: offsets.append(offset) or len(text))
    for size in range(1, 3 * KEPT):
        states.at_end_of(b"a" * size)
    assert states.at_end_of(b"a" * (2 * KEPT + 9) + b"b") == 2 * KEPT + 10
    assert states.at_end_of(b"aaab") == 4
    assert offsets[-2:] == [2 * KEPT + 9, 0]
