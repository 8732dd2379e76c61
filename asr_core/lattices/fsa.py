"""Between arrays and k2."""

import k2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

FINAL = -1  # the label of arcs into the final state, which must be the highest


def make_fsa(
    sources: ArrayLike, targets: ArrayLike, labels: ArrayLike, scores: ArrayLike, outputs: ArrayLike
) -> k2.Fsa:
    """A transducer that starts in state 0, from arcs in any order."""
    bits = np.asarray(scores, np.float32).view(np.int32)
    columns = [np.asarray(each, np.int32) for each in (sources, targets, labels, bits, outputs)]
    arcs = torch.from_numpy(np.column_stack(columns)[columns[0].argsort(kind="stable")])
    return k2.arc_sort(k2.Fsa(arcs[:, :4].contiguous(), arcs[:, 4].contiguous()))


def dense_scores(log_probs: Tensor, lengths: list[int]) -> k2.DenseFsaVec:
    """From (batch, frames, vocabulary) and each utterance's frames."""
    segments = [[row, 0, length] for row, length in enumerate(lengths)]
    return k2.DenseFsaVec(log_probs.float(), torch.tensor(segments, dtype=torch.int32))
