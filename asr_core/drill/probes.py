"""Probes in each rank, which record the inputs and outputs of each update and inject faults.

They are patched in from outside, since the trainer has no hooks for them.
"""

import faulthandler
import os
import resource
import signal
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_core.batching.batcher import Batcher
from asr_core.batching.sets import Batchers
from asr_core.checkpoint import format as layout
from asr_core.config import RunConfig
from asr_core.data.cuts import Cut
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Update
from asr_core.data.load.workers import Workers
from asr_core.data.manifest import Manifest
from asr_core.data.prepare.preparation import TrainingData
from asr_core.distributed.group import Group, current_rank
from asr_core.drill import determinism, diagnosis
from asr_core.drill.jobs import limit_memory
from asr_core.drill.options import DEV_UTTERANCES, UPDATES, ProbeOptions
from asr_core.drill.patching import after, around
from asr_core.drill.probe_log import ProbeLog, real_tensors, sketch
from asr_core.errors import Refused, Stopped
from asr_core.evaluation.validation import ValidationStep
from asr_core.layers import packing
from asr_core.optim.optimization import Optimization
from asr_core.records import status
from asr_core.run.incidents import Incidents
from asr_core.run.memory import MB, Memory
from asr_core.trainer import start
from asr_core.trainer.backward import Accumulation, Backward
from asr_core.trainer.extra_state import ExtraState
from asr_core.trainer.trainer import Trainer
from asr_core.trainer.transaction import Transaction

# Each fault is injected in this update, or at its first chance after it. A checkpoint exists then.
_FAULT_UPDATES = {"update": 4, "save": 3, "validation": 3, "stop": 4}
_FROZEN_UPDATES = 2
_installed: list["_Probes"] = []


def install(options: ProbeOptions) -> None:
    """Patch the probes into this process, with these `options`."""
    if not _installed:  # A forked rank has them already.
        _installed.append(_Probes(options))
        faulthandler.enable(all_threads=False)  # This locates a crash in native code.


def run_rank(options: ProbeOptions, function: Callable[[RunConfig], Any], cfg: RunConfig) -> Any:
    """Install the probes with `options` in a new rank, and return `function(cfg)`."""
    install(options)
    return function(cfg)


class _SubsampledManifest(Manifest):
    """A few utterances, evenly spread over a set."""

    def __init__(self, full: Manifest) -> None:
        super().__init__(full.folder)
        self._full = full
        self._rows = np.linspace(0, len(full) - 1, DEV_UTTERANCES, dtype=int)
        self.milliseconds = self.milliseconds[self._rows]
        self.characters = self.characters[self._rows]

    def entry(self, index: int) -> Cut:
        return self._full.entry(int(self._rows[index]))


