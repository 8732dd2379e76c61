"""Lattice-free MMI, for recipes. k2 is imported only when a loss is made."""

import numpy as np
from torch import Tensor

from asr_core.data import TrainingData
from asr_core.errors import Refused
from asr_core.lattices.install import require_k2
from asr_core.layers import Encoding

_MAX_TOKENS = 1024
_MAX_TRANSCRIPTS = 200_000


class MmiLoss:
    """The LF-MMI loss, summed over the batch. An instance is called like `ctc_loss`.

    Args:
        data: The training data, from whose transcripts the token bigram is estimated.
        beam: The pruning beam of the denominator's lattices.
        den_scale: The weight of the denominator's score.
    """

    def __init__(self, data: TrainingData, *, beam: float = 8.0, den_scale: float = 0.9) -> None:
        require_k2("LF-MMI")
        from asr_core.lattices.mmi import Mmi, token_bigram

        tokenizer = data.tokenizer
        if tokenizer is None:
            raise Refused("LF-MMI needs a tokenizer. Give prepare_training its config.")
        size = len(tokenizer)
        if size > _MAX_TOKENS:
            raise Refused(
                f"LF-MMI's graph has two arcs for each pair of tokens, so {size} tokens are too "
                f"many. Set tokenizer.vocab_size to {_MAX_TOKENS} or less."
            )
        count = len(data.train)
        rows = np.linspace(0, count, min(count, _MAX_TRANSCRIPTS), endpoint=False, dtype=int)
        bigram = token_bigram((tokenizer.encode(data.train.text(row)) for row in rows), size)
        self._mmi = Mmi(bigram, beam=beam, den_scale=den_scale)

    def __call__(self, encoding: Encoding, tokens: Tensor, token_lengths: Tensor) -> Tensor:
        rows = zip(tokens.tolist(), token_lengths.tolist(), strict=True)
        transcripts = [row[:length] for row, length in rows]
        return self._mmi(encoding.log_probs, encoding.lengths.tolist(), transcripts)
