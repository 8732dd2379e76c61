import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from asr_core.data.load.batch import Example, pack

CPU = torch.device("cpu")
SIZES = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), min_size=1, max_size=6)


def made(sizes, bins=3):
    random = np.random.default_rng(0)
    return [
        Example(str(n), random.random((time, bins), np.float32) + 1, list(range(3, 3 + count)))
        for n, (time, count) in enumerate(sizes)
    ]


@given(SIZES, st.sampled_from([1, 3]), st.data())
def test_any_selection_is_padded_as_by_torch(sizes, bins, data):
    examples = made(sizes, bins)
    places = data.draw(st.lists(st.integers(0, len(sizes) - 1), min_size=1))
    batch = pack(examples).select(places).batch(CPU, 7)
    chosen = [examples[n] for n in places]
    features = [torch.from_numpy(each.features) for each in chosen]
    tokens = [torch.tensor(each.tokens, dtype=torch.int64) for each in chosen]
    assert (batch.ids, batch.step) == ([each.id for each in chosen], 7)
    for ours, lengths, rows in (
        (batch.features, batch.feature_lengths, features),
        (batch.tokens, batch.token_lengths, tokens),
    ):
        torch.testing.assert_close(ours, pad_sequence(rows, batch_first=True), rtol=0, atol=0)
        assert ours.is_contiguous() and lengths.tolist() == list(map(len, rows))


def test_a_model_that_writes_to_its_input_does_not_spoil_a_retry():
    examples = pack(made([(4, 2)]))
    first = examples.batch(CPU, 1)
    for tensor in (first.features, first.feature_lengths, first.tokens, first.token_lengths):
        tensor.zero_()
    again = examples.batch(CPU, 1)
    assert again.features.shape == (1, 4, 3) and again.features.min() >= 1
    assert again.tokens.tolist() == [[3, 4]]
