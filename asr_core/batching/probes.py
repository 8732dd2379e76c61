"""Synthetic batches, for finding out what fits in memory."""

from collections.abc import Callable, Sequence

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
    count_tokens: Callable[[Item], int],
    run: Callable[[Examples, int], object],
) -> Callable[[Sequence[Item]], None]:
    """Return a function that runs a batch of noise with the sizes of the given items.

    Args:
        model: The model, whose buffers are restored after each probe.
        reader: The reader of the set, which gives the shape of the features.
        count_tokens: A function that gives an item's number of tokens.
        run: A function that does a step's work, given the examples and the step.
    """
    manifest = reader.manifest

    def make_example(item: Item) -> Example:
        shape = reader.extractor.shape(item.seconds)
        count = count_tokens(item)
        count = min(count, model.max_tokens or count)
        frames = int(model.output_lengths(torch.tensor(shape[:1])))
        if model.frames_needed(torch.tensor([count]), torch.tensor([0])) > frames:
            count = min(count, frames)
        noise = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        tokens = [(UNKNOWN, FIRST_PIECE)[n % 2] for n in range(count)]
        # It gets a real utterance's speaker and columns, since a loss may look them up.
        return Example("probe", noise, tokens, None, item.seconds, manifest.about(item.row))

    def make_batch(items: Sequence[Item]) -> Examples:
        examples = {item: make_example(item) for item in set(items)}
        return pack([examples[item] for item in items])

    def probe(items: Sequence[Item]) -> None:
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        try:
            run(make_batch(items), PROBE_STEP)
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    return probe