class _Probes:
    """The wrappers around the trainer's functions, each named after the one that it wraps."""

    # These are picked up while the trainer is assembled.
    _group: Group
    _memory: Memory
    _passes: Backward
    _extra: ExtraState
    _workers: Workers

    def __init__(self, options: ProbeOptions) -> None:
        self._options = options
        self._log = ProbeLog(Path(options.exp_dir))
        self._first_step = 0
        self._step = 0
        self._fault = options.fault
        self._record: dict[str, Any] = {}
        self._cap = ExitStack()
        self._used_mb = 0.0
        if options.deterministic:
            # Short of memory, oneDNN may run a kernel that it has failed to build.
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        after(Backward, "__init__", lambda passes, _: setattr(self, "_passes", passes))
        after(ExtraState, "__init__", lambda extra, _: setattr(self, "_extra", extra))
        after(Workers, "__init__", lambda workers, _: setattr(self, "_workers", workers))
        around(status, "claim", self._claim)
        around(start, "assemble", self._assemble)
        after(Batchers, "for_training", self._before_preflight)
        around(Trainer, "updates", self._updates)
        around(Transaction, "prepare", self._prepare)
        around(Accumulation, "alignable", self._alignable)
        around(Accumulation, "add", self._add)
        around(Backward, "backward", self._backward)
        around(Optimization, "step", self._optimizer_step)
        around(Incidents, "report", self._report)
        after(ValidationStep, "__call__", lambda *_: self._inject_fault("validation"))
        around(layout, "save_file", self._save_file)

    def _claim(self, claim: Callable[..., Any], exp_dir: Path, *rest: Any) -> Any:
        if exp_dir != Path(self._options.exp_dir):
            raise Refused(
                f"The script trains in {exp_dir}, whatever its settings say, so a drill would "
                "write there. Start it with `launch`, and leave cfg.exp_dir as that gives it."
            )
        return claim(exp_dir, *rest)

    def _assemble(
        self,
        assemble: Callable[..., Any],
        cfg: RunConfig,
        recipe: Any,
        prepare_data: Callable[[], TrainingData],
        *args: Any,
        **parts: Any,
    ) -> Any:
        self._group = parts["group"]
        self._memory = parts["memory"]
        self._first_step = (cfg.train.max_steps or UPDATES) - UPDATES

        def with_small_dev_set() -> TrainingData:
            data = prepare_data()
            if len(data.dev) <= DEV_UTTERANCES:
                return data
            return replace(data, dev=_SubsampledManifest(data.dev))

        assembly = assemble(cfg, recipe, with_small_dev_set, *args, **parts)
        self._step = assembly.state.progress.step
        self._write(
            "start",
            device=self._group.device.type,
            gpus=torch.cuda.device_count(),
            precision=cfg.precision,
            ranks=self._group.size,
            workers=self._workers.count,
            is_capped=self._memory.capacity_mb is not None,
        )
        return assembly

    def _before_preflight(self, _: Batchers, batcher: Batcher) -> None:
        passes = self._passes
        last_step = self._first_step + UPDATES
        unfreeze_step = self._first_step + _FROZEN_UPDATES
        if passes.model.freeze_updates > unfreeze_step:  # The drill would see only the head train.
            passes.model.freeze_updates = unfreeze_step
        if not self._options.deterministic:
            return
        pair = diagnosis.pick_short_pair(batcher.loader, passes.model)
        others = [x for x in self._extra.objects.values() if isinstance(x, nn.Module)]
        determinism.disable_randomness(passes, others, pair, last_step)
        if self._options.diagnose:
            findings = diagnosis.diagnose(passes, pair, last_step)
            self._write("examination", **findings._asdict())
            raise Stopped("The examination is over.")

    def _updates(self, updates: Callable[..., Iterator[Update]], trainer: Trainer) -> Any:
        """Also validate and save when that is due, for a loop that has a schedule of its own."""
        for update in updates(trainer):
            yield update
            if trainer.validation_due:
                trainer.validate()
            if trainer.checkpoint_due:
                self._write("saved_for_the_loop")
                trainer.save()

    def _prepare(self, prepare: Callable[..., Any], transaction: Transaction) -> Any:
        self._step = transaction._step
        self._inject_fault("stop")
        self._record = {"features": {}, "outputs": {}, "growth_mb": 0.0}
        if self._options.deterministic:
            self._memory.release()
            self._used_mb = self._memory.used_mb()
        with self._cap:
            is_warm = self._step > self._first_step + 1  # Libraries load in the first update.
            if self._options.headroom_mb is not None and is_warm and self._is_last_rank:
                self._lower_memory_cap(self._used_mb + self._options.headroom_mb)
            return prepare(transaction)

    def _lower_memory_cap(self, limit_mb: float) -> None:
        """Lower the cap for this update, as if another process took memory after the preflight."""
        device = self._memory.device
        limit = min(limit_mb, self._memory.capacity_mb or limit_mb)
        if device.type == "cuda":
            self._cap.callback(self._memory.apply_cap)
            total = torch.cuda.get_device_properties(device).total_memory / MB
            torch.cuda.set_per_process_memory_fraction(limit / total, device)
        else:
            # The callback is registered first, since even that may fail under the cap.
            previous = resource.getrlimit(resource.RLIMIT_DATA)
            self._cap.callback(resource.setrlimit, resource.RLIMIT_DATA, previous)
            limit_memory(os.getpid(), int(limit * MB))

    def _report(
        self,
        report: Callable[..., None],
        incidents: Incidents,
        event: str,
        *args: Any,
        **details: Any,
    ) -> None:
        if event == "memory_wait":  # Not even one utterance fits, so lift the cap.
            self._cap.close()
        report(incidents, event, *args, **details)

    def _alignable(
        self,
        alignable: Callable[..., Any],
        accumulation: Accumulation,
        items: Any,
        examples: Examples,
    ) -> Any:
        """Record the checksums of the features, which pass here from any loader, on both paths."""
        features = examples.features
        for place, name in enumerate(examples.ids):
            rows = features.rows.narrow(0, features.starts[place], features.lengths[place])
            checksum = zlib.crc32(rows.cpu().contiguous().numpy().data)
            if examples.deferred is not None:  # The rows are samples, not yet augmented.
                checksum = zlib.crc32(examples.deferred[place].tobytes(), checksum)
                name = f"the samples of {name}"
            self._record["features"][name] = checksum
        return alignable(accumulation, items, examples)

    def _add(
        self, add: Callable[..., None], accumulation: Accumulation, examples: Examples, *rest: Any
    ) -> None:
        def record_output(model: nn.Module, inputs: Any, output: Any) -> None:
            # Only the first call counts, since the loss may make the inputs of later ones.
            key = " ".join(examples.ids)
            is_recording = packing.current() is not None
            if key not in self._record["outputs"] and not is_recording:
                self._record["outputs"][key] = sketch(real_tensors(output))

        with ExitStack() as stack:
            # A deterministic run has other micro-batches than its reference, and measures memory.
            if not self._options.deterministic:
                stack.enter_context(self._passes.model.register_forward_hook(record_output))
            add(accumulation, examples, *rest)
        self._inject_fault("update")

    def _backward(self, backward: Callable[..., None], *args: Any) -> None:
        if self._record and self._options.deterministic:
            growth = self._memory.used_mb() - self._used_mb
            self._record["growth_mb"] = max(self._record["growth_mb"], growth)
        backward(*args)

    def _optimizer_step(
        self, step: Callable[..., Any], optimization: Optimization, factor: float, *rest: Any
    ) -> Any:
        """Record the update. Every optimizer gets the reduced gradient here."""
        weights: list[Tensor] = list(self._passes.model.parameters())
        record = self._record | {"gradient": factor * sketch([optimization.gradients.flat])}
        if self._options.deterministic:
            with determinism.frozen_weights(weights):
                metrics = step(optimization, factor, *rest)
        else:
            states = [each.state_dict() for each in self._extra.objects.values()]
            record |= {"weights": sketch(weights), "state": sketch(real_tensors(states))}
            metrics = step(optimization, factor, *rest)
            record["move"] = sketch(weights) - record["weights"]
        self._write("update", **record)
        return metrics

    def _save_file(self, save_file: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        save_file(*args, **kwargs)
        self._inject_fault("save")

    def _inject_fault(self, place: str) -> None:
        is_due = self._fault == place and self._step - self._first_step >= _FAULT_UPDATES[place]
        if not (is_due and current_rank() == 0):
            return
        self._fault = None
        self._write("fault")
        if place != "stop":
            os.killpg(os.getpgrp(), signal.SIGKILL)
        os.kill(os.getpgrp(), signal.SIGTERM)
        if self._group.size > 1:
            time.sleep(1)  # The launcher needs time to pass the signal on.

    @property
    def _is_last_rank(self) -> bool:
        return self._group.rank == self._group.size - 1

    def _write(self, kind: str, **details: Any) -> None:
        self._log.write(current_rank(), kind, self._step, **details)
