"""Inside a job: wait for the supervisor at a drawn moment of a phase, and report each update.

A moment is the n-th call of any function, Python's or native, within one of the phase's own. All
is patched in from outside, so the product has no hooks for it.
"""

import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import chain
from pkgutil import resolve_name
from typing import Any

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
        "asr_core.trainer.startup.restore:restore_the_rest",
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
_AFTER_COMPOSING = "spawn_ranks", "start_training"  # in which the other phases lie


@dataclass(frozen=True)
class Moment:
    target: str
    rank: int
    visit: int  # counts the target's calls from 1
    call: int  # if the target makes fewer, its last moment is taken


class Trap:
    """Without a `moment` it may `measure` how many calls each target makes."""

    def __init__(self, address: str, moment: Moment | None, *, measures: bool) -> None:
        self._address, self._moment, self._measures = address, moment, measures
        self._visits: Counter[str] = Counter()

    def watches(self, target: str) -> bool:
        return self._measures or bool(self._moment and self._moment.target == target)

    def set(self) -> None:
        for target in filter(self.watches, chain(*TARGETS.values())):
            _patch(target, self._counting)
        _patch("asr_core.records.journal:Records.update", self._reporting)

    def _counting(self, target: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._visits[target] += 1
            moment, pid, calls, is_over = self._moment, os.getpid(), 0, False
            if moment and (moment.rank, moment.visit) != (_rank(), self._visits[target]):
                return function(*args, **kwargs)

            def end() -> None:
                nonlocal is_over
                if not is_over:
                    is_over = True
                    sys.setprofile(None)
                    self._tell({"sprung": target} if moment else {"calls": [target, calls]})

            def on_call(frame: Any, event: str, argument: Any) -> None:
                nonlocal calls
                if os.getpid() != pid:  # a loader worker that has been forked meanwhile
                    sys.setprofile(None)
                elif event in ("call", "c_call"):
                    calls += 1
                    has_left = frame.f_code.co_name in _AFTER_COMPOSING
                    if has_left or (moment and calls >= moment.call):
                        end()

            outer = sys.getprofile()
            sys.setprofile(on_call)
            try:
                result = function(*args, **kwargs)
                end()
            finally:
                sys.setprofile(outer)
            return result

        return counted

    def _reporting(self, target: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def reported(records: object, line: dict[str, Any]) -> None:
            function(records, line)
            if _rank() == 0:
                self._tell({"update": line})

        return reported

    def _tell(self, message: dict[str, Any]) -> None:
        """Returns when the supervisor hangs up."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(self._address)
            connection.send(json.dumps(message | {"pid": os.getpid()}).encode())
            connection.recv(1)


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _patch(target: str, wrap: Callable[[str, Callable[..., Any]], Callable[..., Any]]) -> None:
    module, _, name = target.partition(":")
    *owners, name = name.split(".")
    owner = resolve_name(f"{module}:{'.'.join(owners)}")
    function = getattr(owner, name)
    setattr(owner, name, wraps(function)(wrap(target, function)))
