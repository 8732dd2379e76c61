"""Filling the rows of a head from a pretrained one, in the order of a run's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asr_core.errors import Refused
from asr_core.tokenizer import FIRST_PIECE

_IMPOSSIBLE_LOGIT = -1e4


@torch.no_grad()
def copy_rows(target: Tensor, own: Tensor, rows: Sequence[int | None]) -> None:
    """Fill each row of `target` with the row of `own` that `rows` names for it.

    A new token gets the mean of the rows that stand for text. Its logit is then their mean, so the
    model's output stays what it was until training raises that.
    """
    if len(rows) != len(target):
        raise Refused("The model's own head needs its own vocabulary. Use model.head=new.")
    special = rows[:FIRST_PIECE]
    mean = own[[row for row in range(len(own)) if row not in special]].mean(0, keepdim=True)
    places = [len(own) if row is None else min(row, len(own)) for row in rows]
    target.copy_(torch.cat([own, mean])[places])


def copy_output_layer(
    layer: nn.Linear, weight: Tensor, bias: Tensor, rows: Sequence[int | None]
) -> None:
    """Fill `layer` from a pretrained `weight` and `bias`, as `copy_rows` does."""
    copy_rows(layer.weight, weight, rows)
    copy_rows(layer.bias, bias, rows)
    for token, row in enumerate(rows[:FIRST_PIECE]):
        if row is None or row >= len(weight):
            rule_out(layer, token)


@torch.no_grad()
def rule_out(layer: nn.Linear, token: int) -> None:
    """Make the output `layer` never give `token`."""
    layer.weight[token] = 0.0
    layer.bias[token] = _IMPOSSIBLE_LOGIT
