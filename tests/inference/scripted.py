"""A recognizer whose model reads the notes of `beeping.say` by a rule.

What a tiny model learns depends on how the processor rounds. A test that needs exact times, or a
word that is in doubt, takes this one.
"""

from functools import partial

import numpy as np
import torch

from asr_core.inference import Recognizer
from asr_core.layers import Encoding
from asr_core.tokenizer import BLANK, WORD_START
from tests.inference.beeping import NOTES, say

SCALE = 100  # The joiner's tanh is close to linear for scores that are divided by this.
IMPOSSIBLE = -30.0


def scripted_recognizer(transducer, **options):
    """Load the `transducer` fixture, and replace the outputs of both its heads."""
    recognizer = Recognizer(transducer.exp_dir, **options)
    pieces = recognizer._context.tokenizer.pieces
    tokens = [BLANK, *(pieces.index(WORD_START + note) for note in NOTES)]
    extractor = recognizer._scorer.runner.extractor
    spectra = torch.stack([extractor(say(note).astype(np.float32))[25] for note in NOTES])
    levels, bins = spectra.max(1)
    recognizer._model.register_forward_hook(partial(_read_notes, tokens, bins, levels))
    joiner = recognizer._model.transducer.joiner.requires_grad_(False)
    for parameter in joiner.parameters():
        parameter.zero_()
    joiner.output.bias.fill_(IMPOSSIBLE)
    for channel, token in enumerate(tokens):
        joiner.from_encoder.weight[channel, channel] = 1
        joiner.output.weight[token, channel] = SCALE
        joiner.output.bias[token] = 0
    return recognizer


def _read_notes(tokens, bins, levels, model, inputs, output):
    """Give each note its share of the power in the frame where a beep begins, and else a blank."""
    fields = (inputs[0][:, :, bins] - levels).unfold(1, 7, 4)  # (batch, frames, notes, 7)
    is_loud = fields.amax(2) > -3
    is_onset = (is_loud[..., 4:5] & ~is_loud[..., :1]).float()
    probabilities = torch.cat([1 - is_onset, is_onset * fields[..., 6].softmax(-1)], -1)
    scores = (probabilities + 1e-3).log().log_softmax(-1)  # A beam then has rivals to hold.
    log_probs = torch.full_like(output.log_probs, IMPOSSIBLE)
    log_probs[..., tokens] = scores
    hidden = torch.zeros_like(output.hidden)
    hidden[..., : len(tokens)] = scores / SCALE
    return Encoding(log_probs, output.lengths, hidden)
