import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from asr_core.decoding.greedy import greedy_search
from asr_core.layers import Encoding


@given(st.lists(st.lists(st.integers(0, 3), max_size=8), min_size=1, max_size=4))
def test_greedy_search_merges_repeats_drops_blanks_and_ignores_padding(paths):
    log_probs = torch.eye(4)[torch.tensor([path + [3] * (8 - len(path)) for path in paths])]
    found = greedy_search(Encoding(log_probs, torch.tensor(list(map(len, paths))), log_probs))
    assert found == [[token for token, _ in itertools.groupby(path) if token] for path in paths]
