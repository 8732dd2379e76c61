import torch

from asr_core.decoding.greedy import greedy_search
from asr_core.layers import Encoding


def test_greedy_search_merges_repeats_drops_blanks_and_ignores_padding():
    log_probs = torch.eye(5)[torch.tensor([[3, 3, 0, 3, 4], [0, 4, 4, 3, 3]])]
    assert greedy_search(Encoding(log_probs, torch.tensor([5, 3]), log_probs)) == [[3, 3, 4], [4]]
