"""The exact loss of a token-and-duration transducer (TDT), of which RNN-T is a special case.

Node (t, u) is at frame t and has emitted u tokens. A token with the duration d leads to
(t + d, u + 1), and a blank to (t + d, u), where a blank's d is 1 or more. A path begins at (0, 0),
and ends with a blank that lands just beyond the last frame. In RNN-T a token's d is 0, and a
blank's is 1.

Of the joiner's logits at a node, only those of the blank, of the next token and of the durations
are on any path. So the joiner runs on a few frames at a time, and again in the backward pass, and
the tensor of frames by tokens by vocabulary never exists.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from asr_core.tokenizer import BLANK

# It takes frames and predictions that broadcast, and returns the logits of the tokens and of any
# durations.
Joiner = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]

_LOGITS_AT_ONCE = 1 << 23  # 32 MB in float32
_LOG_ZERO = -1e30  # A true -inf would give the gradient NaNs.


def tdt_losses(
    frames: Tensor,
    predictions: Tensor,
    joiner: Joiner,
    tokens: Tensor,
    *,
    lengths: Sequence[int],
    token_lengths: Sequence[int],
    vocab_size: int,
    durations: Sequence[int] = (),
) -> Tensor:
    """Return each utterance's negative log-likelihood, which is infinite if it has no path.

    Args:
        frames: The encoder's output for the joiner, (batch, time, dim).
        predictions: The prediction network's before each token and after the last, as (batch,
            tokens + 1, dim).
        joiner: Joins the two.
        tokens: The padded transcripts, (batch, tokens).
        lengths: The frames of each utterance, which are 1 or more.
        token_lengths: The tokens of each utterance.
        vocab_size: The number of the joiner's logits for tokens.
        durations: The frames that each of its logits for a duration stands for. RNN-T has none.
    """
    time = max(lengths)
    width = max(token_lengths) + 1
    nodes = []
    for row, prediction, text, length, count in zip(
        frames, predictions, F.pad(tokens, (0, 1)), lengths, token_lengths, strict=True
    ):
        size = max(1, _LOGITS_AT_ONCE // ((count + 1) * vocab_size))
        arguments = prediction[: count + 1], text[: count + 1]
        scores = [
            checkpoint(
                _score_nodes,
                joiner,
                part,
                *arguments,
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for part in row[:length].split(size)
        ]
        padding = (0, 0, 0, width - count - 1, 0, time - length)
        nodes.append(F.pad(torch.cat(scores), padding, value=_LOG_ZERO))
    ends, counts = torch.tensor([lengths, token_lengths]).to(frames.device, non_blocking=True)
    totals = _sum_paths(torch.stack(nodes).double(), ends, counts, durations)
    losses = torch.where(totals > _LOG_ZERO / 2, -totals, torch.inf)
    return losses.to(nodes[0].dtype)


def _score_nodes(joiner: Joiner, frames: Tensor, predictions: Tensor, tokens: Tensor) -> Tensor:
    """Return the log-probabilities of the blank, the next token and each duration at each node."""
    logits, duration_logits = joiner(frames[:, None], predictions)
    wide = torch.promote_types(logits.dtype, torch.float32)
    wanted = torch.stack([torch.full_like(tokens, BLANK), tokens], 1).long()
    scores = logits.log_softmax(-1, dtype=wide).gather(2, wanted.expand(len(frames), -1, -1))
    if duration_logits is None:
        return scores
    return torch.cat([scores, duration_logits.log_softmax(-1, dtype=wide)], 2)


def _sum_paths(nodes: Tensor, lengths: Tensor, counts: Tensor, durations: Sequence[int]) -> Tensor:
    """Run the forward algorithm over `nodes` (batch, time, tokens + 1, scores).

    No arc joins two nodes of equal t + u, so each such diagonal is computed at once.
    """
    batch, time, width, _ = nodes.shape
    blanks, tokens, *by_duration = nodes.unbind(3)
    with_durations = list(zip(durations, by_duration, strict=True))
    # Each kind of arc is its frames, its tokens, and its score at the node that it leaves.
    arcs = [(d, 0, blanks + score) for d, score in with_durations if d] or [(1, 0, blanks)]
    arcs += [(d, 1, tokens + score) for d, score in with_durations] or [(0, 1, tokens)]
    places = torch.arange(width, device=nodes.device)
    times = torch.arange(time + width, device=nodes.device)[:, None] - places  # (diagonals, width)
    incoming = []
    for duration, emitted, scores in arcs:
        sources = times - duration
        # Only a blank may land beyond the last frame.
        exists = (sources >= 0) & (sources < time) & (times + emitted <= lengths[:, None, None])
        shifted = F.pad(scores, (emitted, -emitted), value=_LOG_ZERO)
        skewed = shifted.gather(1, sources.clamp(0, time - 1).expand(batch, -1, -1))
        incoming.append(skewed.where(exists, _LOG_ZERO))

    nowhere = nodes.new_full((batch, width), _LOG_ZERO)
    # Each diagonal's forward scores are kept as they are, and moved on by one token.
    alphas = [nowhere.masked_fill(places == 0, 0.0)]
    moved = [F.pad(alphas[0], (1, -1), value=_LOG_ZERO)]
    for arriving in torch.stack(incoming).unbind(2)[1:]:
        origins = [
            (moved if emitted else alphas)[-duration - emitted]
            if duration + emitted <= len(alphas)
            else nowhere
            for duration, emitted, _ in arcs
        ]
        alphas.append((torch.stack(origins) + arriving).logsumexp(0))
        moved.append(F.pad(alphas[-1], (1, -1), value=_LOG_ZERO))
    return torch.stack(alphas)[lengths + counts, torch.arange(batch, device=nodes.device), counts]
