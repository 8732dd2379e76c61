import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from asr_core.layers import Encoding
from asr_core.losses import attention_loss, ctc_loss
from asr_core.tokenizer import frames_needed


@given(st.lists(st.integers(1, 3), min_size=2, max_size=8))
def test_ctc_is_finite_from_exactly_the_frames_needed(tokens):
    def loss(frames):
        log_probs = torch.zeros(1, frames, 4).log_softmax(-1)
        encoding = Encoding(log_probs, torch.tensor([frames]), log_probs)
        return ctc_loss(encoding, torch.tensor([tokens]), torch.tensor([len(tokens)]))

    assert loss(frames_needed(tokens)).isfinite()
    assert loss(frames_needed(tokens) - 1).isinf()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_label_smoothing_is_the_kl_divergence_with_mass_on_wrong_classes(smoothing):
    logits = torch.randn(2, 4, 6, dtype=torch.float64)
    expected = 0
    for row, targets in enumerate([[3, 4, 5, 1], [4, 1]]):
        for place, target in enumerate(targets):
            wanted = torch.full((6,), smoothing / 5, dtype=torch.float64)
            wanted[target] = 1 - smoothing
            expected += F.kl_div(logits[row, place].log_softmax(-1), wanted, reduction="sum")
    tokens = torch.tensor([[3, 4, 5], [4, 0, 0]])
    lengths = torch.tensor([3, 1])
    torch.testing.assert_close(
        attention_loss(logits, tokens, lengths, smoothing=smoothing), expected
    )
