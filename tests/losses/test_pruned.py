"""The pruned transducer loss against a sum over every path, and against k2 where that is."""

from itertools import combinations

import pytest
import torch

from asr_core.losses.pruned import Grid, pruned_loss, select_band, simple_loss

VOCABULARY = 7
DIM = 6
# Tokens and frames: an empty transcript, one frame, more tokens than frames, fewer than the band.
SMALL = [(0, 3), (2, 1), (5, 3), (1, 4), (4, 6), (0, 1), (6, 5)]
SMALL_MODIFIED = [(0, 3), (1, 1), (5, 5), (1, 4), (4, 9), (0, 1), (6, 8)]
both_kinds = pytest.mark.parametrize("modified", [False, True])


class Case:
    def __init__(self, sizes, seed=0, dtype=torch.float64, modified=False):
        torch.manual_seed(seed)
        self.counts, self.lengths = map(torch.tensor, zip(*sizes, strict=True))
        rows = int(self.counts.max()) + 1
        frames = int(self.lengths.max())
        self.tokens = torch.randint(1, VOCABULARY, (len(sizes), rows - 1))
        shapes = (frames, VOCABULARY), (rows, VOCABULARY), (frames, DIM), (rows, DIM)
        self.leaves = [2 * torch.randn(len(sizes), *shape, dtype=dtype) for shape in shapes]
        self.leaves.append(torch.randn(DIM, VOCABULARY, dtype=dtype))
        for each in self.leaves:
            each.requires_grad_()
        self.am, self.lm, self.encoded, self.decoded, self.weight = self.leaves
        self.grid = Grid.from_tokens(
            self.tokens, self.counts, self.lengths, frames, modified=modified
        )

    def join(self, frames, rows):
        return (frames + rows).tanh() @ self.weight

    def losses(self, width, band=None):
        simple, shares = simple_loss(self.am, self.lm, self.grid, 0.25)
        band = select_band(shares, self.grid, width) if band is None else band
        return simple, pruned_loss(self.encoded, self.decoded, self.join, band, self.grid), band

    def by_every_path(self, row, log_probs, band=None):
        """`log_probs` is (frames, rows, vocabulary)."""
        count = int(self.counts[row])
        length = int(self.lengths[row])
        paths = []
        modified = self.grid.modified
        moves = length if modified else length + count
        for emitting in combinations(range(moves if modified else moves - 1), count):
            s = 0
            arcs = []
            for move in range(moves):
                t = move if modified else move - s
                if band is not None and s not in band[row, t]:
                    break
                arcs.append(log_probs[t, s, self.tokens[row, s] if move in emitting else 0])
                s += move in emitting
            else:
                paths.append(sum(arcs))
        return -torch.stack(paths).logsumexp(0)

    def assert_same(self, actual, expected, tolerance):
        weights = torch.arange(1, len(actual) + 1)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        options = {"allow_unused": True, "retain_graph": True}
        found = [
            torch.autograd.grad((x * weights).sum(), self.leaves, **options)
            for x in (actual, expected)
        ]
        for a, b in zip(*found, strict=True):
            assert (a is None) == (b is None)
            assert a is None or (a - b).norm() < tolerance * b.norm()


@both_kinds
@pytest.mark.parametrize("seed, width", [(0, 3), (1, 3), (2, 4), (3, 20)])
def test_both_losses_and_their_gradients_are_those_of_a_sum_over_every_path(seed, width, modified):
    case = Case(SMALL_MODIFIED if modified else SMALL, seed, modified=modified)
    simple, pruned, band = case.losses(width)
    smoothed = 0.75 * (case.am[:, :, None] + case.lm[:, None]).log_softmax(3)
    smoothed = smoothed + 0.25 * case.lm[:, None].log_softmax(3)
    joined = case.join(case.encoded[:, :, None], case.decoded[:, None]).log_softmax(3)

    def summed(log_probs, band=None):
        return torch.stack([case.by_every_path(*each, band) for each in enumerate(log_probs)])

    case.assert_same(simple, summed(smoothed), 1e-10)
    case.assert_same(pruned, summed(joined, band), 1e-10)
    cost = pruned - summed(joined)
    assert cost.min() > -1e-10 and (cost.max() < 1e-10) == (width == 20)


