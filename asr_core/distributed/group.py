"""The ranks of a job, and the few collectives that they use."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from asr_core.distributed import native, rendezvous
from asr_core.distributed.devices import select_device
from asr_core.distributed.members import Member, require_one_job
from asr_core.distributed.roll_call import RollCall
from asr_core.errors import BY_STATUS, Ended, Failed, Stopped, require_positive
from asr_core.system import cgroups
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)
T = TypeVar("T")
_REDUCE_ELEMENTS = 1 << 24
_MAX_THREADS = 16
_CLOSE_SECONDS = 10.0
_SLOW_TIMEOUT_FACTOR = 10


@dataclass
class DistributedConfig:
    """Training on several GPUs. A rank is one training process, with one GPU.

    Attributes:
        nproc (ranks): How many ranks to start on this machine. Leave it out under torchrun, or with
            several tasks of srun.
        threads (threads for each rank): torch's CPU threads. With `null` it is `OMP_NUM_THREADS` if
            that is set; else 1 beside a GPU, and on a CPU the rank's cores, up to 16.
        timeout_seconds (seconds): How long a rank or a loader worker may show no sign of life
            before it counts as hung.
        join_seconds (seconds): How long the ranks wait for each other at the start, from the latest
            arrival. It also bounds their wait for rank 0 to lock `exp_dir`, or to verify the
            checkpoint to decode. With `null` it is `distributed.timeout_seconds`.
        shard_optimizer: Whether to divide the optimizer's state among the ranks, as ZeRO's first
            stage does.
    """

    nproc: int = 1
    threads: int | None = None
    timeout_seconds: float = 300.0
    join_seconds: float | None = None
    shard_optimizer: bool = False

    def __post_init__(self) -> None:
        require_positive("distributed", self, "nproc", "threads", "timeout_seconds", "join_seconds")


class PeerLost(Failed):
    """The loss of contact with another rank, which has reported the cause itself if it could."""


def current_rank() -> int:
    """Return the rank of this process, or 0 if it runs alone."""
    return int(os.environ["RANK"]) if rendezvous.is_rank() else 0


def _summarise_error(error: RuntimeError) -> str:
    """Return the error on one line, with NCCL's cause but without torch's C++ stack."""
    return " ".join(str(error).partition("\nException raised from")[0].split())


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Return a contiguous view of a dense tensor, such as a channels-last weight."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


class Group:
    """The process group of the job, which may be this process alone.

    On GPUs, gradients go over NCCL. Decisions always go over gloo, so a full GPU cannot block them.
    """

    def __init__(self, config: DistributedConfig, device: str) -> None:
        environment = os.environ if rendezvous.is_rank() else {}
        self.rank = current_rank()
        self.size = int(environment.get("WORLD_SIZE", 1))
        self.local_size = int(environment.get("LOCAL_WORLD_SIZE", 1))
        local_rank = int(environment.get("LOCAL_RANK", 0))
        self._machine = int(environment.get("GROUP_RANK", self.rank - local_rank))
        self.device = select_device(device, local_rank, self.local_size)
        self.is_waiting = False  # While this is set, the watchdog expects no progress.
        self.timeout_factor = 1  # The watchdog multiplies its timeout by this.
        self.in_collective_since: float | None = None
        self.collective_seconds = 0.0  # the total time spent in collectives
        self.cores = 1  # this rank's share of the machine's cores, set by `connect`
        self._config = config
        self._control_group: Any = None
        self._gather_has_deadline = False

    @property
    def is_main(self) -> bool:
        """True on rank 0."""
        return self.rank == 0

    def connect(self) -> None:
        """Connect to the other ranks, within `distributed.join_seconds`.

        A stop signal interrupts the wait. Each rank then takes its share of the machine's cores.
        """
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.size > 1:
            rendezvous.require_address()
            try:
                self._with_roll_call(self._join)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise Stopped(
                    f"Rank {self.rank} ran out of memory while connecting to the others. Is "
                    f"another process using its {self.device}? {_summarise_error(error)}"
                ) from error
        with self.with_join_timeout():
            self._share_cores()

    @contextmanager
    def with_join_timeout(self) -> Iterator[None]:
        """Give each `gather` in the block the time limit of `connect`.

        This is for short work before the watchdog has started.
        """
        before = self._gather_has_deadline
        self._gather_has_deadline = True
        try:
            yield
        finally:
            self._gather_has_deadline = before

    def _with_roll_call(self, work: Callable[[], object]) -> None:
        limit = self._config.join_seconds or self._config.timeout_seconds
        RollCall(self.rank, self.size, limit).run(work)

    def _join(self) -> None:
        member = Member.describe_self(self._machine, self.device)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if backend == "nccl":
            torch.cuda.set_device(self.device)  # Each thread has its own current device.
        # This is long on purpose: a slow rank is no fault, and the watchdog finds a frozen one.
        timeout = rendezvous.TORCH_TIMEOUT
        with self._collective():
            store = rendezvous.open_fresh_store(self.rank, self.size)
            members = rendezvous.exchange(store, self.rank, self.size, asdict(member))
            require_one_job([Member(**each) for each in members])
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            if backend == "nccl":
                self._control_group = dist.new_group(backend="gloo", timeout=timeout)
        # The communicators allocate on first use, and that must come before memory is probed.
        self.sum_(torch.zeros(1 << 18, device=self.device))

    def _share_cores(self) -> None:
        everyone = self.gather((self._machine, os.sched_getaffinity(0)))
        affinities = [cores for machine, cores in everyone if machine == self._machine]
        self.cores = cgroups.usable_cores(affinities)
        if self._config.threads or "OMP_NUM_THREADS" not in os.environ:
            # Beside a GPU more threads would gain nothing, and fight the loader workers for cores.
            default = min(_MAX_THREADS, self.cores) if self.device.type == "cpu" else 1
            torch.set_num_threads(self._config.threads or default)

    def close(self, *, has_failed: bool = False) -> None:
        """Destroy the process group, but only wait for that for a limited time.

        NCCL waits for ever for a rank that is in a collective. If the job `has_failed`, the limit
        is well below the time after which the others would take this rank for frozen.
        """
        if dist.is_initialized() and not native.is_stuck():
            limit = self._config.timeout_seconds
            leaving = native.BackgroundCall(self._destroy)
            leaving.abandon_after(min(_CLOSE_SECONDS, limit / 4) if has_failed else limit)

    def _destroy(self) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            dist.destroy_process_group()
        except RuntimeError as error:  # This must not hide the real reason why the job ends.
            cause = _summarise_error(error)
            log.warning(f"Rank {self.rank} could not close its connections: {cause}")

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            gather = partial(dist.all_gather_object, values, value, group=self._control_group)
            with self._collective():
                if self._gather_has_deadline:
                    self._with_roll_call(gather)
                else:
                    gather()
        return values

    def sum_(self, flat: Tensor) -> None:
        """Sum the one-dimensional tensor `flat` over all ranks, in place."""
        if self.size > 1:
            with self._collective():
                for piece in flat.split(_REDUCE_ELEMENTS):
                    dist.all_reduce(piece)
                if flat.is_cuda:  # NCCL has only queued it, and the wait belongs here.
                    torch.cuda.current_stream(flat.device).synchronize()

    def broadcast_(self, tensors: Sequence[Tensor], sources: Sequence[int]) -> None:
        """Overwrite each of `tensors` with its values on the matching rank of `sources`."""
        with self._collective():
            transfers = [
                dist.broadcast(_in_memory_order(tensor), source, async_op=True)
                for tensor, source in zip(tensors, sources, strict=True)
            ]
            for transfer in transfers:
                transfer.wait()
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()

    def run_and_gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on each rank, and return all results on all ranks.

        If it raises an `Ended` on any rank, that is raised on all of them.
        """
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

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Run `work` as `run_and_gather` does, but return only this rank's result."""
        results: list[T] = []
        self.run_and_gather(lambda: results.append(work()))
        return results[0]

    def run_on_all_untimed(self, work: Callable[[], T]) -> T:
        """Run `work` as `run_on_all` does, with no limit on its time."""
        return self.run_on_all(self.untimed()(work))

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Suspend the watchdog's timeout, for start-up work that may take any time."""
        before = self.is_waiting
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = before

    @contextmanager
    def with_long_timeout(self) -> Iterator[None]:
        """Extend the watchdog's timeout tenfold, for slow but finite work such as compiling."""
        before = self.timeout_factor
        self.timeout_factor = _SLOW_TIMEOUT_FACTOR
        try:
            yield
        finally:
            self.timeout_factor = before

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its small result or raise its `Ended` on all ranks."""
        return cast(T, self.run_and_gather(lambda: work() if self.is_main else None)[0])

    @contextmanager
    def _collective(self) -> Iterator[None]:
        started = time.perf_counter()
        self.in_collective_since = started
        self.is_waiting = True
        try:
            yield
        except RuntimeError as error:
            log.error(f"On rank {self.rank}, in a collective: {error}", extra={"on_screen": False})
            if is_out_of_memory(error):  # One rank cannot retry alone, so this ends the job.
                raise
            cause = _summarise_error(error)
            raise PeerLost(f"Rank {self.rank} has lost contact with another: {cause}") from error
        finally:
            self.is_waiting = False
            self.in_collective_since = None
            self.collective_seconds += time.perf_counter() - started
