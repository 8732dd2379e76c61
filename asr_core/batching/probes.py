"""Made-up utterances for trying memory out."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch

from asr_core.data.load.batch import Example, Examples, pack
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.layers.probing import PROBE_STEP
from asr_core.models.base import SpeechModel
from asr_core.tokenizer import FIRST_PIECE, UNKNOWN


def make_probe(
    model: SpeechModel,
    reader: Reader,
    tokens_of: Callable[[Item], int],
    run: Callable[[Examples, int], object],
) -> Callable[[Sequence[Item]], None]:
    """A function that puts noise of the given sizes through `run`, and leaves no trace."""
    manifest = reader.manifest

    def example(item: Item) -> Example:
        shape = reader.extractor.shape(item.seconds)
        count = tokens_of(item)
        frames = int(model.output_lengths(torch.tensor(shape[:1])))
        if model.frames_needed(torch.tensor([count]), torch.tensor([0])) > frames:
            count = min(count, frames)
        noise = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        tokens = [(UNKNOWN, FIRST_PIECE)[n % 2] for n in range(count)]
        # A real utterance's speaker and columns, which a loss may look up.
        return Example("probe", noise, tokens, None, item.seconds, manifest.about(item.row))

    def probe(items: Sequence[Item]) -> None:
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        try:
            run(pack(list(map(cache(example), items))), PROBE_STEP)
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    return probe
