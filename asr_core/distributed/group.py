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
from asr_core.distributed.devices import select_device as select_device
from asr_core.distributed.members import Member, require_one_job
from asr_core.distributed.roll_call import RollCall
from asr_core.errors import BY_STATUS, Ended, Failed, Stopped, require_positive
from asr_core.system import cgroups
from asr_core.system.oom import is_out_of_memory

log = logging.getLogger(__name__)
T = TypeVar("T")
_REDUCE_ELEMENTS = 1 << 24
_MOST_THREADS = 16
_LEAVE_SECONDS = 10.0
_SLOW_PATIENCE = 10


@dataclass
class DistributedConfig:
    nproc: int = 1
    threads: int | None = None
    timeout_seconds: float = 300.0
    join_seconds: float | None = None  # by default `timeout_seconds`
    shard_optimizer: bool = False

    def __post_init__(self) -> None:
        require_positive("distributed", self, "nproc", "threads", "timeout_seconds", "join_seconds")


class PeerLost(Failed):
    """Another rank has gone. If it could, it has said why."""


def current_rank() -> int:
    return int(os.environ["RANK"]) if rendezvous.is_rank() else 0


def _explain(error: RuntimeError) -> str:
    """torch gives NCCL's cause in later lines, and may end with its own C++ stack."""
    return " ".join(str(error).partition("\nException raised from")[0].split())


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A contiguous view, also of a weight whose channels come last."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


class Group:
    """All ranks of the job, which may be just this process.

    Gradients go over NCCL on GPUs. Decisions always go over gloo, so a full GPU cannot block them.
    """

    def __init__(self, config: DistributedConfig, device: str) -> None:
        environment = os.environ if rendezvous.is_rank() else {}
        self.rank = current_rank()
        self.size = int(environment.get("WORLD_SIZE", 1))
        self.local_size = int(environment.get("LOCAL_WORLD_SIZE", 1))
        local_rank = int(environment.get("LOCAL_RANK", 0))
        self._machine = int(environment.get("GROUP_RANK", self.rank - local_rank))
        self.device = select_device(device, local_rank, self.local_size)
        self.is_waiting = False
        self.patience = 1  # the watchdog waits for so many timeouts
        self.in_collective_since: float | None = None
        self.collective_seconds = 0.0  # so far
        self.cores = 1  # this rank's part of its machine's, once it is connected
        self._config = config
        self._control: Any = None
        self._is_prompt = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self) -> None:
        """Meet the other ranks, within `distributed.join_seconds`. A stop signal gets through."""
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
                    f"another process using its {self.device}? {_explain(error)}"
                ) from error
        with self.promptly():
            self._share_cores()

    @contextmanager
    def promptly(self) -> Iterator[None]:
        """Around short work before a watchdog runs: a gather is then bounded as `connect` is."""
        before, self._is_prompt = self._is_prompt, True
        try:
            yield
        finally:
            self._is_prompt = before

    def _with_roll_call(self, work: Callable[[], object]) -> None:
        limit = self._config.join_seconds or self._config.timeout_seconds
        RollCall(self.rank, self.size, limit).during(work)

    def _join(self) -> None:
        mine = Member.of_this_process(self._machine, self.device)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if backend == "nccl":
            torch.cuda.set_device(self.device)  # each thread has its own
        # Patient on purpose: a slow rank is no fault, and the watchdog finds a frozen one.
        timeout = rendezvous.PATIENCE
        with self._collective():
            store = rendezvous.fresh_store(self.rank, self.size)
            told = rendezvous.exchange(store, self.rank, self.size, asdict(mine))
            require_one_job([Member(**each) for each in told])
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            if backend == "nccl":
                self._control = dist.new_group(backend="gloo", timeout=timeout)
        # The communicators allocate on first use, and that must come before memory is probed.
        self.sum_(torch.zeros(1 << 18, device=self.device))

    def _share_cores(self) -> None:
        everyone = self.gather((self._machine, os.sched_getaffinity(0)))
        self.cores = cgroups.usable_cores([cores for at, cores in everyone if at == self._machine])
        if self._config.threads or "OMP_NUM_THREADS" not in os.environ:
            # Beside a GPU more threads would gain nothing, and fight the loader workers for cores.
            default = min(_MOST_THREADS, self.cores) if self.device.type == "cpu" else 1
            torch.set_num_threads(self._config.threads or default)

    def close(self, *, has_failed: bool = False) -> None:
        """Leave the others, or give that up: NCCL waits for ever for one that is in a collective.

        After a failure the wait is well short of that after which they take this rank for frozen.
        """
        if dist.is_initialized() and not native.is_stuck():
            limit = self._config.timeout_seconds
            leaving = native.Call(self._leave)
            leaving.give_up_after(min(_LEAVE_SECONDS, limit / 4) if has_failed else limit)

    def _leave(self) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            dist.destroy_process_group()
        except RuntimeError as error:  # which must not take the place of the job's own ending
            log.warning(f"Rank {self.rank} could not close its connections: {_explain(error)}")

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            gather = partial(dist.all_gather_object, values, value, group=self._control)
            with self._collective():
                if self._is_prompt:
                    self._with_roll_call(gather)
                else:
                    gather()
        return values

    def sum_(self, flat: Tensor) -> None:
        """Sum over the ranks, in place."""
        if self.size > 1:
            with self._collective():
                for piece in flat.split(_REDUCE_ELEMENTS):
                    dist.all_reduce(piece)
                if flat.is_cuda:  # NCCL has only queued it, and the wait belongs here
                    torch.cuda.current_stream(flat.device).synchronize()

    def broadcast_(self, tensors: Sequence[Tensor], sources: Sequence[int]) -> None:
        """Give each tensor, in place, the values that it has on the rank which is its source."""
        with self._collective():
            pairs = zip(tensors, sources, strict=True)
            for work in [dist.broadcast(_in_memory_order(x), n, async_op=True) for x, n in pairs]:
                work.wait()
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()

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

    @contextmanager
    def slowly(self) -> Iterator[None]:
        """Around work that gives few signs of life, but must end, such as compiling."""
        before, self.patience = self.patience, _SLOW_PATIENCE
        try:
            yield
        finally:
            self.patience = before

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give all ranks its small result or its ending."""
        return cast(T, self.gather_from(lambda: work() if self.is_main else None)[0])

    @contextmanager
    def _collective(self) -> Iterator[None]:
        self.in_collective_since = started = time.perf_counter()
        self.is_waiting = True
        try:
            yield
        except RuntimeError as error:
            log.error(f"On rank {self.rank}, in a collective: {error}", extra={"on_screen": False})
            if is_out_of_memory(error):  # one rank cannot try again alone, so this ends the job
                raise
            cause = _explain(error)
            raise PeerLost(f"Rank {self.rank} has lost contact with another: {cause}") from error
        finally:
            self.is_waiting, self.in_collective_since = False, None
            self.collective_seconds += time.perf_counter() - started
