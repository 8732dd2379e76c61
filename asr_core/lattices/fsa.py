"""Conversions from arrays and tensors to k2's FSAs."""

import k2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# The label of arcs into the final state. That state must have the highest number.
FINAL = -1


def make_fsa(
    sources: ArrayLike, targets: ArrayLike, labels: ArrayLike, scores: ArrayLike, outputs: ArrayLike
) -> k2.Fsa:
    """Build an arc-sorted transducer that starts in state 0, from arcs in any order.

    Args:
        sources: The state that each arc leaves, (arcs,).
        targets: The state that each arc enters.
        labels: Each arc's input label, which is `FINAL` for an arc into the final state.
        scores: Each arc's log weight.
        outputs: Each arc's output label, which k2 calls `aux_labels`.
    """
    # k2 stores a score as the bits of a float32 in a row of integers.
    bits = np.asarray(scores, np.float32).view(np.int32)
    columns = [np.asarray(each, np.int32) for each in (sources, targets, labels, bits, outputs)]
    by_source = columns[0].argsort(kind="stable")
    arcs = torch.from_numpy(np.column_stack(columns)[by_source])
    return k2.arc_sort(k2.Fsa(arcs[:, :4].contiguous(), arcs[:, 4].contiguous()))


def dense_scores(log_probs: Tensor, lengths: list[int]) -> k2.DenseFsaVec:
    """Wrap `log_probs` (batch, frames, vocabulary) for k2, given their `lengths` in frames."""
    segments = [[row, 0, length] for row, length in enumerate(lengths)]
    return k2.DenseFsaVec(log_probs.float(), torch.tensor(segments, dtype=torch.int32))
