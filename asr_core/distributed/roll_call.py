"""A time limit on connecting the ranks, with a message that names the missing ones."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from asr_core.distributed import native, rendezvous
from asr_core.errors import Failed

log = logging.getLogger(__name__)
T = TypeVar("T")
_POLL_SECONDS = 0.05
_NOTICE_SECONDS = 20.0


class JoinFailed(Failed):
    """The failure of the ranks to meet in time."""


class RollCall:
    """A liveness check for the time before the watchdog runs.

    While a rank connects, it increments a counter in the store and reads those of the others. Like
    the watchdog it counts its own polls and not the clock, so a job that is suspended as a whole
    does not time out.
    """

    def __init__(self, rank: int, size: int, limit_seconds: float) -> None:
        self._rank = rank
        self._size = size
        self._limit_seconds = limit_seconds
        self._notice_seconds = min(_NOTICE_SECONDS, limit_seconds / 2)
        self._now = 0.0  # seconds of polling so far
        self._last_arrival = 0.0
        self._last_seen: dict[int, float] = {}  # when each rank's counter last moved
        self._done = threading.Event()

    def run(self, connect: Callable[[], T]) -> T:
        """Return the result of `connect`, or fail if it outlasts the limit.

        The limit counts from the arrival of the latest rank.
        """
        if native.is_stuck():
            raise Failed(f"Rank {self._rank} is still held by an earlier job. Start it again.")
        counting = native.BackgroundCall(self._exchange_counters)
        connecting = native.BackgroundCall(connect)
        try:
            next_notice = self._notice_seconds
            while not connecting.wait(_POLL_SECONDS):
                self._now += _POLL_SECONDS
                if self._now - self._last_arrival > self._limit_seconds:
                    raise JoinFailed(self._describe_timeout())
                if self._now > next_notice:
                    next_notice += 3 * self._notice_seconds
                    self._log_notice()
            return connecting.result()
        finally:
            self._done.set()
            connecting.abandon_after(0)
            counting.abandon_after(0 if native.is_stuck() else min(self._limit_seconds, 5))

    def _exchange_counters(self) -> None:
        store = rendezvous.connect_to_store(self._rank, "roll")
        # An earlier attempt may have left any counts, so only a change shows that a rank is here.
        counts = [store.add(str(rank), 0) for rank in range(self._size)]
        while True:
            for rank, before in enumerate(counts):
                counts[rank] = store.add(str(rank), 1 if rank == self._rank else 0)
                if counts[rank] != before:
                    if rank not in self._last_seen:
                        self._last_arrival = self._now
                    self._last_seen[rank] = self._now
            # The more ranks there are, the less often each one asks.
            pause = min(max(0.1, 0.02 * self._size), self._notice_seconds / 8)
            if self._done.wait(pause):
                return

    def _missing_ranks(self, silent_seconds: float) -> list[int]:
        """Return the ranks that are silent, including this one if the store does not answer."""
        since = self._now - silent_seconds
        return [rank for rank in range(self._size) if self._last_seen.get(rank, since) <= since]

    def _log_notice(self) -> None:
        missing = self._missing_ranks(self._notice_seconds / 2)
        speaker = next((n for n in range(self._size) if n not in missing), self._rank)
        if speaker == self._rank:
            awaited = self._describe(missing)
            # Ranks other than 0 show nothing below the level of an error.
            log.error(f"Rank {self._rank} has waited {self._now:.0f} s for {awaited}.")

    def _describe(self, missing: list[int]) -> str:
        if self._rank in missing:
            if self._rank and rendezvous.is_hosted_by_rank_0():
                return f"rank 0 at {rendezvous.get_address()}"
            return f"the other ranks' store at {rendezvous.get_address()}"
        if not missing:
            return "the connections between the ranks"
        return f"rank{'s' if len(missing) > 1 else ''} {', '.join(map(str, missing))}"

    def _describe_timeout(self) -> str:
        missing = self._missing_ranks(self._notice_seconds)
        if missing:
            cause = (
                "A rank is frozen, dead or out of reach. If it is only slow to start, raise "
                "distributed.join_seconds."
            )
        else:
            cause = (
                "All of them are alive, so check the network: GLOO_SOCKET_IFNAME and "
                "NCCL_SOCKET_IFNAME choose the interface. Or raise distributed.join_seconds."
            )
        waited = f"Rank {self._rank} has waited {self._limit_seconds:g} s at the start"
        return f"{waited} for {self._describe(missing)}. {cause}"
