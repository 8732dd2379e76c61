"""The ranks of a job, and the few collectives that they use."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from asr_core import cgroups
from asr_core.distributed import rendezvous
from asr_core.errors import BY_STATUS, Ended, Failed, Refused, require_positive
from asr_core.oom import is_out_of_memory

T = TypeVar("T")
_REDUCE_ELEMENTS = 1 << 24
_MOST_THREADS = 16


@dataclass
class DistributedConfig:
    nproc: int = 1
    threads: int | None = None
    timeout_seconds: float = 300.0

    def __post_init__(self) -> None:
        require_positive("distributed", self, "nproc", "threads", "timeout_seconds")


class PeerLost(Failed):
    """Another rank has gone. If it could, it has said why."""


def current_rank() -> int:
    return int(os.environ["RANK"]) if rendezvous.is_rank() else 0


def select_device(name: str, local_rank: int, local_size: int) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) < local_size:
        raise Refused(
            f"device={name} needs a GPU for each of the {local_size} ranks on this machine, and "
            f"torch {torch.__version__} sees {count}. Use fewer ranks, or set device=cpu."
        )
    return torch.device("cuda", local_rank)


class Group:
    """All ranks of the job, which may be just this process.

    Gradients go over NCCL on GPUs. Decisions always go over gloo, so a full GPU cannot block them.
    """

    def __init__(self, config: DistributedConfig, device: str) -> None:
        environment = os.environ if rendezvous.is_rank() else {}
        self.rank = current_rank()
        self.size = int(environment.get("WORLD_SIZE", 1))
        self.local_size = int(environment.get("LOCAL_WORLD_SIZE", 1))
        self._local_rank = int(environment.get("LOCAL_RANK", 0))
        self.device = select_device(device, self._local_rank, self.local_size)
        self.is_waiting = False
        self.collective_seconds = 0.0  # so far
        self.cores = 1  # this rank's part of its machine's, once it is connected
        self._threads = config.threads
        self._control: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.size > 1:
            self._join()
        self._share_cores()

    def _join(self) -> None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        # Patient on purpose: a slow rank is no fault, and the watchdog finds a frozen one.
        timeout = rendezvous.PATIENCE
        with self._collective():
            store = rendezvous.fresh_store(self.rank, self.size)
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            if backend == "nccl":
                self._control = dist.new_group(backend="gloo", timeout=timeout)
        # The communicators allocate on first use, and that must come before memory is probed.
        self.sum_(torch.zeros(1 << 18, device=self.device))

    def _share_cores(self) -> None:
        machine = self.rank - self._local_rank  # the ranks of a machine are numbered in a row
        everyone = self.gather((machine, os.sched_getaffinity(0)))
        self.cores = cgroups.usable_cores([cores for at, cores in everyone if at == machine])
        if self._threads or "OMP_NUM_THREADS" not in os.environ:
            # Beside a GPU more threads would gain nothing, and fight the loader workers for cores.
            default = min(_MOST_THREADS, self.cores) if self.device.type == "cpu" else 1
            torch.set_num_threads(self._threads or default)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._collective():
                dist.all_gather_object(values, value, group=self._control)
        return values

    def sum_(self, flat: Tensor) -> None:
        """Sum over the ranks, in place."""
        if self.size > 1:
            with self._collective():
                for piece in flat.split(_REDUCE_ELEMENTS):
                    dist.all_reduce(piece)
                if flat.is_cuda:  # NCCL has only queued it, and the wait belongs here
                    torch.cuda.current_stream(flat.device).synchronize()

    def gather_from(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of local `work`. If it ends the run on any rank, it does on all."""
        result: Any = None
        ending = None
        try:
            result = work()
        except Ended as error:
            ending = (error.status, str(error))
        results, endings = zip(*self.gather((result, ending)), strict=True)
        for status, message in filter(None, endings):
            raise BY_STATUS[status](message)
        return list(results)

    def together(self, work: Callable[[], T]) -> T:
        """As `gather_from`, but each rank keeps its result to itself."""
        mine: list[T] = []
        self.gather_from(lambda: mine.append(work()))
        return mine[0]

    def together_untimed(self, work: Callable[[], T]) -> T:
        return self.together(self.untimed()(work))

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Around start-up work that gives no signs of life and may take any time."""
        before, self.is_waiting = self.is_waiting, True
        try:
            yield
        finally:
            self.is_waiting = before

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give all ranks its small result or its ending."""
        return cast(T, self.gather_from(lambda: work() if self.is_main else None)[0])

    @contextmanager
    def _collective(self) -> Iterator[None]:
        self.is_waiting, started = True, time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            raise PeerLost(f"Rank {self.rank} has lost contact with another: {cause}") from error
        finally:
            self.is_waiting = False
            self.collective_seconds += time.perf_counter() - started
