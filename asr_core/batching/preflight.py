"""Trying the worst cases at the start, so that a run does not meet them on its fifth day."""

import bisect
import logging
import math
import time

import numpy as np
import torch

from asr_core.batching.batcher import Batcher
from asr_core.batching.joining import Joiner
from asr_core.data.load.plan import Item, item_at
from asr_core.distributed.group import current_rank
from asr_core.errors import Refused
from asr_core.run.crashes import CrashLog
from asr_core.run.history import PREFLIGHT
from asr_core.run.incidents import Report
from asr_core.run.memory import MB, Memory
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)
_DEATHS_BEFORE_SKIPPING = 2
_MARGIN_BYTES = 8 * MB
_SHORTEST_SECONDS = 1.0


def preflight(
    train: Batcher,
    dev: Batcher,
    *,
    share_seconds: float,
    max_set_aside: float,
    memory: Memory,
    crashes: CrashLog,
    report: Report,
) -> None:
    """Find the batchers' limits with synthetic batches, unless a resume has restored them.

    Args:
        train: The batcher of the training set.
        dev: The batcher of the dev set.
        share_seconds: The audio that one rank gets in an update.
        max_set_aside: The fraction of the training set that may be too long before that is refused.
        memory: The memory of this rank.
        crashes: The crash log. After two deaths here, the preflight is skipped.
        report: A function that reports incidents.
    """
    started = time.monotonic()
    if train.budget.largest_fitted:
        return
    if crashes.deaths(PREFLIGHT) >= _DEATHS_BEFORE_SKIPPING:
        report("preflight", "Earlier starts have died in the preflight, so it is skipped.")
        return
    crashes.enter(PREFLIGHT)
    for batcher, purpose in ((train, "training"), (dev, "validation")):
        margin = _reserve_feature_memory(batcher, share_seconds, memory.device)
        longest, too_long = _find_longest_that_fits(batcher)
        if too_long:
            finding = _describe(batcher, longest, too_long, purpose, memory)
            if batcher is train and too_long > max(1, max_set_aside * len(train.loader.manifest)):
                raise Refused(
                    f"{finding}: more than train.max_set_aside allows. Allow more memory, choose a "
                    "smaller model, or leave them out with data.max_seconds." + memory.remedy
                )
            report("preflight", f"{finding}, and may be set aside.")
        if batcher.loader.joiner:
            _require_window_fits(batcher, batcher.loader.joiner, memory)
        if memory.capacity_mb is not None:  # Without a cap, too large a batch would be fatal.
            _find_largest_micro_batch(batcher, longest, share_seconds)
        del margin
    crashes.leave()
    crashes.mark_passed(PREFLIGHT)
    split = f"; micro-batches of up to about {train.limit:.0f} s" if train.limit < math.inf else ""
    log.info(
        f"Preflight passed in {time.monotonic() - started:.1f} s, at a peak of "
        f"{memory.take_peak_mb():.0f} MB{split}"
    )


def _reserve_feature_memory(batcher: Batcher, seconds: float, device: torch.device) -> torch.Tensor:
    """Take the memory of a share's real features, and on a GPU that of the next share's too.

    A batch that only just fits without them would fail in training.
    """
    loaded_bytes = 4 * math.prod(batcher.loader.reader.extractor.shape(seconds))
    try:
        size = _MARGIN_BYTES + loaded_bytes * (1 if device.type == "cpu" else 2)
        return torch.empty(size, dtype=torch.uint8, device=device)
    except Exception as error:
        if is_out_of_memory(error):
            raise batcher.explain_shortage() from error
        raise


def _find_longest_that_fits(batcher: Batcher) -> tuple[Item, int]:
    """Return the longest utterance that fits alone, and how many are longer."""
    manifest = batcher.loader.manifest
    worst = _slowest_item(batcher, int(manifest.milliseconds.argmax()))
    worst = worst._replace(characters=int(manifest.characters.max()))
    too_long = 0
    if not _fits_alone(batcher, worst):
        rows = np.argsort(manifest.milliseconds, kind="stable")
        count = bisect.bisect(
            rows, False, key=lambda row: not _fits_alone(batcher, _slowest_item(batcher, int(row)))
        )
        if not count:
            raise batcher.explain_shortage()
        worst = _slowest_item(batcher, int(rows[count - 1]))
        too_long = len(rows) - count
    batcher.budget.record_fit([worst])
    return worst, too_long


def _require_window_fits(batcher: Batcher, joiner: Joiner, memory: Memory) -> None:
    """Refuse a memory in which windows would be taken apart, as that changes what is learnt."""
    window = batcher.shortest._replace(seconds=joiner.seconds, characters=joiner.max_characters)
    if not _fits_alone(batcher, window):
        raise Refused(
            f"On rank {current_rank()}, with {memory.used_mb():.0f} MB in use of "
            f"{memory.describe_limit()}, a window of {window.seconds:g} s does not fit. Allow more "
            "memory, or choose a smaller model or LoRA." + memory.remedy
        )
    batcher.budget.record_fit([window])


def _slowest_item(batcher: Batcher, row: int) -> Item:
    """Return the utterance at the speed perturbation that makes it longest."""
    return item_at(batcher.loader.manifest, row, min(batcher.loader.reader.augmentation.speeds))


def _fits_alone(batcher: Batcher, item: Item) -> bool:
    if not batcher.can_load(item):  # Reading can take more memory than a small model does.
        return False
    if batcher.cost.of_item(item) <= batcher.limit:
        if batcher.fits([item], recompute=False):
            return True
        batcher.budget.record_failure([item])
    return batcher.fits([item], recompute=True)


def _find_largest_micro_batch(batcher: Batcher, longest: Item, share_seconds: float) -> None:
    short = batcher.shortest._replace(seconds=max(batcher.shortest.seconds, _SHORTEST_SECONDS))
    for item in (longest, short):
        share = [item] * math.ceil(share_seconds / item.seconds)
        while len(batch := batcher.first_micro_batch(share)) > 1:
            if batcher.fits(batch, recompute=False):
                break
            batcher.budget.record_failure(batch)


def _describe(batcher: Batcher, fitting: Item, too_long: int, purpose: str, memory: Memory) -> str:
    manifest = batcher.loader.manifest
    longest = _slowest_item(batcher, int(manifest.milliseconds.argmax()))
    return (
        f"On rank {current_rank()}, with {memory.used_mb():.0f} MB in use of "
        f"{memory.describe_limit()}, utterances fit up to {fitting.seconds:.1f} s. "
        f"{too_long} of the {len(manifest)} for {purpose} are longer, up to "
        f"{longest.seconds:.1f} s ({manifest.id(longest.row)})"
    )
