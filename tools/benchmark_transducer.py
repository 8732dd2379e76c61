"""Time and memory of the pruned transducer loss with its joiner, forwards and backwards.

Beside it run the unpruned loss; on a GPU the Triton kernel; and on a CPU k2's pruned loss, in the
environment that tools/test_k2.sh makes. Each has a process of its own. Exit 1 if a goal is missed.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.kernels.transducer import Arcs, accelerated
from asr_core.losses.pruned import Grid, band_of, pruned_loss, simple_loss
from asr_core.system.tables import format_table

ROOT = Path(__file__).resolve().parent.parent
MOST_OF_UNPRUNED_MEMORY, MOST_OF_K2S_TIME = 0.2, 1.5
_WIDTH, _LM_SCALE = 5, 0.25


class Losses(nn.Module):
    """Each method is one contestant. The layers are bare, as ours do not load beside k2's torch."""

    def __init__(self, given: argparse.Namespace) -> None:
        super().__init__()
        torch.manual_seed(0)
        (batch, frames, tokens, pieces), dim = given.size, given.dim
        self.encoded = nn.Parameter(torch.randn(batch, frames, dim))
        self.decoded = nn.Parameter(torch.randn(batch, tokens + 1, dim))
        self.cheap = nn.ModuleList(nn.Linear(dim, pieces) for _ in range(2))
        self.inner = nn.ModuleList(nn.Linear(dim, dim) for _ in range(2))
        self.output = nn.Linear(dim, pieces)
        self.tokens = torch.randint(1, pieces, (batch, tokens)).to(given.device)
        self.counts, self.lengths = torch.full((batch,), tokens), torch.full((batch,), frames)

    def pruned(self) -> Tensor:
        grid = self._grid()
        simple, shares = simple_loss(*self._through(self.cheap), grid, _LM_SCALE)
        band = band_of(shares, grid, _WIDTH)
        return (simple + pruned_loss(*self._through(self.inner), self._join, band, grid)).sum()

    def unpruned(self) -> Tensor:
        grid, (frames, rows) = self._grid(), self._through(self.inner)
        log_probs = self._join(frames[:, None], rows[:, :, None]).log_softmax(3)
        index = torch.stack([grid.tokens, torch.zeros_like(grid.tokens)], 2)[:, :, None]
        arcs = log_probs.gather(3, index.expand(-1, -1, frames.size(1), -1)).unbind(3)
        return -grid.sum_paths(Arcs(*arcs), grid.inside)[0].sum()

    def k2(self) -> Tensor:
        import k2

        zeros, (am, lm) = torch.zeros_like(self.counts), self._through(self.cheap)
        boundary = torch.stack([zeros, zeros, self.counts, self.lengths], 1)
        known = {"symbols": self.tokens, "termination_symbol": 0, "boundary": boundary}
        known["reduction"] = "sum"
        scales = {"lm_only_scale": _LM_SCALE, "am_only_scale": 0.0}
        simple, shares = k2.rnnt_loss_smoothed(lm, am, return_grad=True, **scales, **known)
        ranges = k2.get_rnnt_prune_ranges(*shares, boundary, _WIDTH)
        logits = self._join(*k2.do_rnnt_pruning(*self._through(self.inner), ranges))
        return simple + k2.rnnt_loss_pruned(logits, ranges=ranges, **known)

    def _grid(self) -> Grid:
        return Grid.of(self.tokens, self.counts, self.lengths, self.encoded.size(1))

    def _through(self, layers: nn.ModuleList) -> tuple[Tensor, Tensor]:
        return layers[0](self.encoded), layers[1](self.decoded)

    def _join(self, frames: Tensor, rows: Tensor) -> Tensor:
        return self.output((frames + rows).tanh_())


def measure(given: argparse.Namespace) -> dict[str, Any]:
    """The median time of the passes after the first, and the rise of the peak memory."""

    def peak_mb() -> float:
        if given.device == "cuda":
            return torch.cuda.max_memory_allocated() / 1e6
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    torch.set_num_threads(given.threads)
    losses, seconds, is_kernel = Losses(given).to(given.device), [], given.only == "kernel"
    compute, before = losses.pruned if is_kernel else getattr(losses, given.only), peak_mb()
    is_slow = given.only == "unpruned" and given.device == "cpu"
    for _ in range(1 if is_slow else 1 + given.passes):
        started = time.perf_counter()
        losses.zero_grad()
        with accelerated() if is_kernel else nullcontext():
            (loss := compute()).backward()
        value = loss.item()  # this waits for a GPU
        seconds.append(time.perf_counter() - started)
    found = {"seconds": statistics.median(seconds[1:] or seconds), "memory_mb": peak_mb() - before}
    return found | {"loss": value, "torch": torch.__version__}


def measure_apart(python: str | Path, name: str) -> dict[str, Any]:
    command = [python, __file__, *sys.argv[1:], "--only", name]
    found = subprocess.run(
        command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    return json.loads(found.stdout) if not found.returncode else sys.exit(f"`{name}` has failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    sizes = ("BATCH", "FRAMES", "TOKENS", "PIECES")
    add("--size", type=int, nargs=4, metavar=sizes, default=[30, 400, 100, 500])
    add("--dim", type=int, default=512, help="of the encoder, the decoder and the joiner")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=int, default=1)
    add("--passes", type=int, default=5)
    add("--k2-python", type=Path, default=ROOT / ".venv-k2/bin/python")
    add("--json", type=Path, help="write the figures there too")
    add("--only", help=argparse.SUPPRESS)
    if (given := parser.parse_args()).only:
        print(json.dumps(measure(given)))
        return
    names = ["pruned", "unpruned", *(["kernel"] if given.device == "cuda" else [])]
    results = {name: measure_apart(sys.executable, name) for name in names}
    ours, goals = results["pruned"], {}
    goals["of the unpruned memory"] = (
        ours["memory_mb"] / results["unpruned"]["memory_mb"],
        MOST_OF_UNPRUNED_MEMORY,
    )
    if given.device == "cpu" and given.k2_python.exists():
        results["pruned, beside k2"] = measure_apart(given.k2_python, "pruned")
        results["k2"] = measure_apart(given.k2_python, "k2")
        slower = max(ours["seconds"], results["pruned, beside k2"]["seconds"])
        goals["of k2's time"] = slower / results["k2"]["seconds"], MOST_OF_K2S_TIME
    elif given.device == "cpu":
        print(f"k2 is left out, since {given.k2_python} does not exist.")
    rows = (
        [
            name,
            x["torch"],
            f"{1000 * x['seconds']:.1f}",
            f"{x['memory_mb']:.0f}",
            f"{x['loss']:.1f}",
        ]
        for name, x in results.items()
    )
    print(format_table(["loss", "torch", "ms", "MB", "value"], rows))
    print("; ".join(f"{x:.2f} {goal} (at most {most:g})" for goal, (x, most) in goals.items()))
    if given.json:
        given.json.write_text(json.dumps({"losses": results, "goals": goals}, indent=2))
    sys.exit(any(x > most for x, most in goals.values()))


if __name__ == "__main__":
    main()
