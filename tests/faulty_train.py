"""The LibriSpeech recipe with faults patched in from outside. The product has no hooks for them.

FAULTS is a JSON list. A fault has `at` (a place below) and `do` (an action), and may be limited
by `rank`, `step`, `utterance`, `above` (a batch size), `times`, `once` (a marker file, for once
over all starts), and `after` (a marker file that must exist).
"""

import ctypes
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "recipes" / "librispeech"))

from asr_core.checkpoint import format as layout
from asr_core.checkpoint import writer
from asr_core.data.load.reader import Reader
from asr_core.distributed.group import Group
from asr_core.drill.patching import before
from asr_core.launcher import launch
from asr_core.optim import Madam
from asr_core.trainer import Trainer

import train as recipe

FAULTS = json.loads(os.environ["FAULTS"])
ACTIONS = {
    "oom": lambda: torch.empty(1 << 60, dtype=torch.uint8),  # the allocator's own error
    "memory_error": lambda: bytearray(1 << 60),
    "cuda_oom": lambda: _raise(torch.OutOfMemoryError("CUDA out of memory.")),
    "onednn": lambda: _raise(RuntimeError("could not create a primitive")),
    "bug": lambda: _raise(RuntimeError("a bug in the model")),
    "gpu_fault": lambda: _raise(RuntimeError("CUDA error: uncorrectable ECC error encountered")),
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "pause": lambda: signal.raise_signal(signal.SIGSTOP),  # `kill` may let this thread run on.
    "hang": lambda: time.sleep(1000),
    "slow": lambda: time.sleep(0.05),
    "starve": lambda: _outlast_the_work(),
}
PLACES = ("probe", "validation", "forward", "loss", "backward", "loading", "optimizer", "save")
PLACES += ("snapshot", "loop", "reduction", "stats", "start")
# These actions are carried out by the code of the places that are listed for them.
LOCAL_ACTIONS = {
    "nan": ("backward", "loss", "optimizer"),
    "big": ("backward", "replay"),
    "overflow": ("loss",),
    "freeze": ("forward",),
    "average": ("forward",),
}
LIMITS = {"rank", "step", "utterance", "above", "times", "once", "after"}
for each in FAULTS:
    if each["at"] not in LOCAL_ACTIONS.get(each["do"], PLACES if each["do"] in ACTIONS else ()):
        sys.exit(f"No such fault: {each}")
    if each.keys() - {"at", "do", *LIMITS}:
        sys.exit(f"No such limit: {each}")
current = {"step": 0}


def _raise(error):
    raise error


def _outlast_the_work():
    """Sleep twice as long as the process was awake, so that waiting dominates on any machine."""
    awake = time.monotonic() - current.get("woke", time.monotonic())
    time.sleep(0.05 + min(2 * awake, 2))  # the bound is for the pause before the first update
    current["woke"] = time.monotonic()


def inject(at, ids=()):
    """Carry out the faults that are due; return their actions, for those that are local."""
    due = []
    for fault in FAULTS:
        rank = int(os.environ.get("RANK", 0))
        if (
            fault["at"] == at
            and fault.get("rank", rank) == rank
            and fault.get("step", current["step"]) == current["step"]
            and ("utterance" not in fault or fault["utterance"] in ids)
            and len(ids) > fault.get("above", -1)
            and fault.get("times", 1) > 0
            and not ("once" in fault and Path(fault["once"]).exists())
            and Path(fault.get("after", ".")).exists()
        ):
            if "times" in fault:
                fault["times"] -= 1
            if "once" in fault:
                Path(fault["once"]).touch()
            due.append(fault["do"])
            if fault["do"] in ACTIONS:
                ACTIONS[fault["do"]]()
    return due


def compute_loss(cfg, model, batch, unpatched=recipe.compute_loss, **options):
    original = partial(unpatched, **options)
    if batch.is_probe:
        inject("probe", batch.ids)
        return original(cfg, model, batch)
    current["step"] = batch.step
    if not model.training:
        inject("validation", batch.ids)
        return original(cfg, model, batch)

    def in_backward(gradient):
        due = inject("backward", batch.ids)
        if "nan" in due:
            return gradient * float("nan")
        return gradient * (1e3 if "big" in due else 1)

    def watch(module, inputs, output):
        if output.requires_grad:
            output.register_hook(in_backward)

    due = inject("forward", batch.ids)
    model.blocks[0].requires_grad_("freeze" not in due)
    # On the first block's output, so the later layers have added their gradients by then.
    with model.blocks[0].register_forward_hook(watch):
        loss = original(cfg, model, batch)
    at_loss = inject("loss", batch.ids)
    if "nan" in at_loss:
        loss.total = loss.total * float("nan")
    if "overflow" in at_loss:
        loss.total.register_hook(lambda gradient: gradient * 1e9)
    if "forward" in vars(model) and "big" in inject("replay"):
        loss.total = 2 * loss.total
    if "average" in due:  # a recipe's mistake: a mean where a sum belongs
        loss.total = loss.total / len(batch.ids)
    return loss


def in_madam(optimizer, stack, *rest):
    param = optimizer.param_groups[0]["params"][5]  # by its turn the step is half made
    if any(each is param for each in stack.params) and "nan" in inject("optimizer"):
        param.fill_(float("nan"))


def in_reader(reader, _, item):
    inject("loading", [reader.manifest.id(item.row)])


def in_save(_, path):
    if path.name == layout.OPTIMIZER:
        inject("save")


recipe.compute_loss = compute_loss
before(Reader, "_augment_features", in_reader)
before(Madam, "_update", in_madam)
before(layout, "save_file", in_save)
before(dist, "all_reduce", lambda *_, group=None: None if group else inject("reduction"))
before(Trainer, "_take_stats", lambda *_: inject("stats"))
before(Group, "connect", lambda _: inject("start"))
before(writer, "_snapshot", lambda _: inject("snapshot"))
Trainer.checkpoint_due = property(lambda self: inject("loop") or self._checkpoint_due)

if __name__ == "__main__":
    launch(recipe.train, recipe.Config)
