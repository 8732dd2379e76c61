"""The TDT and RNN-T loss, against transformers' and against the conformer's own RNN-T sum."""

import pytest
import torch
from transformers.loss.loss_tdt import tdt_loss

from asr_core.kernels.transducer import Arcs, sum_paths
from asr_core.losses import tdt
from asr_core.tokenizer import BLANK

VOCAB = 7


def make_case(seed, durations):
    """Up to four utterances, among which are empty transcripts and more tokens than frames."""
    generator = torch.Generator().manual_seed(seed)
    batch = 1 + seed % 4
    lengths = torch.randint(1, 10, [batch], generator=generator)
    counts = torch.randint(0, 6, [batch], generator=generator)
    tokens = torch.randint(1, VOCAB, [batch, int(counts.max())], generator=generator)
    shapes = [batch, int(lengths.max()), 5], [batch, tokens.size(1) + 1, 5]
    shapes += ([5, VOCAB + len(durations)],)
    leaves = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    return leaves, tokens, lengths, counts


def our_losses(leaves, tokens, lengths, counts, durations, seen=None):
    frames, predictions, weight = leaves

    def join(x, y):
        logits = (x + y).relu() @ weight
        if seen is not None:
            seen.append(logits[..., :VOCAB].numel())
        return logits[..., :VOCAB], logits[..., VOCAB:] if durations else None

    sizes = {"lengths": lengths.tolist(), "token_lengths": counts.tolist(), "vocab_size": VOCAB}
    return tdt.tdt_losses(frames, predictions, join, tokens, **sizes, durations=durations)


def all_logits(leaves):
    frames, predictions, weight = leaves
    return (frames[:, :, None] + predictions[:, None]).relu() @ weight


def assert_same(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    weights = torch.arange(1.0, len(ours) + 1)
    gradients = [torch.autograd.grad(each @ weights, leaves) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("durations", [[0, 1, 2, 3, 4], [0, 1], [0, 1, 3]])
def test_the_tdt_loss_and_its_gradient_are_those_of_transformers(durations, monkeypatch):
    monkeypatch.setattr(tdt, "_LOGITS_AT_ONCE", 60)
    for seed in range(12):
        leaves, tokens, lengths, counts = case = make_case(seed, durations)
        logits = all_logits(leaves).split([VOCAB, len(durations)], -1)
        theirs = tdt_loss(*logits, tokens, lengths, counts, BLANK, durations, reduction="none")
        assert_same(our_losses(*case, durations), theirs, leaves)


def test_without_durations_it_is_the_loss_of_rnnt():
    for seed in range(12):
        leaves, tokens, lengths, counts = case = make_case(seed, [])
        log_probs = all_logits(leaves).log_softmax(-1).transpose(1, 2)
        wanted = torch.nn.functional.pad(tokens, (0, 1))[:, :, None, None]
        next_tokens = log_probs.gather(3, wanted.expand(-1, -1, log_probs.size(2), 1))[..., 0]
        has_token = torch.arange(log_probs.size(1)) <= counts[:, None]
        has_frame = torch.arange(log_probs.size(2)) < lengths[:, None]
        inside = has_token[:, :, None] & has_frame[:, None]
        totals, _ = sum_paths(Arcs(next_tokens, log_probs[..., BLANK]), inside, counts, lengths)
        assert_same(our_losses(*case, []), -totals, leaves)


def test_only_a_few_logits_exist_at_once_and_none_is_kept_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(tdt, "_LOGITS_AT_ONCE", 100)
    _, _, lengths, counts = case = make_case(3, [0, 1])
    seen = []
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        losses = our_losses(*case, [0, 1], seen)
    assert sum(seen) == VOCAB * int((lengths * (counts + 1)).sum()) and max(seen) <= 100
    assert not any(x.dim() == 3 and x.size(2) in (VOCAB, VOCAB + 2) for x in kept)
    calls = len(seen)
    losses.sum().backward()
    assert len(seen) == 2 * calls


def test_a_transcript_without_a_path_has_an_infinite_loss():
    leaves, tokens, _, counts = make_case(1, [1, 2])
    losses = our_losses(leaves, tokens, torch.tensor([1, 1]), counts, [1, 2])
    assert counts.any() and losses.isinf().tolist() == (counts > 0).tolist()
