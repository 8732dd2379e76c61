"""The ranks of a job, and the few collectives that they use."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from asr_core.distributed import native, rendezvous
from asr_core.distributed.buckets import Buckets
from asr_core.distributed.config import DistributedConfig
from asr_core.distributed.devices import is_device_fault, select_device
from asr_core.distributed.loss import PeerLost, RankLoss
from asr_core.distributed.members import Member, find_processes, require_one_job
from asr_core.distributed.roll_call import RollCall
from asr_core.errors import BY_STATUS, Ended, Stopped
from asr_core.system import cgroups
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)
T = TypeVar("T")
_REDUCE_ELEMENTS = 1 << 24
_MAX_THREADS = 16
_CLOSE_SECONDS = 10.0
_POLL_SECONDS = 0.0005
SLOW_TIMEOUT_FACTOR = 10


def current_rank() -> int:
    """Return the rank of this process, or 0 if it runs alone."""
    return int(os.environ["RANK"]) if rendezvous.is_rank() else 0


def _summarise_error(error: RuntimeError) -> str:
    """Return the error on one line, with NCCL's cause but without torch's C++ stack."""
    return " ".join(str(error).partition("\nException raised from")[0].split())


def _set_nccl_variables() -> None:
    # NCCL would connect each algorithm at its first use, and allocate for that after the preflight.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # Otherwise torch kills the survivors of a lost rank before they can save. torchrun sets it.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


class Group:
    """The process group of the job, which may be this process alone.

    On GPUs, gradients go over NCCL. Decisions always go over gloo, so a full GPU cannot block them.
    Once a rank is lost, each collective raises `PeerLost`, including one that is under way.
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
        self.start_id = ""  # what tells this start of the job from all others, set by `connect`
        self.local_processes: dict[int, psutil.Process] = {}  # of this machine's other ranks
        self.config = config
        self._loss: RankLoss | None = None
        self._thread: native.CallThread | None = None
        self._wire: Tensor | None = None  # a piece of the gradient in `reduce_dtype`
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
        self._select_gpu()
        if self.size > 1:
            rendezvous.require_address()
            _set_nccl_variables()
            self._thread = native.CallThread(self._select_gpu)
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
        limit = self.config.join_seconds or self.config.timeout_seconds
        RollCall(self.rank, self.size, limit).run(work)

    def _select_gpu(self) -> None:
        """Make this rank's GPU the current one, which each thread must do for itself."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def _join(self) -> None:
        member = Member.describe_self(self._machine, self.device)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        self._select_gpu()
        # This is long on purpose: a slow rank is no fault, and the watchdog finds a frozen one.
        timeout = rendezvous.TORCH_TIMEOUT
        with self._collective():
            store = rendezvous.open_fresh_store(self.rank, self.size)
            described = rendezvous.exchange(store, self.rank, self.size, asdict(member))
            members = [Member(**each) for each in described]
            require_one_job(members)
            self.start_id = f"{members[0].pid}-{members[0].created:.2f}"
            self.local_processes = find_processes(members, self.rank)
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            if backend == "nccl":
                self._control_group = dist.new_group(backend="gloo", timeout=timeout)
        # The communicators allocate on first use, and that must come before memory is probed.
        # NCCL chooses its algorithm by the size, so it gets a piece as large as a real one.
        if self.config.reduce_dtype == "bf16":
            self._wire = torch.empty(_REDUCE_ELEMENTS, dtype=torch.bfloat16, device=self.device)
        size = _REDUCE_ELEMENTS if backend == "nccl" else 1 << 18
        self.sum_(torch.zeros(size, device=self.device))

    def _share_cores(self) -> None:
        everyone = self.gather((self._machine, os.sched_getaffinity(0)))
        affinities = [cores for machine, cores in everyone if machine == self._machine]
        self.cores = cgroups.usable_cores(affinities)
        if self.config.threads or "OMP_NUM_THREADS" not in os.environ:
            # Beside a GPU more threads would gain nothing, and fight the loader workers for cores.
            default = min(_MAX_THREADS, self.cores) if self.device.type == "cpu" else 1
            torch.set_num_threads(self.config.threads or default)

    def close(self, *, has_failed: bool = False) -> None:
        """Destroy the process group, but only wait for that for a limited time.

        NCCL waits for ever for a rank that is in a collective. If the job `has_failed`, the limit
        is well below the time after which the others would take this rank for frozen.
        """
        if self._thread:
            self._thread.close()
        if self._loss and self.device.type == "cuda":
            native.mark_stuck()
        if dist.is_initialized() and not native.is_stuck():
            limit = self.config.timeout_seconds
            leaving = native.BackgroundCall(self._destroy)
            leaving.abandon_after(min(_CLOSE_SECONDS, limit / 4) if has_failed else limit)

    def _destroy(self) -> None:
        try:
            self._select_gpu()
            dist.destroy_process_group()
        except RuntimeError as error:  # This must not hide the real reason why the job ends.
            cause = _summarise_error(error)
            log.warning(f"Rank {self.rank} could not close its connections: {cause}")

    def break_off(self, loss: RankLoss) -> None:
        """Make all collectives raise the error of `loss` from now on. Any thread may call this."""
        self._loss = self._loss or loss
        if self._thread:
            self._thread.interrupt()

    def require_all_ranks(self) -> None:
        """Raise `PeerLost` if a rank is known to be lost."""
        if self._loss:
            raise self._loss.as_error()

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            gather = partial(dist.all_gather_object, values, value, group=self._control_group)
            if self._gather_has_deadline:
                with self._collective():
                    self._with_roll_call(gather)
            else:
                self._communicate(gather)
        return values

    def sum_(self, flat: Tensor) -> None:
        """Sum the one-dimensional tensor `flat` over all ranks, in place."""
        if self.size == 1:
            return
        with self._transferring():
            for piece in flat.split(_REDUCE_ELEMENTS):
                if self._wire is None:
                    self._communicate(partial(dist.all_reduce, piece))
                else:
                    narrow = self._wire[: len(piece)].copy_(piece)
                    self._communicate(partial(dist.all_reduce, narrow))
                    piece.copy_(narrow)

    def broadcast_(self, buckets: Buckets) -> None:
        """Overwrite each tensor of `buckets` with the values that it has on its owner."""

        def broadcast(tensor: Tensor, owner: int) -> None:
            self._communicate(partial(dist.broadcast, tensor, owner))

        with self._transferring():
            buckets.exchange_(self.rank, broadcast)

    def run_and_gather(self, work: Callable[[], T], *, or_alone: bool = False) -> list[T]:
        """Run `work` on each rank, and return all results on all ranks.

        If it raises an `Ended` on any rank, that is raised on all of them. With `or_alone`, a lost
        rank leaves a list of this rank's result alone, and only the next collective raises.
        """
        result: Any = None
        ending = None
        try:
            result = work()
        except Ended as error:
            ending = (error.status, str(error))
        try:
            outcomes = self.gather((result, ending))
        except PeerLost:
            if not or_alone:
                raise
            outcomes = [(result, ending)]
        results, endings = zip(*outcomes, strict=True)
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
        self.timeout_factor = SLOW_TIMEOUT_FACTOR
        try:
            yield
        finally:
            self.timeout_factor = before

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its small result or raise its `Ended` on all ranks."""
        return cast(T, self.run_and_gather(lambda: work() if self.is_main else None)[0])

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        """Complete the block's collectives on the device, which NCCL only queues."""
        if self.device.type != "cuda":
            yield
            return
        self.require_all_ranks()  # Nothing is queued yet, so nothing needs to be aborted.
        try:
            yield
            self._communicate(self._wait_for_gpus)
        except PeerLost:
            # NCCL's kernel waits for the lost rank for ever, and with it all later work on the GPU.
            native.BackgroundCall(self._abort_nccl).abandon_after(_CLOSE_SECONDS)
            raise

    def _wait_for_gpus(self) -> None:
        """Wait until the GPUs of all ranks have done what is queued.

        NCCL does not notice that a rank has died, whereas gloo does at once. So the ranks keep
        asking each other over gloo.
        """
        stream = torch.cuda.current_stream(self.device)
        while True:
            is_done = torch.tensor(int(stream.query()))
            self.require_all_ranks()  # An aborted kernel also ends, but with a wrong result.
            dist.all_reduce(is_done, dist.ReduceOp.MIN, group=self._control_group)
            if is_done:
                return
            time.sleep(_POLL_SECONDS)

    def _abort_nccl(self) -> None:
        self._select_gpu()
        cast(dist.ProcessGroup, dist.group.WORLD).abort()

    def _communicate(self, work: Callable[[], object]) -> None:
        """Run the collectives of `work` on a thread, since a frozen rank blocks them for ever."""
        assert self._thread
        self.require_all_ranks()
        with self._collective():
            if not self._thread.call(work):
                self.require_all_ranks()

    @contextmanager
    def _collective(self) -> Iterator[None]:
        started = time.perf_counter()
        self.in_collective_since = started
        self.is_waiting = True
        try:
            yield
        except RuntimeError as error:
            log.error(f"On rank {self.rank}, in a collective: {error}", extra={"on_screen": False})
            # These are this rank's own faults, and it cannot retry alone.
            if is_out_of_memory(error) or is_device_fault(error):
                raise
            cause = _summarise_error(error)
            loss = RankLoss(f"Rank {self.rank} has lost contact with another: {cause}")
            self.break_off(loss)
            raise loss.as_error() from error
        finally:
            self.is_waiting = False
            self.in_collective_since = None
            self.collective_seconds += time.perf_counter() - started
