"""Bounding the time that the ranks take to connect, and naming those that hold it up."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from asr_core.distributed import native, rendezvous
from asr_core.errors import Failed

log = logging.getLogger(__name__)
T = TypeVar("T")
_LOOK_SECONDS = 0.05
_NOTICE_SECONDS = 20.0


class RollCall:
    """While a rank connects, it raises a counter in the store and reads those of the others.

    Like the watchdog it counts its own looks rather than the clock, so a job that is suspended as
    a whole does not run out of time.
    """

    def __init__(self, rank: int, size: int, limit_seconds: float) -> None:
        self._rank, self._size, self._limit = rank, size, limit_seconds
        self._notice_seconds = min(_NOTICE_SECONDS, limit_seconds / 2)
        self._now = self._last_arrival = 0.0
        self._heard: dict[int, float] = {}  # when each rank's counter last moved
        self._is_over = threading.Event()

    def during(self, connect: Callable[[], T]) -> T:
        """Fail if `connect` has not returned within the limit after the last rank's arrival."""
        if native.is_stuck():
            raise Failed(f"Rank {self._rank} is still held by an earlier job. Start it again.")
        calling, connecting = native.Call(self._call), native.Call(connect)
        try:
            next_notice = self._notice_seconds
            while not connecting.ends_within(_LOOK_SECONDS):
                self._now += _LOOK_SECONDS
                if self._now - self._last_arrival > self._limit:
                    raise Failed(self._verdict())
                if self._now > next_notice:
                    next_notice += 3 * self._notice_seconds
                    self._give_notice()
            return connecting.result()
        finally:
            self._is_over.set()
            connecting.give_up_after(0)
            calling.give_up_after(0 if native.is_stuck() else min(self._limit, 5))

    def _call(self) -> None:
        store = rendezvous.connection(self._rank, "roll")
        # An earlier attempt may have left any counts, so only a change shows that a rank is here.
        counts = [store.add(str(rank), 0) for rank in range(self._size)]
        while True:
            for rank, before in enumerate(counts):
                counts[rank] = store.add(str(rank), int(rank == self._rank))
                if counts[rank] != before:
                    if rank not in self._heard:
                        self._last_arrival = self._now
                    self._heard[rank] = self._now
            # The more ranks there are, the less often each one asks.
            if self._is_over.wait(min(max(0.1, 0.02 * self._size), self._notice_seconds / 8)):
                return

    def _awaited(self, silent_seconds: float) -> list[int]:
        """It includes this rank if the store does not answer."""
        since = self._now - silent_seconds
        return [rank for rank in range(self._size) if self._heard.get(rank, since) <= since]

    def _give_notice(self) -> None:
        awaited = self._awaited(self._notice_seconds / 2)
        speaker = next((n for n in range(self._size) if n not in awaited), self._rank)
        if speaker == self._rank:  # as an error, since ranks other than 0 show nothing less
            log.error(f"Rank {self._rank} has waited {self._now:.0f} s for {self._name(awaited)}.")

    def _name(self, awaited: list[int]) -> str:
        if self._rank in awaited:
            if self._rank and rendezvous.is_hosted_by_rank_0():
                return f"rank 0 at {rendezvous.address()}"
            return f"the other ranks' store at {rendezvous.address()}"
        if not awaited:
            return "the connections between the ranks"
        return f"rank{'s' if len(awaited) > 1 else ''} {', '.join(map(str, awaited))}"

    def _verdict(self) -> str:
        awaited = self._awaited(self._notice_seconds)
        if awaited:
            cause = (
                "A rank is frozen, dead or out of reach. If it is only slow to start, raise "
                "distributed.join_seconds."
            )
        else:
            cause = (
                "All of them are alive, so check the network: GLOO_SOCKET_IFNAME and "
                "NCCL_SOCKET_IFNAME choose the interface. Or raise distributed.join_seconds."
            )
        waited = f"Rank {self._rank} has waited {self._limit:g} s at the start"
        return f"{waited} for {self._name(awaited)}. {cause}"
