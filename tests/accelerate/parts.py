"""The accelerated path's parts, put together without a trainer."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch

from asr_core.accelerate.compiler import Compiler
from asr_core.accelerate.path import PackedPath
from asr_core.accelerate.static_shape import StaticShape
from asr_core.data import Augmentation
from asr_core.data.load.batch import Example, pack
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor

CPU = torch.device("cpu")
SHAPE = StaticShape(frames=192, tokens=64, utterances=6, longest=128, most_tokens=64)


def make_path(model, shape=SHAPE, reader=None):
    extractor = build_extractor(FeatureConfig())
    reader = reader or SimpleNamespace(seed=0, extractor=extractor, augmentation=Augmentation())
    return PackedPath(model, shape, reader, Compiler(None, None, 1, nullcontext, int), CPU)


def made_up(*sizes):
    """Examples of so many feature frames and tokens. One of the same size is always the same."""
    examples = []
    for frames, tokens in sizes:
        random = np.random.default_rng([frames, tokens])
        features = random.standard_normal((frames, 80), np.float32)
        examples.append(Example(f"{frames}", features, random.integers(3, 12, tokens).tolist()))
    return pack(examples)
