"""Time and memory of the pruned transducer loss with its joiner, forwards and backwards.

Beside it run the unpruned loss; on a GPU the pruned one without its Triton kernel; and on a CPU
k2's, in the environment that tools/test_k2.sh makes. Each has a process of its own. Exit 1 if a
goal is missed.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_core.kernels import transducer
from asr_core.kernels.transducer import Arcs
from asr_core.losses.pruned import Grid, pruned_loss, select_band, simple_loss
from asr_core.system.tables import format_table

ROOT = Path(__file__).resolve().parent.parent
MAX_MEMORY_RATIO = 0.2
MAX_TIME_RATIO = 1.5
_WIDTH = 5
_LM_SCALE = 0.25


class Losses(nn.Module):
    """Random inputs and a joiner, with a method for each loss.

    The layers are plain torch, since the library's do not load under the old torch that k2 needs.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        torch.manual_seed(0)
        batch, frames, tokens, pieces = args.size
        dim = args.dim
        self.encoded = nn.Parameter(torch.randn(batch, frames, dim))
        self.decoded = nn.Parameter(torch.randn(batch, tokens + 1, dim))
        self.simple = nn.ModuleList(nn.Linear(dim, pieces) for _ in range(2))
        self.inner = nn.ModuleList(nn.Linear(dim, dim) for _ in range(2))
        self.output = nn.Linear(dim, pieces)
        self.tokens = torch.randint(1, pieces, (batch, tokens)).to(args.device)
        self.counts = torch.full((batch,), tokens)
        self.lengths = torch.full((batch,), frames)

    def pruned(self) -> Tensor:
        """Return the simple loss plus the pruned one."""
        grid = self._grid()
        simple, shares = simple_loss(*self._project(self.simple), grid, _LM_SCALE)
        band = select_band(shares, grid, _WIDTH)
        return (simple + pruned_loss(*self._project(self.inner), self._join, band, grid)).sum()

    def unpruned(self) -> Tensor:
        """Return the full RNN-T loss, with the joiner applied at every frame and token."""
        grid = self._grid()
        frames, rows = self._project(self.inner)
        log_probs = self._join(frames[:, None], rows[:, :, None]).log_softmax(3)
        index = torch.stack([grid.tokens, torch.zeros_like(grid.tokens)], 2)[:, :, None]
        arcs = log_probs.gather(3, index.expand(-1, -1, frames.size(1), -1)).unbind(3)
        return -grid.sum_paths(Arcs(*arcs), grid.inside)[0].sum()

    def k2(self) -> Tensor:
        """Return k2's simple loss plus its pruned one."""
        import k2

        zeros = torch.zeros_like(self.counts)
        am, lm = self._project(self.simple)
        boundary = torch.stack([zeros, zeros, self.counts, self.lengths], 1)
        shared = {"symbols": self.tokens, "termination_symbol": 0, "boundary": boundary}
        shared["reduction"] = "sum"
        scales = {"lm_only_scale": _LM_SCALE, "am_only_scale": 0.0}
        simple, shares = k2.rnnt_loss_smoothed(lm, am, return_grad=True, **scales, **shared)
        ranges = k2.get_rnnt_prune_ranges(*shares, boundary, _WIDTH)
        logits = self._join(*k2.do_rnnt_pruning(*self._project(self.inner), ranges))
        return simple + k2.rnnt_loss_pruned(logits, ranges=ranges, **shared)

    def _grid(self) -> Grid:
        return Grid.from_tokens(self.tokens, self.counts, self.lengths, self.encoded.size(1))

    def _project(self, layers: nn.ModuleList) -> tuple[Tensor, Tensor]:
        return layers[0](self.encoded), layers[1](self.decoded)

    def _join(self, frames: Tensor, rows: Tensor) -> Tensor:
        return self.output((frames + rows).tanh_())


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """Return the median time of `args.only` after its first pass, and the rise in peak memory."""

    def peak_mb() -> float:
        if args.device == "cuda":
            return torch.cuda.max_memory_allocated() / 1e6
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    torch.set_num_threads(args.threads)
    losses = Losses(args).to(args.device)
    seconds = []
    if args.only == "plain":
        vars(transducer)["takes_kernels"] = lambda tensor: False
    compute = losses.pruned if args.only == "plain" else getattr(losses, args.only)
    before = peak_mb()
    is_slow = args.only == "unpruned" and args.device == "cpu"
    for _ in range(1 if is_slow else 1 + args.passes):
        started = time.perf_counter()
        losses.zero_grad()
        loss = compute()
        loss.backward()
        value = loss.item()  # This waits for the GPU.
        seconds.append(time.perf_counter() - started)
    figures = {
        "seconds": statistics.median(seconds[1:] or seconds),
        "memory_mb": peak_mb() - before,
    }
    return figures | {"loss": value, "torch": torch.__version__}


def measure_in_subprocess(python: str | Path, name: str) -> dict[str, Any]:
    """Measure the loss `name` in a new process of the interpreter `python`."""
    program = "from benchmarks.transducer import main; main()"
    if python != sys.executable:  # k2's old torch needs stand-ins before the library is imported.
        program = f"import tests.old_torch; {program}"
    command = [os.path.abspath(python), "-c", program, *sys.argv[1:], "--only", name]
    process = subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT)
    if process.returncode:
        sys.exit(f"`{name}` has failed.")
    return json.loads(process.stdout)


def main() -> None:
    """Measure each loss, and print the table and the goals."""
    parser = argparse.ArgumentParser("python -m benchmarks.transducer", description=__doc__)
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
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args)))
        return
    names = ["pruned", "unpruned", *(["plain"] if args.device == "cuda" else [])]
    results = {name: measure_in_subprocess(sys.executable, name) for name in names}
    pruned = results["pruned"]
    goals = {}
    memory_ratio = pruned["memory_mb"] / results["unpruned"]["memory_mb"]
    goals["of the unpruned memory"] = memory_ratio, MAX_MEMORY_RATIO
    if args.device == "cpu" and args.k2_python.exists():
        results["pruned, beside k2"] = measure_in_subprocess(args.k2_python, "pruned")
        results["k2"] = measure_in_subprocess(args.k2_python, "k2")
        slower = max(pruned["seconds"], results["pruned, beside k2"]["seconds"])
        goals["of k2's time"] = slower / results["k2"]["seconds"], MAX_TIME_RATIO
    elif args.device == "cpu":
        print(f"k2 is left out, since {args.k2_python} does not exist.")
    rows = []
    for name, x in results.items():
        cost = [f"{1000 * x['seconds']:.1f}", f"{x['memory_mb']:.0f}"]
        rows.append([name, x["torch"], *cost, f"{x['loss']:.1f}"])
    print(format_table(["loss", "torch", "ms", "MB", "value"], rows))
    print("; ".join(f"{x:.2f} {goal} (at most {limit:g})" for goal, (x, limit) in goals.items()))
    if args.json:
        args.json.write_text(json.dumps({"losses": results, "goals": goals}, indent=2))
    sys.exit(any(x > limit for x, limit in goals.values()))


if __name__ == "__main__":
    main()
