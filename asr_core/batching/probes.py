"""Made-up utterances for trying memory out, and the preflight that does so at the start."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from asr_core.batching.batcher import Ladder
from asr_core.batching.cost import cost
from asr_core.data.batch import Example, Examples, pack
from asr_core.data.manifest import Manifest
from asr_core.data.plan import Item, item_at
from asr_core.data.reader import Reader
from asr_core.errors import Refused
from asr_core.layers import SpeechModel
from asr_core.oom import is_out_of_memory
from asr_core.run.memory import MB
from asr_core.run.rank import Rank
from asr_core.tokenizer import FIRST_PIECE, UNKNOWN

_MARGIN_BYTES = 8 * MB
_SHORTEST_SECONDS = 1.0


def shortest_item(manifest: Manifest) -> Item:
    return item_at(manifest, int(manifest.milliseconds.argmin()))


def make_probe(
    model: SpeechModel, reader: Reader, run: Callable[[Examples], object]
) -> Callable[[Sequence[Item]], None]:
    """A function that puts noise of the given sizes through `run`, and leaves no trace."""
    text = reader.manifest.text(int(reader.manifest.characters.argmax()))
    tokens_per_character = len(reader.tokenizer.encode(text)) / max(1, len(text))

    def example(item: Item) -> Example:
        shape = reader.extractor.config.shape(item.seconds)
        frames = int(model.output_lengths(torch.tensor(shape[:1])))
        count = min(frames, math.ceil(item.characters * tokens_per_character))
        noise = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        return Example("probe", noise, [(UNKNOWN, FIRST_PIECE)[n % 2] for n in range(count)])

    def probe(items: Sequence[Item]) -> None:
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        try:
            run(pack(list(map(cache(example), items))))
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    return probe


def preflight(
    rank: Rank, ladder: Ladder, reader: Reader, *, slowest: float = 1.0, training: bool
) -> None:
    """Find the longest utterance that fits, and then the largest micro-batch."""
    manifest, reader = reader.manifest, replace(reader, retry_seconds=0)
    share_seconds = rank.cfg.train.batch_seconds / rank.group.size
    # Held meanwhile, since what only just fits here would fail beside a share's real features,
    # and on a GPU beside those of the next share.
    loaded_bytes = 4 * math.prod(rank.cfg.features.shape(share_seconds))
    try:
        size = _MARGIN_BYTES + loaded_bytes * (1 if rank.device.type == "cpu" else 2)
        margin = torch.empty(size, dtype=torch.uint8, device=rank.device)
    except Exception as error:
        if is_out_of_memory(error):
            raise ladder.cannot_fit() from error
        raise

    longest = item_at(manifest, int(manifest.milliseconds.argmax()), slowest)
    worst = longest._replace(characters=int(manifest.characters.max()))
    if _fits_alone(ladder, reader, worst):
        ladder.budget.fitted([worst])
    else:
        worst = _longest_that_fits(rank, ladder, reader, slowest, training)
    if rank.memory.capacity_mb is not None:  # without a cap, too large a batch would be fatal
        short = ladder.smallest._replace(seconds=max(ladder.smallest.seconds, _SHORTEST_SECONDS))
        for item in (worst, short):
            share = [item] * math.ceil(share_seconds / item.seconds)
            while len(batch := ladder.first_micro_batch(share)) > 1:
                if ladder.fits(batch, recompute=False):
                    break
                ladder.budget.failed(batch)
    del margin


def _fits_alone(ladder: Ladder, reader: Reader, item: Item) -> bool:
    if not ladder.loads(item, reader):  # which can take more memory than a small model does
        return False
    if cost([item]) <= ladder.limit:
        if ladder.fits([item], recompute=False):
            return True
        ladder.budget.failed([item])
    return ladder.fits([item], recompute=True)


def _longest_that_fits(
    rank: Rank, ladder: Ladder, reader: Reader, slowest: float, training: bool
) -> Item:
    manifest = reader.manifest
    rows = np.argsort(manifest.milliseconds, kind="stable")

    def item(place: int) -> Item:
        return item_at(manifest, int(rows[place]), slowest)

    def is_too_long(place: int) -> bool:
        return not _fits_alone(ladder, reader, item(place))

    count = bisect.bisect(range(len(rows)), False, key=is_too_long)
    if not count:
        raise ladder.cannot_fit()
    fitting, too_long = item(count - 1), len(rows) - count
    ladder.budget.fitted([fitting])
    if too_long:
        finding = (
            f"On rank {rank.group.rank}, with {rank.memory.used_mb():.0f} MB in use of "
            f"{rank.memory.describe_limit()}, utterances fit up to {fitting.seconds:.1f} s. "
            f"{too_long} of the {len(rows)} for {'training' if training else 'validation'} are "
            f"longer, up to {item(-1).seconds:.1f} s ({manifest.id(int(rows[-1]))})"
        )
        if training and too_long > max(1, rank.cfg.train.max_set_aside * len(rows)):
            raise Refused(
                f"{finding}: more than train.max_set_aside allows. Allow more memory, choose a "
                "smaller model, or leave them out with data.max_seconds."
            )
        rank.report("preflight", f"{finding}, and may be set aside.")
    return fitting
