"""An update of the Zipformer with CTC and ScaledAdam, beside one with icefall's own modules.

The two take turns, each in a process of its own, on the same ready features. icefall's modules come
from your checkout of it. They need k2 only for the Swoosh activations, so ours stand in for those,
and keep the derivative in 8 bits where k2 does.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.layers import Encoding
from asr_core.losses import ctc_loss
from asr_core.models.zipformer.config import SIZES, Architecture, ZipformerConfig
from asr_core.models.zipformer.draws import WARMUP_COUNT
from asr_core.models.zipformer.model import Options, Zipformer
from asr_core.models.zipformer.parts import SWOOSH_L, SWOOSH_R, Swoosh
from asr_core.optim import ScaledAdam
from asr_core.run.memory import set_library_defaults
from asr_core.system.tables import format_table

_TOKENS = 500
_WARM_UP = 2  # updates that are not timed
Build = Callable[[argparse.Namespace], tuple[Any, torch.optim.Optimizer]]


def ours(args: argparse.Namespace) -> tuple[Any, torch.optim.Optimizer]:
    """Return our model and its optimizer. Its step is icefall's batch count."""
    sizes = ZipformerConfig(args.size)
    architecture = Architecture(sizes.stacks(), sizes.front_end_channels, False, True, 0, 0, 1)
    options = Options([], [], dropout=0.1, warmup_steps=WARMUP_COUNT)
    model = Zipformer(architecture, options, 80, _TOKENS).to(args.device)
    return model, ScaledAdam(model.parameters())


def icefall(args: argparse.Namespace) -> tuple[Any, torch.optim.Optimizer]:
    """Return icefall's model and its optimizer."""
    sys.path.insert(0, str(args.icefall / "egs/librispeech/ASR/zipformer"))
    modules: dict[str, Any] = sys.modules
    modules["k2"] = SimpleNamespace(**_as_k2("l", SWOOSH_L), **_as_k2("r", SWOOSH_R))
    modules["icefall"] = SimpleNamespace()
    modules["icefall.utils"] = SimpleNamespace(torch_autocast=partial(torch.autocast, args.device))
    model = _IcefallModel(ZipformerConfig(args.size)).to(args.device)
    return model, __import__("optim").ScaledAdam(model.named_parameters(), clipping_scale=2.0)


def _as_k2(letter: str, swoosh: Swoosh) -> dict[str, Callable[[Tensor], Any]]:
    return {
        f"swoosh_{letter}": lambda x: _EightBitSwoosh.apply(x, swoosh),
        f"swoosh_{letter}_forward": swoosh.value,
        f"swoosh_{letter}_forward_and_deriv": lambda x: (swoosh.value(x), swoosh.derivative(x)),
    }


class _EightBitSwoosh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, swoosh: Swoosh) -> Tensor:
        ctx.save_for_backward(swoosh.derivative(x).mul_(128).to(torch.int8))
        return swoosh.value(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].to(gradient.dtype).mul_(gradient).div_(128), None


class _IcefallModel(nn.Module):
    """icefall's front end and encoder under a CTC head, with the methods that ours has."""

    def __init__(self, sizes: ZipformerConfig) -> None:
        super().__init__()
        stacks = sizes.stacks()
        dropout = __import__("scaling").ScheduledFloat((0.0, 0.3), (20_000.0, 0.1))
        self.front_end = __import__("subsampling").Conv2dSubsampling(
            80, stacks[0].dim, dropout=dropout
        )
        self.encoder = __import__("zipformer").Zipformer2(
            **{key: tuple(values) for key, values in SIZES[sizes.size].items()},
            query_head_dim=sizes.query_head_dim,
            value_head_dim=sizes.value_head_dim,
            pos_head_dim=sizes.pos_head_dim,
            pos_dim=sizes.pos_dim,
            dropout=dropout,
        )
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(max(x.dim for x in stacks), _TOKENS))
        self._scheduled: list[Any] = [x for x in self.modules() if hasattr(x, "batch_count")]

    def set_step(self, step: int) -> None:
        for module in self._scheduled:
            module.batch_count = step

    def adjust_gradients(self) -> None:
        """icefall limits its ranges within the backward pass."""

    def forward(self, features: Tensor, lengths: Tensor) -> Encoding:
        x, lengths = self.front_end(features, lengths.to(features.device))
        padding = torch.arange(x.size(1), device=x.device) >= lengths[:, None]
        x, lengths = self.encoder(x.transpose(0, 1), lengths, padding)
        x = x.transpose(0, 1)
        return Encoding(self.head(x).log_softmax(2), lengths, x)


def serve(build: Build, args: argparse.Namespace, connection: Connection) -> None:
    """Make an update for each step that `connection` gives, and send its seconds and peak MB."""
    set_library_defaults()
    torch.set_num_threads(args.threads)
    model, optimizer = build(args)
    is_gpu = args.device == "cuda"
    while step := connection.recv():
        generator = torch.Generator().manual_seed(step)
        count = round(args.batch_seconds / 12)
        lengths = torch.randint(1150, 1250, (count,), generator=generator)
        features = 3 * torch.randn(count, int(lengths.max()), 80, generator=generator) - 6
        tokens = torch.randint(3, _TOKENS, (count, 50), generator=generator).to(args.device)
        features = features.to(args.device)
        started = time.perf_counter()
        model.set_step(step)
        with torch.autocast(args.device, torch.bfloat16, enabled=is_gpu):
            loss = ctc_loss(model(features, lengths), tokens, torch.full((count,), 50))
        loss.backward()
        model.adjust_gradients()
        optimizer.step()
        optimizer.zero_grad()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        if is_gpu:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() / 2**20
        connection.send((time.perf_counter() - started, peak))


def main() -> None:
    """Run the benchmark, and print its table."""
    parser = argparse.ArgumentParser("python -m benchmarks.zipformer", description=__doc__)
    add = parser.add_argument
    add("icefall", type=Path, help="a checkout of icefall")
    add("--size", choices=SIZES, default="S")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="a GPU computes in bf16")
    add("--threads", type=int, default=1)
    add("--batch-seconds", type=float, default=48.0, help="in utterances of about 12 s")
    add("--updates", type=int, default=12)
    add("--count", type=int, default=20_000, help="icefall's batch count at the first update")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for build in (ours, icefall):
        pipes[build.__name__], child = context.Pipe()
        context.Process(target=serve, args=(build, args, child), daemon=True).start()
        child.close()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
    for number in range(1, 1 + _WARM_UP + args.updates):
        for name in sorted(pipes, reverse=number % 2 == 0):
            pipes[name].send(args.count + number)
            results[name].append(pipes[name].recv())
    rows = []
    for name, measured in results.items():
        pipes[name].send(None)
        seconds = sum(each for each, _ in measured[_WARM_UP:]) / args.updates
        rows.append([name, f"{seconds:.3f}", f"{measured[-1][1]:.0f}"])
    print(format_table(["modules", "s an update", "peak MB"], rows))


if __name__ == "__main__":
    main()
