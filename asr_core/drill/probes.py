"""Probes in each rank: they note what goes into each update and what comes out, and trip faults.

They are patched in from outside, as the trainer has no hooks for them.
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
from asr_core.drill import examination, steadying
from asr_core.drill.notes import Notes, numbers_in, sketch
from asr_core.drill.orders import DEV_UTTERANCES, UPDATES, Orders
from asr_core.drill.patching import after, around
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

# The first update in or after which each fault strikes. By then there is a checkpoint.
_STRIKES_FROM = {"update": 4, "save": 3, "validation": 3, "stop": 4}
_FROZEN_UPDATES = 2
_installed: list["_Probes"] = []


def install(orders: Orders) -> None:
    if not _installed:  # a rank that was forked has them already
        _installed.append(_Probes(orders))
        faulthandler.enable(all_threads=False)  # so that a crash in native code has a place


def as_rank(orders: Orders, function: Callable[[RunConfig], Any], cfg: RunConfig) -> Any:
    install(orders)
    return function(cfg)


class _Sample(Manifest):
    """Utterances from all over a set."""

    def __init__(self, whole: Manifest) -> None:
        super().__init__(whole.folder)
        self._whole, self._rows = whole, np.linspace(0, len(whole) - 1, DEV_UTTERANCES, dtype=int)
        self.milliseconds = self.milliseconds[self._rows]
        self.characters = self.characters[self._rows]

    def entry(self, index: int) -> Cut:
        return self._whole.entry(int(self._rows[index]))


class _Probes:
    # These are picked up while the trainer is assembled.
    _group: Group
    _memory: Memory
    _passes: Backward
    _extra: ExtraState
    _workers: Workers

    def __init__(self, orders: Orders) -> None:
        self._orders, self._notes = orders, Notes(Path(orders.exp_dir))
        self._first_step, self._step, self._fault = 0, 0, orders.fault
        self._note: dict[str, Any] = {}
        self._cap, self._used_mb = ExitStack(), 0.0
        if orders.steady:  # short of memory, oneDNN may run a kernel that it has failed to make
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        for name, kind in (("_passes", Backward), ("_extra", ExtraState), ("_workers", Workers)):
            after(kind, "__init__", lambda made, _, name=name: setattr(self, name, made))  # type: ignore[misc]
        around(status, "claim", self._claim)
        around(start, "assemble", self._assemble)
        after(Batchers, "for_training", self._before_the_preflight)
        around(Trainer, "updates", self._updates)
        around(Transaction, "prepare", self._prepare)
        around(Accumulation, "alignable", self._alignable)
        around(Accumulation, "add", self._add)
        around(Backward, "backward", self._backward)
        around(Optimization, "step", self._optimizer_step)
        around(Incidents, "report", self._report)
        after(ValidationStep, "__call__", lambda *_: self._strike("validation"))
        around(layout, "save_file", self._save_file)

    def _claim(self, claim: Callable[..., Any], exp_dir: Path, *rest: Any) -> Any:
        if exp_dir != Path(self._orders.exp_dir):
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
        self._group, self._memory = parts["group"], parts["memory"]
        self._first_step = (cfg.train.max_steps or UPDATES) - UPDATES

        def with_a_small_dev_set() -> TrainingData:
            data = prepare_data()
            return replace(data, dev=_Sample(data.dev)) if len(data.dev) > DEV_UTTERANCES else data

        trainer, state, milestones = assemble(cfg, recipe, with_a_small_dev_set, *args, **parts)
        self._step = state.progress.step
        self._write(
            "start",
            device=self._group.device.type,
            gpus=torch.cuda.device_count(),
            precision=cfg.precision,
            ranks=self._group.size,
            workers=self._workers.count,
            is_capped=self._memory.capacity_mb is not None,
        )
        return trainer, state, milestones

    def _before_the_preflight(self, _: Batchers, batcher: Batcher) -> None:
        passes, last_step = self._passes, self._first_step + UPDATES
        if passes.model.freeze_updates > (thaw := self._first_step + _FROZEN_UPDATES):
            passes.model.freeze_updates = thaw  # or the drill would see a head alone
        if not self._orders.steady:
            return
        pair = examination.short_pair(batcher.loader, passes.model)
        others = [x for x in self._extra.objects.values() if isinstance(x, nn.Module)]
        steadying.steady(passes, others, pair, last_step)
        if self._orders.examine:
            found = examination.examine(passes, pair, last_step)
            self._write("examination", **found._asdict())
            raise Stopped("The examination is over.")

    def _updates(self, updates: Callable[..., Iterator[Update]], trainer: Trainer) -> Any:
        """A loop with a rhythm of its own gets the drill's validations and saves too."""
        for update in updates(trainer):
            yield update
            if trainer.validation_due:
                trainer.validate()
            if trainer.checkpoint_due:
                self._write("saved_for_the_loop")
                trainer.save()

    def _prepare(self, prepare: Callable[..., Any], transaction: Transaction) -> Any:
        self._step = transaction._step
        self._strike("stop")
        self._note = {"features": {}, "outputs": {}, "growth_mb": 0.0}
        if self._orders.steady:
            self._memory.release()
            self._used_mb = self._memory.used_mb()
        with self._cap:
            is_warm = self._step > self._first_step + 1  # libraries load in the first update
            if self._orders.room_mb is not None and is_warm and self._is_last_rank:
                self._lower_the_cap(self._used_mb + self._orders.room_mb)
            return prepare(transaction)

    def _lower_the_cap(self, limit_mb: float) -> None:
        """As when another process takes the memory, after the preflight has found room."""
        device, limit = self._memory.device, min(limit_mb, self._memory.capacity_mb or limit_mb)
        if device.type == "cuda":
            self._cap.callback(self._memory.apply_cap)
            total = torch.cuda.get_device_properties(device).total_memory / MB
            torch.cuda.set_per_process_memory_fraction(limit / total, device)
        else:
            before = resource.getrlimit(resource.RLIMIT_DATA)
            self._cap.callback(resource.setrlimit, resource.RLIMIT_DATA, before)
            resource.setrlimit(resource.RLIMIT_DATA, (int(limit * MB), before[1]))

    def _report(
        self, report: Callable[..., None], incidents: Incidents, event: str, *args: Any, **more: Any
    ) -> None:
        if event == "memory_wait":  # not even one utterance fits, so the shortage may end
            self._cap.close()
        report(incidents, event, *args, **more)

    def _alignable(
        self, alignable: Callable[..., Any], work: Accumulation, items: Any, examples: Examples
    ) -> Any:
        """Both paths pass here with what the reader has made, in this process or in a worker."""
        features = examples.features
        for place, name in enumerate(examples.ids):
            rows = features.rows.narrow(0, features.starts[place], features.lengths[place])
            checksum = zlib.crc32(rows.cpu().contiguous().numpy().data)
            if examples.left_to_do is not None:  # samples, and the draws for their augmentation
                checksum = zlib.crc32(examples.left_to_do[place].tobytes(), checksum)
                name = f"the samples of {name}"
            self._note["features"][name] = checksum
        return alignable(work, items, examples)

    def _add(
        self, add: Callable[..., None], work: Accumulation, examples: Examples, *rest: Any
    ) -> None:
        def note(model: nn.Module, inputs: Any, output: Any) -> None:
            """Only the first call: the loss may make the inputs of any others."""
            key, is_recording = " ".join(examples.ids), packing.current() is not None
            if key not in self._note["outputs"] and not is_recording:
                self._note["outputs"][key] = sketch(numbers_in(output))

        with ExitStack() as stack:
            if not self._orders.steady:  # there the micro-batches differ, and memory is measured
                stack.enter_context(self._passes.model.register_forward_hook(note))
            add(work, examples, *rest)
        self._strike("update")

    def _backward(self, backward: Callable[..., None], *args: Any) -> None:
        if self._note and self._orders.steady:
            growth = self._memory.used_mb() - self._used_mb
            self._note["growth_mb"] = max(self._note["growth_mb"], growth)
        backward(*args)

    def _optimizer_step(
        self, step: Callable[..., Any], optimization: Optimization, factor: float, *rest: Any
    ) -> Any:
        """Any optimizer is given the reduced gradient here."""
        weights: list[Tensor] = list(self._passes.model.parameters())
        note = self._note | {"gradient": factor * sketch([optimization.gradients.flat])}
        if self._orders.steady:
            with steadying.held_still(weights):
                metrics = step(optimization, factor, *rest)
        else:
            states = [each.state_dict() for each in self._extra.objects.values()]
            note |= {"weights": sketch(weights), "state": sketch(numbers_in(states))}
            metrics = step(optimization, factor, *rest)
            note["move"] = sketch(weights) - note["weights"]
        self._write("update", **note)
        return metrics

    def _save_file(self, save_file: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        save_file(*args, **kwargs)
        self._strike("save")

    def _strike(self, place: str) -> None:
        is_due = self._fault == place and self._step - self._first_step >= _STRIKES_FROM[place]
        if not (is_due and current_rank() == 0):
            return
        self._fault = None
        self._write("fault")
        if place != "stop":
            os.killpg(os.getpgrp(), signal.SIGKILL)
        os.kill(os.getpgrp(), signal.SIGTERM)
        if self._group.size > 1:
            time.sleep(1)  # for the launcher to pass it on

    @property
    def _is_last_rank(self) -> bool:
        return self._group.rank == self._group.size - 1

    def _write(self, kind: str, **details: Any) -> None:
        self._notes.write(current_rank(), kind, self._step, **details)
