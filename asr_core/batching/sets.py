"""Building the reader and the batcher of each data set from a run's settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from asr_core.batching.batcher import Batcher
from asr_core.batching.cost import Cost, CostWithTokens
from asr_core.batching.joining import Joiner
from asr_core.batching.preflight import preflight
from asr_core.batching.probes import make_probe
from asr_core.batching.share import Loader
from asr_core.batching.tokens import TokenCounts
from asr_core.config import RunConfig
from asr_core.data.load.batch import Examples
from asr_core.data.load.reader import Reader
from asr_core.data.load.workers import Workers
from asr_core.data.manifest import Manifest
from asr_core.distributed.group import Group
from asr_core.errors import Refused
from asr_core.features.augment import Augmentation
from asr_core.features.extractor import FeatureExtractor
from asr_core.models.base import SpeechModel
from asr_core.run.crashes import CrashLog
from asr_core.run.history import TRAINING, VALIDATION
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.tokenizer import Tokenizer

CPU_MICRO_BATCH_SECONDS = 50.0  # More is no faster on a CPU, and only takes memory.
_MAX_SPREAD_OF_WINDOWS = 1.5
ProbeStep = Callable[[Examples, int], object]  # the work on one micro-batch, at a given step


def make_reader(
    cfg: RunConfig,
    manifest: Manifest,
    extractor: FeatureExtractor,
    tokenizer: Tokenizer | None,
    augmentation: Augmentation,
) -> Reader:
    """Return the reader of one data set.

    Args:
        cfg: The run's settings, which give the seed and the time for I/O retries.
        manifest: The prepared set.
        extractor: The feature extractor.
        tokenizer: The tokenizer, or None if the set has no transcripts to encode.
        augmentation: The augmentation, which is empty for a dev or test set.
    """
    return Reader(manifest, extractor, tokenizer, augmentation, cfg.seed, cfg.data.io_retry_seconds)


@dataclass
class Batchers:
    """A factory of batchers, one for each reader that `workers` serve."""

    cfg: RunConfig
    workers: Workers
    group: Group
    memory: Memory
    crashes: CrashLog
    heartbeat: Callable[[], None]
    report: Report

    def for_training(self, reader: Reader, model: SpeechModel, run: ProbeStep) -> Batcher:
        """Return the batcher that feeds `model` from `reader` in training. Probes call `run`."""
        return self._make(reader, model, run, TRAINING, math.inf)

    def for_evaluation(self, reader: Reader, model: SpeechModel, run: ProbeStep) -> Batcher:
        """Return the batcher that feeds `model` from `reader` in evaluation. Probes call `run`.

        Its share is a whole set, so a micro-batch is bounded by the audio of one update.
        """
        return self._make(reader, model, run, VALIDATION, self.cfg.train.batch_seconds)

    def preflight(self, train: Batcher, dev: Batcher) -> None:
        """Run the preflight for the batchers `train` and `dev`, unless it is turned off."""
        if self.cfg.memory.preflight:
            preflight(
                train,
                dev,
                share_seconds=self.cfg.train.batch_seconds / self.group.size,
                max_set_aside=self.cfg.train.max_set_aside,
                memory=self.memory,
                crashes=self.crashes,
                report=self.report,
            )

    def _make(
        self, reader: Reader, model: SpeechModel, run: ProbeStep, work: str, max_seconds: float
    ) -> Batcher:
        if self.group.device.type == "cpu":
            max_seconds = min(max_seconds, CPU_MICRO_BATCH_SECONDS)
        tokens = TokenCounts(reader)
        cost = Cost(model.utterance_cost)
        if model.token_cost(10.0, 100):
            cost = CostWithTokens(model.utterance_cost, model.token_cost, tokens)
        joiner = _make_joiner(reader, model, tokens)
        if joiner:
            cost.max_spread = _MAX_SPREAD_OF_WINDOWS
        loader = Loader(
            reader,
            self.workers,
            cost,
            joiner=joiner,
            group=self.group,
            crashes=self.crashes,
            heartbeat=self.heartbeat,
            report=self.report,
        )
        return Batcher(
            loader,
            make_probe(model, reader, tokens, run),
            max_seconds=self.cfg.train.micro_batch_seconds or max_seconds,
            wait_seconds=self.cfg.memory.wait_seconds,
            work=work,
            memory=self.memory,
            crashes=self.crashes,
            heartbeat=self.heartbeat,
            report=self.report,
        )


def _make_joiner(reader: Reader, model: SpeechModel, tokens: TokenCounts) -> Joiner | None:
    options = reader.augmentation.joining
    if options is None or not (options.share or options.non_speech):
        return None
    if model.max_seconds is None or model.max_tokens is None:
        raise Refused("Utterances can only be joined for a model with max_seconds and max_tokens.")
    max_tokens = model.max_tokens // 2  # The other half is for earlier text.
    return Joiner(options, reader.manifest, tokens, model.max_seconds, max_tokens, reader.seed)
