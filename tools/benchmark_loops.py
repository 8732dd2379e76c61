"""The training loops that `benchmark.py` times. Each runs in a process of its own."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor, nn
from torch.nn import functional as F

from asr_core.batching.cost import Cost
from asr_core.batching.sets import CPU_MICRO_BATCH_SECONDS, make_reader
from asr_core.data import TrainingData
from asr_core.data.load.loading import load
from asr_core.data.load.plan import Plan, Position, Update
from asr_core.data.load.workers import Workers, default_count
from asr_core.distributed.group import DistributedConfig, Group
from asr_core.features.extractor import build_extractor
from asr_core.layers import Encoding
from asr_core.optim import precision
from asr_core.optim.build import build_optimizer
from asr_core.run.memory import Memory, set_library_defaults
from asr_core.system import cgroups
from asr_core.system.resources import CONF, RECIPES
from asr_core.tokenizer import SOS_EOS
from asr_core.trainer import start_training

sys.path.insert(0, str(RECIPES / "librispeech"))
recipe: Any = __import__("train")

CLASSES = 500
MODEL = {"dim": 256, "heads": 4, "hidden_dim": 1024, "layers": 12, "kernel_size": 31}
MODEL |= {"subsampling_channels": 256, "conv_norm": True, "decoder_layers": 0}
_MADAM = {"optim": {"name": "madam"}, "schedule": {"name": "gloam"}}
_SMALL = {"model": MODEL, "tokenizer": {"kind": "bpe", "vocab_size": CLASSES}}
_SMALL |= {"data": {"augment": False, "num_workers": 0}}
_TINY = {"model": {"dim": 32, "heads": 2, "hidden_dim": 64, "layers": 1, "decoder_layers": 1}}
_TINY["model"] |= {"subsampling_channels": 8}
# The experiment that each starts from, if any, and what goes over that.
MODELS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "small": (None, _SMALL),
    "full": ("conformer", _MADAM),
    "tiny": ("conformer", _MADAM | _TINY | {"tokenizer": {"kind": "bpe", "vocab_size": 100}}),
}
Loop = Iterator[Update]  # each `next` makes an update, and returns it


@dataclass
class Setup:
    model: str
    corpus_dir: Path
    part: str
    device: str
    precision: str
    threads: int
    workers: int | None
    batch_seconds: float
    micro_batch_seconds: float | None
    folder: Path

    def exp_dir(self, loop: str) -> Path:
        return self.folder / f"{loop}-{self.batch_seconds:g}"

    def config(self) -> Any:
        name, changes = MODELS[self.model]
        experiment: Any = OmegaConf.load(CONF / "exp" / f"{name}.yaml") if name else {}
        experiment.pop("defaults", None)
        schema = OmegaConf.structured(recipe.Config)
        cfg: Any = OmegaConf.to_object(OmegaConf.merge(schema, experiment, changes))
        cfg.device, cfg.precision = self.device, self.precision
        cfg.data.corpus_dir, cfg.data.prepared_dir = str(self.corpus_dir), str(self.folder)
        cfg.data.train = cfg.data.dev = [self.part]
        if self.workers is not None:
            cfg.data.num_workers = self.workers
        cfg.distributed.threads = self.threads
        cfg.distributed.timeout_seconds = 3600  # it has to wait while the other loops have a turn
        cfg.train.batch_seconds, cfg.train.max_epochs = self.batch_seconds, 10_000
        cfg.train.micro_batch_seconds = self.micro_batch_seconds
        return cfg

    def data(self) -> TrainingData:
        cfg = self.config()
        return recipe.training_data(cfg.data, cfg.text, cfg.tokenizer)


def our_model(cfg: Any, vocab_size: int = 0) -> Any:
    """With all its classes, even if the text is too little to give as many pieces."""
    return recipe.build_model(cfg.model, 80, max(vocab_size, cfg.tokenizer.vocab_size))


def accelerated(setup: Setup) -> Loop:
    return ours(setup, accelerate=True)


def ours(setup: Setup, *, accelerate: bool = False) -> Loop:
    """The real trainer, with all its guards."""
    cfg = setup.config()
    cfg.train.accelerate = accelerate
    cfg.exp_dir = str(setup.exp_dir("accelerated" if accelerate else "ours"))
    build, loss = partial(our_model, cfg), partial(recipe.compute_loss, cfg.loss)
    with start_training(
        cfg, prepare_data=setup.data, build_model=build, compute_loss=loss
    ) as trainer:
        for update in trainer.updates():
            trainer.step(update)
            yield update


def bare(setup: Setup) -> Loop:
    """Our model and optimizer in a plain loop, in the micro-batches that the trainer takes."""
    _take_our_allocator_settings(setup)
    with precision.without_cudnn_attention():
        yield from _plain_loop(setup, is_ours=True)


def espnet(setup: Setup) -> Loop:
    return _plain_loop(setup, is_ours=False)


def espnet_with_our_allocator(setup: Setup) -> Loop:
    _take_our_allocator_settings(setup)
    return espnet(setup)


class _Espnet(nn.Module):
    """Its conformer and its decoder, in our sizes, as the recipe's loss calls them."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        from espnet2.asr.encoder.conformer_encoder import ConformerEncoder

        model, classes = cfg.model, cfg.tokenizer.vocab_size
        shared = {"attention_heads": model.heads, "linear_units": model.hidden_dim}
        shared |= {"dropout_rate": model.dropout, "positional_dropout_rate": model.dropout}
        self.encoder = ConformerEncoder(
            80,
            output_size=model.dim,
            num_blocks=model.layers,
            cnn_module_kernel=model.kernel_size,
            attention_dropout_rate=0.0,
            macaron_style=True,
            rel_pos_type="latest",
            **shared,
        )
        self.output = nn.Sequential(nn.Dropout(model.dropout), nn.Linear(model.dim, classes))
        if model.decoder_layers:
            from espnet2.asr.decoder.transformer_decoder import TransformerDecoder

            layers = model.decoder_layers
            self.transformer = TransformerDecoder(classes, model.dim, num_blocks=layers, **shared)
            self.decoder = self._decode

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        hidden, frames, _ = self.encoder(features, lengths.to(features.device))
        return Encoding(self.output(hidden).log_softmax(-1), frames.cpu(), hidden)

    def _decode(self, tokens: Tensor, encoding: Encoding) -> Tensor:
        inputs = F.pad(tokens, (1, 0), value=SOS_EOS)
        lengths = torch.full((len(inputs),), inputs.size(1))
        return self.transformer(encoding.hidden, encoding.lengths, inputs, lengths)[0]


