"""The LibriSpeech recipe in float64, where weights show what rounding hides in float32.

On several ranks its weights are channels-last, which must change nothing either.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes" / "librispeech"))

from asr_core.distributed.rendezvous import is_rank
from asr_core.launcher import launch

import train as recipe


def build_model(*arguments, build=recipe.build_model):
    model = build(*arguments).double()
    if is_rank():
        model.to(memory_format=torch.channels_last)
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0].double(), inputs[1]))
    return model


recipe.build_model = build_model

if __name__ == "__main__":
    launch(recipe.train, recipe.Config)
