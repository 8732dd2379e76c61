"""The first weights of a CTC head and a transducer."""

import torch
from torch import nn

from asr_core.layers.transducer import get_transducer
from asr_core.tokenizer import BLANK


@torch.no_grad()
def favour_blank(model: nn.Module) -> None:
    """Make the `ctc_output` of `model`, and any transducer, start with the blank far ahead."""
    model.get_parameter("ctc_output.bias")[BLANK] = 3.0
    transducer = get_transducer(model)
    if transducer:
        transducer.joiner.output.bias[BLANK] = 6.0
        transducer.simple_decoder.bias[BLANK] = 6.0