@both_kinds
@pytest.mark.parametrize("seed", range(5))
def test_an_utterance_has_the_same_losses_alone_as_among_others(seed, modified):
    torch.manual_seed(seed)
    lengths = torch.randint(8, 40, (6,)).tolist()
    sizes = [(int(torch.randint(n + 1 if modified else 2 * n, ())), n) for n in lengths]
    case = Case(sizes, seed, modified=modified)
    together = torch.stack(case.losses(4)[:2], 1)
    for row, (count, length) in enumerate(zip(case.counts, case.lengths, strict=True)):
        here = slice(row, row + 1)
        own = case.tokens[here, :count], case.counts[here], case.lengths[here]
        grid = Grid.from_tokens(*own, length, modified=modified)
        am, encoded = (x[here, :length] for x in (case.am, case.encoded))
        lm, decoded = (x[here, : count + 1] for x in (case.lm, case.decoded))
        simple, shares = simple_loss(am, lm, grid, 0.25)
        pruned = pruned_loss(encoded, decoded, case.join, select_band(shares, grid, 4), grid)
        torch.testing.assert_close(torch.cat([simple, pruned]), together[row])
    assert together.isfinite().all()


@both_kinds
def test_more_tokens_than_a_path_can_emit_give_infinity_and_spare_the_neighbours(modified):
    case = Case([(4, 3), (3, 3)] if modified else [(7, 3), (6, 3)], modified=modified)
    pruned = case.losses(3)[1]
    assert pruned[0] == torch.inf and pruned[1].isfinite()
    pruned[1].backward()
    assert case.encoded.grad.isfinite().all() and not case.encoded.grad[0].any()


@pytest.mark.parametrize("leaf", [0, 2])
def test_a_nan_is_not_hidden(leaf):
    case = Case([(3, 9), (3, 9)])
    case.leaves[leaf].data[0, 4] = torch.nan
    total = sum(case.losses(3)[:2])
    assert total.isfinite().tolist() == [False, True]


def test_float32_is_near_float64_on_a_long_utterance():
    wide = Case([(80, 400)])
    narrow = Case([(80, 400)], dtype=torch.float32)
    narrow.tokens = wide.tokens
    narrow.grid = wide.grid
    for low, high in zip(narrow.leaves, wide.leaves, strict=True):
        low.data.copy_(high)
    *exact, band = wide.losses(5)
    sum(exact).backward()
    sum(rounded := narrow.losses(5, band)[:2]).backward()
    torch.testing.assert_close(torch.cat(rounded).double(), torch.cat(exact), rtol=1e-6, atol=0)
    for low, high in zip(narrow.leaves, wide.leaves, strict=True):
        assert (low.grad - high.grad).norm() < 1e-5 * high.grad.norm()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("sizes", "modified"),
    [
        ([*SMALL, (3, 8)], False),
        ([(30, 90), (12, 70), (0, 20), (25, 14)], False),
        (SMALL_MODIFIED, True),
        ([(30, 90), (12, 70), (0, 20), (25, 28)], True),
    ],
)
def test_the_losses_the_band_and_the_gradients_are_k2s(sizes, modified, seed):
    """k2 asserts that the padded batch has no more tokens than frames."""
    k2 = pytest.importorskip("k2")
    case = Case(sizes, seed, modified=modified)
    width = 4
    zeros = torch.zeros_like(case.counts)
    boundary = torch.stack([zeros, zeros, case.counts, case.lengths], 1)
    known = {"symbols": case.tokens, "termination_symbol": 0, "boundary": boundary}
    known |= {"reduction": "none", "rnnt_type": "modified" if modified else "regular"}
    expected, shares = k2.rnnt_loss_smoothed(
        case.lm, case.am, lm_only_scale=0.25, am_only_scale=0.0, return_grad=True, **known
    )
    ranges = k2.get_rnnt_prune_ranges(*shares, boundary, width)
    logits = case.join(*k2.do_rnnt_pruning(case.encoded, case.decoded, ranges))
    simple, pruned, _ = case.losses(width, ranges)
    band = case.losses(width)[2]
    for row, (count, length) in enumerate(sizes):
        if count >= width:  # without the neighbours' rows, which k2 lets a band stray into
            own = shares[0][row, None, :count], shares[1][row, None, : count + 1]
            alone = k2.get_rnnt_prune_ranges(
                *(x.contiguous() for x in own), boundary[row, None], width
            )
            assert band[row, :length].equal(alone[0, :length])
    case.assert_same(simple, expected, 1e-7)
    case.assert_same(pruned, k2.rnnt_loss_pruned(logits, ranges=ranges, **known), 1e-7)
