"""From a run's settings to the reader and the batcher of each of its data sets."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from asr_core.batching.batcher import Batcher
from asr_core.batching.cost import Cost, CostWithTokens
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
from asr_core.features.augment import Augmentation
from asr_core.features.extractor import FeatureExtractor
from asr_core.models.base import SpeechModel
from asr_core.run.crashes import CrashLog
from asr_core.run.history import TRAINING, VALIDATION
from asr_core.run.incidents import Report
from asr_core.run.memory import Memory
from asr_core.tokenizer import Tokenizer

CPU_MICRO_BATCH_SECONDS = 50.0  # more is no faster on a CPU, and only takes memory
Run = Callable[[Examples, int], object]  # does a step's work on a micro-batch; probes call it


def make_reader(
    cfg: RunConfig,
    manifest: Manifest,
    extractor: FeatureExtractor,
    tokenizer: Tokenizer | None,
    augmentation: Augmentation,
) -> Reader:
    return Reader(manifest, extractor, tokenizer, augmentation, cfg.seed, cfg.data.io_retry_seconds)


@dataclass
class Batchers:
    """Makes a batcher for each reader that `workers` serve."""

    cfg: RunConfig
    workers: Workers
    group: Group
    memory: Memory
    crashes: CrashLog
    tick: Callable[[], None]
    report: Report

    def for_training(self, reader: Reader, model: SpeechModel, run: Run) -> Batcher:
        return self._make(reader, model, run, TRAINING, math.inf)

    def for_evaluation(self, reader: Reader, model: SpeechModel, run: Run) -> Batcher:
        """Its share is a whole set, which should take no more memory than an update."""
        return self._make(reader, model, run, VALIDATION, self.cfg.train.batch_seconds)

    def preflight(self, train: Batcher, dev: Batcher) -> None:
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
        self, reader: Reader, model: SpeechModel, run: Run, work: str, most_seconds: float
    ) -> Batcher:
        crashes, tick, report = self.crashes, self.tick, self.report
        if self.group.device.type == "cpu":
            most_seconds = min(most_seconds, CPU_MICRO_BATCH_SECONDS)
        tokens, cost = TokenCounts(reader), Cost(model.utterance_cost)
        if model.token_cost(10.0, 100):
            cost = CostWithTokens(model.utterance_cost, model.token_cost, tokens)
        loader = Loader(
            reader,
            self.workers,
            cost,
            group=self.group,
            crashes=crashes,
            tick=tick,
            report=report,
        )
        return Batcher(
            loader,
            make_probe(model, reader, tokens, run),
            max_seconds=self.cfg.train.micro_batch_seconds or most_seconds,
            wait_seconds=self.cfg.memory.wait_seconds,
            work=work,
            memory=self.memory,
            crashes=crashes,
            tick=tick,
            report=report,
        )
