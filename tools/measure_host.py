"""The trainer's own work on a rank's main thread, with a model that costs nothing.

The features are stored, and a loader worker reads them. The figure is the thread's processor time
for a whole turn of the recipe's loop, so it leaves out any wait for the worker.
"""

import argparse
import cProfile
import itertools
import pstats
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from asr_core import data
from asr_core.layers import Encoding, SpeechModel
from asr_core.losses import Loss
from asr_core.trainer import RunConfig, start_training

import made_up

_STORED, _UTTERANCES, _WARM_UP = 200, 12_000, 5


class Free(SpeechModel):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(vocab_size))

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths // 4

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        frames = self.output_lengths(lengths)
        scores = self.bias.expand(len(frames), int(frames.max()), -1)
        return Encoding(scores, frames, scores)


def compute_loss(model: Free, batch: data.Batch) -> Loss:
    return Loss(model.bias.sum(), int(batch.feature_lengths.sum()) // 4)


def stored_utterances(folder: Path) -> list[data.Utterance]:
    frames = (100 * made_up.realistic_seconds(_STORED)).astype(int)
    for number, count in enumerate(frames):
        np.save(folder / f"{number}.npy", np.ones((count, 80), np.float32))
    utterances = []
    for number, text in enumerate(made_up.texts(np.resize(frames, _UTTERANCES) / 100)):
        key, count = f"{number % _STORED}.npy", int(frames[number % _STORED])
        record = {"type": "fbank", "num_frames": count, "num_features": 80, "frame_shift": 0.01}
        record |= {"sampling_rate": made_up.RATE, "start": 0, "duration": count / 100}
        record |= {"storage_type": "numpy_files", "storage_path": str(folder), "storage_key": key}
        utterances.append(data.Utterance(str(number), folder / key, text, features=record))
    return utterances


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-seconds", type=float, default=1400)
    parser.add_argument("--micro-batch-seconds", type=float, help="a GPU would take one pass")
    parser.add_argument("--updates", type=int, default=50)
    parser.add_argument("--profile", action="store_true", help="which slows the thread")
    given = parser.parse_args()
    profile, times = cProfile.Profile(time.thread_time), list[float]()
    with tempfile.TemporaryDirectory() as folder:
        cfg = RunConfig(exp_dir=f"{folder}/exp", device="cpu")
        cfg.data.prepared_dir, cfg.data.num_workers, cfg.distributed.threads = folder, 1, 1
        cfg.tokenizer.kind, cfg.tokenizer.vocab_size = "bpe", 5000
        cfg.train.batch_seconds, cfg.train.max_epochs = given.batch_seconds, 1000
        cfg.train.micro_batch_seconds = given.micro_batch_seconds
        train = stored_utterances(Path(folder))
        prepared = data.prepare_training(
            cfg.data, cfg.tokenizer, train=train, dev=train[:1], augmentation=data.Augmentation()
        )
        with start_training(
            cfg, prepare_data=lambda: prepared, build_model=Free, compute_loss=compute_loss
        ) as trainer:
            for update in itertools.islice(trainer.updates(), _WARM_UP + given.updates):
                trainer.step(update)
                times.append(time.thread_time())
                if given.profile and len(times) == _WARM_UP:
                    profile.enable()
            profile.disable()
    each = 1000 * np.diff(times[_WARM_UP - 1 :])
    print(f"{each.mean():.1f} ms an update; the median is {statistics.median(each):.1f} ms")
    if given.profile:
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(40)


if __name__ == "__main__":
    main()
