"""The parts of `gpu_check.sh` for the accelerated path."""

import json
import sys

import numpy as np

from asr_core.drill.comparison import compare
from asr_core.drill.jobs import wait_for

import jobs
from gpu_parts import (
    CURVE_POINTS,
    REDONE,
    SAVE_EVERY,
    TOOLS,
    Parts,
    Verdict,
    failure,
    last_line,
    same_run,
)
from jobs import Job

_ON = "train.accelerate=true"
_TRANSDUCER = ("model.joiner_dim=96", "loss.consistency_weight=0.2", "loss.warmup_steps=2")
_SMALL_LOSS = ("--size", "4", "200", "100", "250", "--dim", "128")


class FastParts(Parts):
    def kernels(self, ranks: int) -> Verdict:
        paths = "tests/kernels/test_on_a_gpu.py", "tests/accelerate/test_optimizer.py"
        return self._pytest("kernels", *paths)

    def compile(self, ranks: int) -> Verdict:
        """The full model passes its proof. This fills the cache that the benchmark starts from."""
        options = "--loops", "accelerated", "--warm-up", "1", "--updates", "1"
        if not (verdict := self._benchmark("compile", ranks, *options)).figures:
            return verdict
        seconds = [round(each["start_seconds"]) for each in verdict.figures["results"]]
        finding = f"first updates after {' and '.join(map(str, seconds))} s, with no cache"
        return Verdict(True, finding, {"start_seconds": seconds})

    def fast_curve(self, ranks: int) -> Verdict:
        """The loss falls as on the plain path, through validations and their proofs."""
        job = self._unbroken(ranks)
        plain, ours = (
            np.reshape(each.column("loss"), (CURVE_POINTS, -1)).mean(1)
            for each in (self._curve(ranks, self._half), job)
        )
        gap, proofs = float(abs(ours / plain - 1).max()), len(job.events("proved"))
        held = gap < 0.1 and ours[-1] < 0.9 * ours[0] and proofs > 0
        figures = {"gap": gap, "curves": {f"accelerated {self._half}": ours.tolist()}}
        finding = f"within {gap:.1%} of the plain path, from {ours[0]:.2f} to {ours[-1]:.2f}"
        return Verdict(bool(held and all(job.column("accelerated"))), finding, figures)

    def fast_kill(self, ranks: int) -> Verdict:
        """After kill -9 the run ends as one that was not killed, and was compiled by itself."""
        saves = f"checkpoint.every_steps={SAVE_EVERY}", "checkpoint.background=false"
        job = self._job(f"fast-killed-{ranks}", ranks, *self._fast_learning, *saves)
        process = job.start()
        wait_for(lambda: len(job.column("step")) >= SAVE_EVERY + REDONE, process)
        job.kill()
        if job.start().wait() or not job.events("resume"):
            return failure(job)
        found = compare(job, self._unbroken(ranks))
        same = found.bit_identical
        starts = [each["start_seconds"] for each in job.events("accelerated")]
        finding = "bit-identical" if same else f"DIFFERENT: losses by {found.loss_gap:.0e}"
        finding += f"; ready after {starts[0]:.0f} s, and on resuming after {starts[-1]:.0f}"
        return Verdict(same and all(job.column("accelerated")), finding, {"start_seconds": starts})

    def fast_cap(self, ranks: int) -> Verdict:
        """Real OOMs lead to a smaller shape, and to the plain path's losses and gradients."""
        least, room = self._memory(ranks)
        caps = ["null"] * (ranks - 1) + [f"{least + 1.5 * room:.0f}"]
        cap = f"memory.limit_mb=[{','.join(caps)}]"
        job = self._job(f"fast-cap-{ranks}", ranks, *self._heavy, cap, _ON)
        if job.start().wait():
            return failure(job)
        if not any(each["phase"] == "accelerated" for each in job.events("oom")):
            return Verdict(False, f"the path never ran out of memory: see {job.output}")
        if not all(job.column("accelerated")):
            return Verdict(False, f"no smaller shape fitted: see {job.output}")
        return same_run(job, self._roomy(), most=1e-3)

    def transducer(self, ranks: int) -> Verdict:
        """With two views, the accelerated path and its kernel make the plain path's updates."""
        settings = *self._learning, *_TRANSDUCER, "model.dropout=0", "train.max_steps=3"
        job = self._once(f"transducer-{ranks}", ranks, *settings, _ON)
        return same_run(job, self._once("transducer", 1, *settings), most=5e-3)

    def pruning(self, ranks: int) -> Verdict:
        """The pruned loss meets its goals, and its kernel gives the plain function's value."""
        output, report = (self._folder / f"pruning.{kind}" for kind in ("txt", "json"))
        command = [sys.executable, str(TOOLS / "benchmark_transducer.py"), "--json", str(report)]
        command += ["--device", self._device, *(_SMALL_LOSS if self._device == "cpu" else ())]
        code = jobs.start(command, output).wait()
        if not report.exists():
            return Verdict(False, f"{last_line(output)} See {output}")
        losses = (figures := json.loads(report.read_text()))["losses"]
        gap = abs(losses.get("kernel", losses["pruned"])["loss"] / losses["pruned"]["loss"] - 1)
        times = ", ".join(f"{name} {1000 * x['seconds']:.1f} ms" for name, x in losses.items())
        return Verdict(not code and gap < 1e-3, f"{last_line(output)}; {times}", figures)

    @property
    def _fast_learning(self) -> tuple[str, ...]:
        every = f"train.validate_every_steps={30 if self._device == 'cpu' else 100}"
        return *self._learning, f"precision={self._half}", every, _ON

    def _unbroken(self, ranks: int) -> Job:
        return self._once(f"fast-{ranks}", ranks, *self._fast_learning)
