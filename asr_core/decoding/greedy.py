"""Greedy CTC decoding."""

from asr_core.layers import Encoding
from asr_core.tokenizer import BLANK


def greedy_search(encoding: Encoding) -> list[list[int]]:
    """Each frame's best token, with repeats merged and blanks dropped."""
    best = encoding.log_probs.argmax(dim=-1).cpu()
    return [
        [token for token in path[:length].unique_consecutive().tolist() if token != BLANK]
        for path, length in zip(best, encoding.lengths.tolist(), strict=True)
    ]
