"""Greedy CTC decoding."""

import numpy as np

from asr_core.layers import Encoding
from asr_core.tokenizer import BLANK


def greedy_search(encoding: Encoding) -> list[list[int]]:
    """Each frame's best token, with repeats merged and blanks dropped."""
    best = encoding.log_probs.argmax(dim=-1).cpu().numpy()
    is_valid = np.arange(best.shape[1]) < encoding.lengths.cpu().numpy()[:, None]
    is_kept = is_valid & (best != BLANK) & (np.diff(best, prepend=BLANK) != 0)
    return [path[kept].tolist() for path, kept in zip(best, is_kept, strict=True)]
