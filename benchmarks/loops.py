"""The training loops that `training.py` times. Each runs in a process of its own."""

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
from asr_core.data.load.workers import Workers, default_num_workers
from asr_core.distributed.config import DistributedConfig
from asr_core.distributed.group import Group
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

NUM_CLASSES = 500
SMALL_MODEL = {"dim": 256, "heads": 4, "hidden_dim": 1024, "layers": 12, "kernel_size": 31}
SMALL_MODEL |= {"subsampling_channels": 256, "conv_norm": True, "decoder_layers": 0}
_MADAM = {"optim": {"name": "madam"}, "schedule": {"name": "gloam"}}
_SMALL = {"model": SMALL_MODEL, "tokenizer": {"kind": "bpe", "vocab_size": NUM_CLASSES}}
_SMALL |= {"data": {"augment": False, "num_workers": 0}}
_TINY = {"model": {"dim": 32, "heads": 2, "hidden_dim": 64, "layers": 1, "decoder_layers": 1}}
_TINY["model"] |= {"subsampling_channels": 8}
# Each model has the experiment that it starts from, if any, and its changes to that.
MODELS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "small": (None, _SMALL),
    "full": ("conformer", _MADAM),
    "tiny": ("conformer", _MADAM | _TINY | {"tokenizer": {"kind": "bpe", "vocab_size": 100}}),
}
Loop = Iterator[Update]  # each `next` makes an update, and returns it


@dataclass
class Setup:
    """The settings that all loops share. `model` is a key of `MODELS`; `folder` is for scratch."""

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
        """Return the run folder of the loop named `loop`."""
        return self.folder / f"{loop}-{self.batch_seconds:g}"

    def config(self) -> Any:
        """Return the LibriSpeech recipe's config for these settings."""
        name, changes = MODELS[self.model]
        experiment: Any = OmegaConf.load(CONF / "exp" / f"{name}.yaml") if name else {}
        experiment.pop("defaults", None)
        schema = OmegaConf.structured(recipe.Config)
        cfg: Any = OmegaConf.to_object(OmegaConf.merge(schema, experiment, changes))
        cfg.device = self.device
        cfg.precision = self.precision
        cfg.data.corpus_dir = str(self.corpus_dir)
        cfg.data.prepared_dir = str(self.folder)
        cfg.data.train = [self.part]
        cfg.data.dev = [self.part]
        if self.workers is not None:
            cfg.data.num_workers = self.workers
        cfg.distributed.threads = self.threads
        cfg.distributed.timeout_seconds = 3600  # A loop waits while the others take their turns.
        cfg.train.batch_seconds = self.batch_seconds
        cfg.train.max_epochs = 10_000
        cfg.train.micro_batch_seconds = self.micro_batch_seconds
        return cfg

    def data(self) -> TrainingData:
        """Prepare the corpus, or open it if it is prepared."""
        cfg = self.config()
        return recipe.training_data(cfg.data, cfg.text, cfg.tokenizer)


def build_model(cfg: Any, vocab_size: int = 0) -> Any:
    """Build the model of `cfg` with all its classes, even if `vocab_size` pieces are fewer."""
    return recipe.build_model(cfg.model, 80, max(vocab_size, cfg.tokenizer.vocab_size))


def accelerated(setup: Setup) -> Loop:
    """Train `setup` with the real trainer, on the accelerated path."""
    return ours(setup, accelerate=True)


def ours(setup: Setup, *, accelerate: bool = False) -> Loop:
    """Train `setup` with the real trainer and all its guards. `accelerate` chooses the path."""
    cfg = setup.config()
    cfg.train.accelerate = accelerate
    cfg.exp_dir = str(setup.exp_dir("accelerated" if accelerate else "ours"))
    build = partial(build_model, cfg)
    loss = partial(recipe.compute_loss, cfg.loss)
    with start_training(
        cfg, prepare_data=setup.data, build_model=build, compute_loss=loss
    ) as trainer:
        for update in trainer.updates():
            trainer.step(update)
            yield update


def bare(setup: Setup) -> Loop:
    """Train `setup` with our model and optimizer in a bare loop, in the trainer's micro-batches."""
    _apply_allocator_settings(setup)
    with precision.without_cudnn_attention():
        yield from _plain_loop(setup, is_ours=True)


def espnet(setup: Setup) -> Loop:
    """Train `setup` with ESPnet's model in a bare loop."""
    return _plain_loop(setup, is_ours=False)


def espnet_with_our_allocator(setup: Setup) -> Loop:
    """Train `setup` as `espnet` does, with the trainer's allocator settings."""
    _apply_allocator_settings(setup)
    return espnet(setup)


class _Espnet(nn.Module):
    """ESPnet's conformer and decoder in our sizes, with the interface of the recipe's model."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        from espnet2.asr.encoder.conformer_encoder import ConformerEncoder

        model = cfg.model
        classes = cfg.tokenizer.vocab_size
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


def _apply_allocator_settings(setup: Setup) -> None:
    set_library_defaults()
    Memory(torch.device(setup.device, 0), None).apply_cap()


def _plain_loop(setup: Setup, *, is_ours: bool) -> Loop:
    """Train without the trainer, on the batches that it would draw, loaded in the same way."""
    cfg = setup.config()
    data = setup.data()
    group = Group(DistributedConfig(), setup.device)
    device = group.device
    speeds = data.augmentation.speeds
    cost = Cost()
    chosen = precision.for_training(cfg.precision, None, group)
    plan = Plan(data.train, seed=cfg.seed, batch_seconds=setup.batch_seconds, speeds=speeds)
    reader = make_reader(
        cfg, data.train, build_extractor(cfg.features), data.tokenizer, data.augmentation
    )
    count = cfg.data.num_workers
    if count is None:
        count = default_num_workers(device, cgroups.usable_cores(), setup.threads)
    workers = Workers([reader], count, cfg.distributed.timeout_seconds, device)
    workers.follow(reader, (cost.costliest_first(x.items) for x in plan.updates_from(Position())))

    model = (build_model(cfg) if is_ours else _Espnet(cfg)).to(device)
    cfg.optim.lr = 1e-6
    max_seconds = math.inf
    if is_ours:
        default = CPU_MICRO_BATCH_SECONDS if setup.device == "cpu" else math.inf
        max_seconds = setup.micro_batch_seconds or default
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
        for items in cost.micro_batches(share, math.inf, max_seconds):
            batch = loaded.examples.select([loaded.places[x] for x in items]).batch(device, 0)
            with precision.autocast(chosen, device):
                loss = recipe.compute_loss(cfg.loss, model, batch)
            (loss.total / frames).backward()
        nn.utils.clip_grad_norm_(model.parameters(), cfg.train.clip_norm)
        optimizer.step()
        yield update
