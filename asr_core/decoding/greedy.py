"""Greedy CTC decoding."""

import numpy as np

from asr_core.layers import Encoding
from asr_core.tokenizer import BLANK


def find_token_starts(path: np.ndarray) -> np.ndarray:
    """Mark the frames of `path` (..., frames) that are neither a blank nor a repeated token."""
    return (path != BLANK) & (np.diff(path, prepend=BLANK) != 0)


def greedy_search(encoding: Encoding) -> list[list[int]]:
    """Return the best token of each frame of `encoding`, with repeats merged and blanks dropped."""
    best = encoding.log_probs.argmax(dim=-1).cpu().numpy()
    is_valid = np.arange(best.shape[1]) < encoding.lengths.cpu().numpy()[:, None]
    is_token = is_valid & find_token_starts(best)
    return [path[mask].tolist() for path, mask in zip(best, is_token, strict=True)]
