"""The training loops that `benchmark.py` times. Each runs in a process of its own."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.data import TrainingData
from asr_core.data.batch import collate
from asr_core.data.plan import Plan, Position, Update
from asr_core.layers import Encoding
from asr_core.losses import ctc_loss
from asr_core.memory.allocator import Memory, set_library_defaults
from asr_core.memory.cost import costliest_first, first_micro_batch
from asr_core.resources import RECIPES
from asr_core.trainer import start_training
from asr_core.trainer.assemble import make_reader
from asr_core.trainer.ladder import CPU_MICRO_BATCH_SECONDS

sys.path.insert(0, str(RECIPES / "librispeech"))
recipe: Any = __import__("train")

CLASSES = 500
MODEL = {"dim": 256, "heads": 4, "hidden_dim": 1024, "layers": 12, "kernel_size": 31}
MODEL |= {"subsampling_channels": 256, "conv_norm": True, "decoder_layers": 0}
Loop = Iterator[Update]  # each `next` makes an update, and returns it


@dataclass
class Setup:
    corpus_dir: Path
    part: str
    device: str
    threads: int
    batch_seconds: float
    micro_batch_seconds: float | None
    folder: Path

    def config(self) -> Any:
        parts = {"train": [self.part], "dev": [self.part], "augment": False, "num_workers": 0}
        data = recipe.DataConfig(str(self.corpus_dir), str(self.folder / "prepared"), **parts)
        cfg = recipe.Config(data=data, model=recipe.ModelConfig(**MODEL), device=self.device)
        cfg.exp_dir, cfg.distributed.threads = str(self.folder / "exp"), self.threads
        cfg.tokenizer.kind, cfg.tokenizer.vocab_size = "bpe", CLASSES
        cfg.train.batch_seconds, cfg.train.max_epochs = self.batch_seconds, 10_000
        cfg.train.micro_batch_seconds = self.micro_batch_seconds
        return cfg

    def data(self) -> TrainingData:
        cfg = self.config()
        return recipe.training_data(cfg.data, cfg.text, cfg.tokenizer)


def our_model(vocab_size: int = CLASSES) -> Any:
    return recipe.build_model(recipe.ModelConfig(**MODEL), 80, max(vocab_size, CLASSES))


def ours(setup: Setup) -> Loop:
    """The real trainer, with all its guards."""
    cfg = setup.config()
    loss = partial(recipe.compute_loss, cfg.loss)
    with start_training(
        cfg, prepare_data=setup.data, build_model=our_model, compute_loss=loss
    ) as trainer:
        for update in trainer.updates():
            trainer.step(update)
            yield update


def bare(setup: Setup) -> Loop:
    """Our model and optimizer in a plain loop, in the micro-batches that the trainer takes."""
    default = CPU_MICRO_BATCH_SECONDS if setup.device == "cpu" else math.inf
    _take_our_allocator_settings(setup)
    return _plain_loop(
        setup,
        our_model(),
        partial(torch.optim.Adam, fused=True),
        setup.micro_batch_seconds or default,
    )


def espnet(setup: Setup) -> Loop:
    return _plain_loop(setup, _Espnet(), torch.optim.Adam, math.inf)


def espnet_with_our_allocator(setup: Setup) -> Loop:
    _take_our_allocator_settings(setup)
    return espnet(setup)


class _Espnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        from espnet2.asr.encoder.conformer_encoder import ConformerEncoder

        self.encoder = ConformerEncoder(
            80,
            output_size=MODEL["dim"],
            attention_heads=MODEL["heads"],
            linear_units=MODEL["hidden_dim"],
            num_blocks=MODEL["layers"],
            cnn_module_kernel=MODEL["kernel_size"],
            dropout_rate=0.1,
            positional_dropout_rate=0.1,
            attention_dropout_rate=0.0,
            macaron_style=True,
            rel_pos_type="latest",
        )
        self.output = nn.Sequential(nn.Dropout(0.1), nn.Linear(MODEL["dim"], CLASSES))

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        hidden, frames, _ = self.encoder(features, lengths.to(features.device))
        return Encoding(self.output(hidden).log_softmax(-1), frames.cpu(), hidden)


def _take_our_allocator_settings(setup: Setup) -> None:
    set_library_defaults()
    Memory(torch.device(setup.device, 0), None).apply_cap()


def _plain_loop(
    setup: Setup, model: nn.Module, make_optimizer: Callable[..., Any], micro_batch_seconds: float
) -> Loop:
    """On the batches that the trainer draws, read in the same way."""
    cfg, data, device = setup.config(), setup.data(), torch.device(setup.device)
    optimizer = make_optimizer(model.to(device).parameters(), lr=1e-6)
    plan = Plan(data.train, seed=cfg.seed, batch_seconds=setup.batch_seconds, speeds=[1.0])
    reader = make_reader(cfg, data.train, data.tokenizer, data.augmentation)

    for update in plan.updates_from(Position()):
        pending, frames = costliest_first(update.items), 25 * sum(x.seconds for x in update.items)
        optimizer.zero_grad()
        while items := first_micro_batch(pending, math.inf, micro_batch_seconds):
            examples: Any = [reader.read(item, lambda: None) for item in items]
            batch, pending = collate(examples, device, 0), pending[len(items) :]
            encoding = model(batch.features, batch.feature_lengths)
            (ctc_loss(encoding, batch.tokens, batch.token_lengths) / frames).backward()
        nn.utils.clip_grad_norm_(model.parameters(), cfg.train.clip_norm)
        optimizer.step()
        yield update
