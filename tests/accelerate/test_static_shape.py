import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asr_core.accelerate.static_shape import StaticShape, count_slots
from asr_core.data.load.batch import Example, pack

WHOLE = StaticShape(frames=4480, tokens=768, utterances=80, longest=448, most_tokens=128)
sizes = st.lists(st.tuples(st.integers(7, 1791), st.integers(0, 63)), min_size=1, max_size=40)


def examples_of(sizes):
    return pack([Example("", np.zeros((n, 1), np.float32), [3] * count) for n, count in sizes])


@given(sizes, st.sampled_from(WHOLE.fallbacks(1e9)))
def test_each_utterance_is_in_one_piece_and_each_piece_fits(sizes, shape):
    examples = examples_of(sizes)
    pieces = shape.cut(examples)
    assert sorted(place for piece in pieces for place in piece) == list(range(len(sizes)))
    for piece in pieces:
        assert count_slots(examples.feature_lengths[piece]).sum() <= shape.frames
        assert (examples.tokens.lengths[piece] + 1).sum() <= shape.tokens
        assert len(piece) <= shape.utterances


def test_an_utterance_that_fits_no_shape_is_not_cut():
    assert WHOLE.cut(examples_of([(100, 1), (1792, 1)])) is None
    assert WHOLE.cut(examples_of([(100, 448)])) is None


def test_shapes_shrink_to_the_longest_utterance_and_heed_a_limit():
    frames = [shape.frames for shape in WHOLE.fallbacks(1e9)]
    assert frames[:3] == [4480, 2496, 1728] and frames[-1] == 448 and len(frames) < 12
    assert WHOLE.fallbacks(100)[0].frames == 2496
    assert [shape.frames for shape in WHOLE.fallbacks(1)] == [448]
