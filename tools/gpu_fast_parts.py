"""The parts of `gpu_check.sh` for the accelerated path."""

import json
import sys

from asr_core.drill.comparison import compare
from asr_core.drill.jobs import Job

from gpu_parts import (
    REDONE,
    ROOT,
    SAVE_EVERY,
    Parts,
    Verdict,
    cap_last_rank,
    failed_verdict,
    judge_same_run,
    last_line,
    loss_curve,
)

_ACCELERATE = "train.accelerate=true"
_TRANSDUCER = ("model.joiner_dim=96", "loss.consistency_weight=0.2", "loss.warmup_steps=2")
_SMALL_LOSS = ("--size", "4", "200", "100", "250", "--dim", "128")


class FastParts(Parts):
    """The checks of the accelerated path, beside those of the plain one."""

    def kernels(self, ranks: int) -> Verdict:
        """Run the tests of the Triton kernels and of the replayed optimizer."""
        paths = "tests/kernels/test_on_a_gpu.py", "tests/accelerate/test_optimizer.py"
        return self._pytest("kernels", *paths)

    def compile(self, ranks: int) -> Verdict:
        """Check that the full model passes its proof. This also fills the benchmark's cache."""
        options = "--loops", "accelerated", "--warm-up", "1", "--updates", "1"
        verdict = self._benchmark("compile", ranks, *options)
        if not verdict.figures:
            return verdict
        seconds = [round(each["start_seconds"]) for each in verdict.figures["results"]]
        finding = f"first updates after {' and '.join(map(str, seconds))} s, with no cache"
        return Verdict(True, finding, {"start_seconds": seconds})

    def fast_curve(self, ranks: int) -> Verdict:
        """Check that the loss falls as on the plain path, across validations and their proofs."""
        job = self._unbroken(ranks)
        plain = loss_curve(self._curve(ranks, self._half))
        fast = loss_curve(job)
        gap = float(abs(fast / plain - 1).max())
        proofs = len(job.events("proved"))
        held = gap < 0.1 and fast[-1] < 0.9 * fast[0] and proofs > 0
        figures = {"gap": gap, "curves": {f"accelerated {self._half}": fast.tolist()}}
        finding = f"within {gap:.1%} of the plain path, from {fast[0]:.2f} to {fast[-1]:.2f}"
        return Verdict(bool(held and all(job.column("accelerated"))), finding, figures)

    def fast_kill(self, ranks: int) -> Verdict:
        """Check that a killed run ends exactly as an unbroken one that was compiled separately."""
        saves = f"checkpoint.every_steps={SAVE_EVERY}", "checkpoint.background=false"
        job = self._job(f"fast-killed-{ranks}", ranks, *self._fast_learning, *saves)
        job.run_and_kill(SAVE_EVERY + REDONE)
        if job.run() or not job.events("resume"):
            return failed_verdict(job)
        comparison = compare(job, self._unbroken(ranks))
        same = comparison.bit_identical
        starts = [each["start_seconds"] for each in job.events("accelerated")]
        finding = "bit-identical" if same else f"DIFFERENT: losses by {comparison.loss_gap:.0e}"
        finding += f"; ready after {starts[0]:.0f} s, and on resuming after {starts[-1]:.0f}"
        return Verdict(same and all(job.column("accelerated")), finding, {"start_seconds": starts})

    def fast_cap(self, ranks: int) -> Verdict:
        """Check that real OOMs lead to a smaller shape, with the plain path's gradients."""
        base_mb, headroom_mb = self._measure_memory(ranks)
        cap = cap_last_rank(ranks, base_mb + 1.5 * headroom_mb)
        job = self._job(f"fast-cap-{ranks}", ranks, *self._heavy, cap, _ACCELERATE)
        if job.run():
            return failed_verdict(job)
        if not any(each["phase"] == "accelerated" for each in job.events("oom")):
            return Verdict(False, f"the path never ran out of memory: see {job.output}")
        if not all(job.column("accelerated")):
            return Verdict(False, f"no smaller shape fitted: see {job.output}")
        return judge_same_run(job, self._uncapped(), tolerance=1e-3)

    def transducer(self, ranks: int) -> Verdict:
        """Check that a transducer with two views makes the plain path's updates."""
        settings = *self._learning, *_TRANSDUCER, "model.dropout=0", "train.max_steps=3"
        job = self._run_once(f"transducer-{ranks}", ranks, *settings, _ACCELERATE)
        return judge_same_run(job, self._run_once("transducer", 1, *settings), tolerance=5e-3)

    def pruning(self, ranks: int) -> Verdict:
        """Check the pruned loss's goals, and that its kernel gives the plain function's value."""
        output, report = (self._folder / f"pruning.{kind}" for kind in ("txt", "json"))
        command = [sys.executable, "-m", "benchmarks.transducer", "--json", str(report)]
        command += ["--device", self._device, *(_SMALL_LOSS if self._device == "cpu" else ())]
        code = self.spawner.start(command, output, cwd=ROOT).wait()
        if not report.exists():
            return Verdict(False, f"{last_line(output)} See {output}")
        figures = json.loads(report.read_text())
        losses = figures["losses"]
        gap = abs(losses.get("plain", losses["pruned"])["loss"] / losses["pruned"]["loss"] - 1)
        times = ", ".join(f"{name} {1000 * x['seconds']:.1f} ms" for name, x in losses.items())
        return Verdict(not code and gap < 1e-3, f"{last_line(output)}; {times}", figures)

    @property
    def _fast_learning(self) -> tuple[str, ...]:
        every = f"train.validate_every_steps={30 if self._device == 'cpu' else 100}"
        return *self._learning, f"precision={self._half}", every, _ACCELERATE

    def _unbroken(self, ranks: int) -> Job:
        return self._run_once(f"fast-{ranks}", ranks, *self._fast_learning)
