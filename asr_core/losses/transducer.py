"""The pruned RNN-T (transducer) loss, for recipes."""

from typing import NamedTuple

from torch import Tensor

from asr_core.layers import Encoding, Transducer
from asr_core.losses.pruned import Grid, pruned_loss, select_band, simple_loss


class TransducerLosses(NamedTuple):
    """Negative log-likelihoods, summed over the batch.

    Attributes:
        simple: That of a joiner which only adds, and whose alignments guide the pruning.
        pruned: That of the real joiner, on the places that the pruning keeps.
    """

    simple: Tensor
    pruned: Tensor

    def mixed(self, warmth: float) -> Tensor:
        """Return the weighted sum of both losses, for a `warmth` that rises from 0 to 1 in warm-up.

        The pruned loss counts little at first, since pruning is poor until the simple loss aligns.
        """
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
    """Compute the simple and the pruned RNN-T loss, each summed over the batch.

    A transcript with more tokens than its frames can emit gives infinity.

    Args:
        transducer: The model's decoder and joiner.
        encoding: The encoder's output, of which `hidden` and `lengths` are used.
        tokens: The padded transcripts, (batch, length).
        token_lengths: The number of tokens in each, (batch,).
        lm_scale: The part of the simple loss's scores that comes from the decoder alone.
        modified: Whether a frame emits one token at most, as in the searches. Otherwise it may emit
            `transducer.prune_range` - 1.

    Returns:
        The two losses as `simple` and `pruned`. Its method `mixed(warmth)` weighs and adds them.
    """
    hidden = encoding.hidden
    decoder = transducer.decoder
    joiner = transducer.joiner
    grid = Grid.from_tokens(
        tokens, token_lengths, encoding.lengths, hidden.size(1), modified=modified
    )
    decoded = decoder(decoder.contexts(tokens))
    simple, shares = simple_loss(
        transducer.simple_encoder(hidden), transducer.simple_decoder(decoded), grid, lm_scale
    )
    band = select_band(shares, grid, transducer.prune_range)
    pruned = pruned_loss(
        joiner.from_encoder(hidden), joiner.from_decoder(decoded), joiner, band, grid
    )
    return TransducerLosses(simple.sum(), pruned.sum())
