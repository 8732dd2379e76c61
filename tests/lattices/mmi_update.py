"""One update's LF-MMI loss and gradient, through the trainer's own loader and batcher.

k2 reads its memory limit once, so a test with a limit calls `save_update` in a new process.
"""

from types import SimpleNamespace

import numpy as np
import torch

from asr_core.batching.batcher import Batcher
from asr_core.batching.cost import Cost
from asr_core.batching.share import Loader
from asr_core.data.load.batch import Example
from asr_core.data.load.plan import item_at
from asr_core.lattices.mmi import Mmi, token_bigram
from asr_core.run.crashes import CrashLog
from asr_core.run.memory import Memory

CPU = torch.device("cpu")
UTTERANCES = 12
NUM_BINS = 8
VOCAB_SIZE = 20


class RandomReader:
    """Reads utterances of random features, with a frame every 40 ms."""

    def __init__(self):
        self.manifest = SimpleNamespace(
            milliseconds=2000 + 80 * np.arange(UTTERANCES),
            characters=np.full(UTTERANCES, 10),
            id=str,
        )

    def read(self, item, heartbeat):
        random = np.random.default_rng(item.row)
        features = random.standard_normal((round(25 * item.seconds), NUM_BINS), np.float32)
        return Example(str(item.row), features, random.integers(1, VOCAB_SIZE, 10).tolist())


class Backward:
    """Adds up the loss and the gradient of a linear model over micro-batches."""

    phase = "forward"
    is_full_size = True

    def __init__(self):
        torch.manual_seed(0)
        self.weight = torch.randn(NUM_BINS, VOCAB_SIZE, requires_grad=True)
        self.mmi = Mmi(token_bigram([[1, 2, 3]], VOCAB_SIZE), beam=8, den_scale=0.9)
        self.loss = 0.0
        self.micro_batches = []

    def run(self, items, examples):
        batch = examples.batch(CPU, 1)
        log_probs = (batch.features @ self.weight).log_softmax(-1)
        loss = self.mmi(log_probs, batch.feature_lengths.tolist(), batch.tokens.tolist())
        loss.backward()
        self.loss += loss.item()
        self.micro_batches.append(batch.ids)

    def roll_back(self):
        return False  # k2 fails before the model's backward pass, so there is nothing to undo.


def run_update():
    """Return the loss, the gradient, the ids of each micro-batch, and the reported errors."""
    errors = []

    def report(event, message, **details):
        errors.append((event, details.get("error")))

    def heartbeat():
        pass

    reader = RandomReader()
    group = SimpleNamespace(device=CPU, rank=0, size=1)
    common = {"crashes": CrashLog(heartbeat), "heartbeat": heartbeat, "report": report}
    loader = Loader(reader, None, Cost(), group=group, **common)
    limits = {"max_seconds": 1000, "wait_seconds": 0, "memory": Memory(CPU, None)}
    batcher = Batcher(loader, lambda items: None, work="training", **limits, **common)
    items = [item_at(reader.manifest, row) for row in range(UTTERANCES)]
    work = Backward()
    batcher.run(loader.share(items, "an update"), work)
    return work.loss, work.weight.grad, work.micro_batches, errors


def save_update(path):
    torch.save(run_update(), path)
