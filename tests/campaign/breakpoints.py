"""Inside a job: stop at a given moment and wait for the supervisor, and report each update.

A moment is the n-th call of any function, Python's or native, within one of a phase's target
functions. All of this is patched in from outside, so the product has no hooks for it.
"""

import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import Any

from asr_core.checkpoint import format as layout
from asr_core.drill.patching import around, before
from asr_core.launcher.spawn import spawn_ranks
from asr_core.trainer import start_training

JOURNAL = "asr_core.records.journal:Records.update"
RESCUING = "asr_core.checkpoint.writer:Writer.write_now"
TARGETS = {
    "start-up": [
        "asr_core.launcher.main:_run_under_hydra",
        "asr_core.trainer.start:_claim",
        "asr_core.trainer.start:assemble",
        "asr_core.batching.sets:Batchers.preflight",
    ],
    "preparing": ["asr_core.data:prepare_training"],
    "resuming": [
        "asr_core.trainer.startup.plan:_agree_on_origin",
        "asr_core.trainer.startup.restore:restore_weights",
        "asr_core.trainer.startup.restore:restore_training_state",
        "asr_core.trainer.assemble:open_records",
    ],
    "training": ["asr_core.trainer:Trainer.step"],
    "validation": ["asr_core.trainer:Trainer.validate"],
    "saving": ["asr_core.trainer.saver:Saver.save", "asr_core.checkpoint.store:write_checkpoint"],
    "pruning": ["asr_core.checkpoint.store:Store.prune"],
}
COMPOSING, CLAIMING, ASSEMBLING, PREFLIGHT = TARGETS["start-up"]
FINDING, *_, OPENING = TARGETS["resuming"]
SAVING, WRITING = TARGETS["saving"]
ON_RANK_0 = (COMPOSING, OPENING, WRITING, *TARGETS["pruning"])
# Composing ends where one of these begins, since the other phases lie within them.
_AFTER_COMPOSING = spawn_ranks.__name__, start_training.__name__


@dataclass(frozen=True)
class Moment:
    """The point in a job at which a fault is injected."""

    target: str
    rank: int
    visit: int  # which call of the target, from 1
    call: int  # which function call within it; its end, if it makes fewer


class Breakpoints:
    """The patches for one start of a job.

    Args:
        address: The supervisor's Unix socket.
        moment: Where to stop and wait, if anywhere.
        measures: Report how many calls each target makes. This needs `moment` to be None.
    """

    def __init__(self, address: str, moment: Moment | None, *, measures: bool) -> None:
        self._address = address
        self._moment = moment
        self._measures = measures
        self._visits: Counter[str] = Counter()

    def watches(self, target: str) -> bool:
        """Return whether the calls within `target` are counted."""
        return self._measures or bool(self._moment and self._moment.target == target)

    def install(self) -> None:
        """Patch the watched targets, and the journal, in this process."""
        for target in chain(*TARGETS.values()):
            if self.watches(target):
                around(*resolve(target), partial(self._count_calls, target))
        around(*resolve(JOURNAL), self._report_update)
        around(*resolve(CLAIMING), self._report_start)
        around(*resolve(RESCUING), self._report_rescue)

    def _count_calls(
        self, target: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._visits[target] += 1
        moment = self._moment
        if moment and (moment.rank, moment.visit) != (_rank(), self._visits[target]):
            return function(*args, **kwargs)
        pid = os.getpid()
        calls = 0
        is_over = False

        def stop_counting() -> None:
            nonlocal is_over
            if not is_over:
                is_over = True
                sys.setprofile(None)
                self._send({"breakpoint": target} if moment else {"calls": [target, calls]})

        def on_call(frame: Any, event: str, argument: Any) -> None:
            nonlocal calls
            if os.getpid() != pid:  # This is a loader worker that has been forked meanwhile.
                sys.setprofile(None)
            elif event in ("call", "c_call"):
                calls += 1
                has_left = frame.f_code.co_name in _AFTER_COMPOSING
                if has_left or (moment and calls >= moment.call):
                    stop_counting()

        outer = sys.getprofile()
        sys.setprofile(on_call)
        try:
            result = function(*args, **kwargs)
            stop_counting()
        finally:
            sys.setprofile(outer)
        return result

    def _report_update(
        self, update: Callable[..., Any], records: object, line: dict[str, Any]
    ) -> None:
        if _rank() == 0:  # This comes first, so that the records have no line that was not sent.
            self._send({"update": line})
        update(records, line)

    def _report_start(self, claim: Callable[..., Any], *args: Any) -> Any:
        self._send({"slot": int(os.environ.get("LOCAL_RANK", 0))})
        return claim(*args)

    def _report_rescue(self, write: Callable[..., Any], *args: Any) -> None:
        """Report each of a rescue's tensor files, when the checkpoint is half written."""
        before(layout, "save_file", lambda *_: self._send({"rescuing": True}))
        write(*args)

    def _send(self, message: dict[str, Any]) -> None:
        """Send `message` to the supervisor, and wait until it closes the connection."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(self._address)
            connection.send(json.dumps(message | {"pid": os.getpid()}).encode())
            connection.recv(1)


def resolve(target: str) -> tuple[object, str]:
    """Return the module or class that has the function `target`, and the function's name."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return resolve_name(f"{module}:{owner}"), name


def _rank() -> int:
    return int(os.environ.get("RANK", 0))
