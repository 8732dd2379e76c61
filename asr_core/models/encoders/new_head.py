"""Starting a new CTC head so that the encoder below it does not collapse.

w2v-BERT's outputs are about 0.04 in size, so a head needs many hundreds of updates before its
logits can tell tokens apart. Long before that, the encoder has lowered the loss by giving one large
vector for all frames, which it never unlearns.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.models.encoders.backbone import Backbone
from asr_core.tokenizer import BLANK

_BLANK_ODDS = 5  # About five frames in six are blanks, for letters at 50 frames a second.
MIN_HEAD_LR = 5e-4  # At 5e-5, w2v-BERT collapses although its output is amplified.
_NORMAL_MEDIAN = 0.674  # This is the median size of standard normal values.


@torch.no_grad()
def start_from_blanks(layer: nn.Linear) -> None:
    """Make the output `layer` give the blank about as often as a trained one, whatever its input.

    Random weights would turn the few large channels of a pretrained encoder into noise.
    """
    layer.weight.zero_()
    layer.bias.zero_()
    layer.bias[BLANK] = math.log(_BLANK_ODDS * layer.out_features)


@torch.no_grad()
def amplify_output(model: Backbone) -> None:
    """Scale the LayerNorm that ends the encoder of `model`, so that most outputs are of unit size.

    The factor is a power of two, so that the rounding of one machine does not change it.
    """
    calls: list[tuple[Any, Tensor]] = []
    hooks = [
        each.register_forward_hook(lambda norm, _, output: calls.append((norm, output)))
        for each in model.network.modules()
        if isinstance(each, nn.LayerNorm)
    ]
    hidden = model.encode_hiss()
    for hook in hooks:
        hook.remove()
    size = float(hidden.abs().median())
    factor = 2 ** round(math.log2(_NORMAL_MEDIAN / size)) if size > 0 else 1
    last = next((norm for norm, output in calls if output.equal(hidden)), None)
    if last and factor > 1:
        for parameter in last.parameters():
            parameter.mul_(factor)
