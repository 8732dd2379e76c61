"""Greedy CTC decoding."""

import numpy as np

from asr_core.layers import Encoding
from asr_core.tokenizer import BLANK


def begins_a_token(path: np.ndarray) -> np.ndarray:
    """(..., frames): the frames that are neither a blank nor a repeat of the one before."""
    return (path != BLANK) & (np.diff(path, prepend=BLANK) != 0)


def greedy_search(encoding: Encoding) -> list[list[int]]:
    """Each frame's best token, with repeats merged and blanks dropped."""
    best = encoding.log_probs.argmax(dim=-1).cpu().numpy()
    is_valid = np.arange(best.shape[1]) < encoding.lengths.cpu().numpy()[:, None]
    is_kept = is_valid & begins_a_token(best)
    return [path[kept].tolist() for path, kept in zip(best, is_kept, strict=True)]
