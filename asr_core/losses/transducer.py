"""The pruned transducer loss, for recipes."""

from typing import NamedTuple

from torch import Tensor

from asr_core.layers import Encoding, Transducer
from asr_core.losses.pruned import Grid, band_of, pruned_loss, simple_loss


class TransducerLosses(NamedTuple):
    """Negative log-likelihoods, summed over the batch."""

    simple: Tensor  # with a joiner that only adds, whose alignments guide the pruning
    pruned: Tensor

    def mixed(self, warmth: float) -> Tensor:
        """`warmth` rises from 0 to 1: until the simple loss can align, its pruning is poor."""
        return (1 - 0.5 * warmth) * self.simple + (0.1 + 0.9 * warmth) * self.pruned


def transducer_loss(
    transducer: Transducer,
    encoding: Encoding,
    tokens: Tensor,
    token_lengths: Tensor,
    *,
    lm_scale: float = 0.25,
    modified: bool = False,
) -> TransducerLosses:
    """`tokens` is (batch, length). Too many give infinity.

    A frame may emit `prune_range` - 1 of them; or if `modified` one, as in the searches.
    """
    hidden, decoder, joiner = encoding.hidden, transducer.decoder, transducer.joiner
    grid = Grid.of(tokens, token_lengths, encoding.lengths, hidden.size(1), modified=modified)
    decoded = decoder(decoder.contexts(tokens))
    cheap = transducer.simple_encoder(hidden), transducer.simple_decoder(decoded)
    simple, shares = simple_loss(*cheap, grid, lm_scale)
    band = band_of(shares, grid, transducer.prune_range)
    projected = joiner.from_encoder(hidden), joiner.from_decoder(decoded)
    return TransducerLosses(simple.sum(), pruned_loss(*projected, joiner, band, grid).sum())