def _take_our_allocator_settings(setup: Setup) -> None:
    set_library_defaults()
    Memory(torch.device(setup.device, 0), None).apply_cap()


def _plain_loop(setup: Setup, *, is_ours: bool) -> Loop:
    """On the batches that the trainer draws, loaded in the same way."""
    cfg, data, group = setup.config(), setup.data(), Group(DistributedConfig(), setup.device)
    device, speeds, cost = group.device, data.augmentation.speeds, Cost()
    chosen = precision.for_training(cfg.precision, None, group)
    plan = Plan(data.train, seed=cfg.seed, batch_seconds=setup.batch_seconds, speeds=speeds)
    reader = make_reader(
        cfg, data.train, build_extractor(cfg.features), data.tokenizer, data.augmentation
    )
    if (count := cfg.data.num_workers) is None:
        count = default_count(device, cgroups.usable_cores(), setup.threads)
    workers = Workers([reader], count, cfg.distributed.timeout_seconds, device)
    workers.follow(reader, (cost.costliest_first(x.items) for x in plan.updates_from(Position())))

    model = (our_model(cfg) if is_ours else _Espnet(cfg)).to(device)
    cfg.optim.lr, most_seconds = 1e-6, math.inf
    if is_ours:
        default = CPU_MICRO_BATCH_SECONDS if setup.device == "cpu" else math.inf
        most_seconds = setup.micro_batch_seconds or default
        optimizer = build_optimizer(model, cfg.optim)
    else:
        optimizer = torch.optim.Adam(model.parameters(), cfg.optim.lr)

    for update in plan.updates_from(Position()):
        share = cost.costliest_first(update.items)
        frames = 25 * sum(x.seconds for x in update.items)
        loaded = workers.take(lambda: None) or load(reader, share, lambda: None)
        if loaded.unusable or not loaded.examples:
            sys.exit(f"The corpus has bad audio: {next(iter(loaded.unusable.values()))[1]}")
        optimizer.zero_grad()
        for items in cost.micro_batches(share, math.inf, most_seconds):
            batch = loaded.examples.select([loaded.places[x] for x in items]).batch(device, 0)
            with precision.autocast(chosen, device):
                loss = recipe.compute_loss(cfg.loss, model, batch)
            (loss.total / frames).backward()
        nn.utils.clip_grad_norm_(model.parameters(), cfg.train.clip_norm)
        optimizer.step()
        yield update
