"""Running this machine's ranks under torch's elastic agent, which restarts them after a loss."""

import copy
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server import api as elastic
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from asr_core.checkpoint.store import Store
from asr_core.config import RunConfig
from asr_core.distributed.devices import TooFewGpus
from asr_core.distributed.loss import PeerLost
from asr_core.distributed.roll_call import JoinFailed
from asr_core.errors import Ended, Failed, Stopped
from asr_core.launcher.ranks import RankDied, RankRaised, Ranks
from asr_core.launcher.restarts import RestartPolicy
from asr_core.records import recovery, status
from asr_core.records.journal import count_incidents, last_recorded_step
from asr_core.system import logs, processes

_MONITOR_SECONDS = 0.02


def spawn_ranks(task: Callable[[Any], Any], cfg: RunConfig, *, trains: bool) -> Any:
    """Run `task` on `cfg` in `distributed.nproc` new processes, and return rank 0's result.

    If a rank ends early, the others end too, and the first cause is raised. If the task `trains`,
    that cause also goes to `status.json`, and after a loss the ranks are started again instead.
    """
    agent = _Agent(task, cfg, trains=trains)
    with ExitStack() as stack:
        for number in processes.STOP_SIGNALS:
            previous = signal.signal(number, lambda number, _: agent.stop(number))
            stack.callback(signal.signal, number, previous)
        outcome = agent.run()
    ending = agent.ending
    if ending is None:
        return outcome.return_values[0]
    # What a rank has recorded may be only a consequence of the first cause.
    exp_dir = Path(cfg.exp_dir)
    if trains and status.read_status(exp_dir).get("message") != str(ending):
        _record_ending(exp_dir, ending)
    raise ending


def _record_ending(exp_dir: Path, ending: Ended) -> None:
    with suppress(OSError):  # The ending may be that the folder cannot be used.
        details = {"step": _last_step(exp_dir), "incidents": count_incidents(exp_dir)}
        status.write_status_if_free(exp_dir, ending.status, str(ending), **details)


def _last_step(exp_dir: Path) -> int:
    """Return the last update that the ranks have recorded or saved."""
    return max(last_recorded_step(exp_dir), Store(exp_dir).last_step())


class _OneMachine(StaticTCPRendezvous):
    """The rendezvous of an agent that has no other to meet, and so opens no port."""

    def __init__(self) -> None:
        super().__init__("localhost", 0, rank=0, world_size=1, run_id="asr", timeout=0)

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo("localhost", 0))


class _Agent(elastic.SimpleElasticAgent):
    """torch's agent, with our processes as its workers.

    torchrun's own workers would not do: it kills the survivors after 30 s, even in the middle of a
    save, and it takes a stop or a refusal for a failure to retry.
    """

    def __init__(self, task: Callable[[Any], Any], cfg: RunConfig, *, trains: bool) -> None:
        spec = elastic.WorkerSpec(
            role="rank",
            local_world_size=cfg.distributed.nproc,
            rdzv_handler=_OneMachine(),
            entrypoint="asr",
            max_restarts=cfg.distributed.max_restarts,
            monitor_interval=_MONITOR_SECONDS,
        )
        super().__init__(spec)
        self.ending: Ended | None = None  # why the job has ended, if it has not finished
        self._task = task
        self._cfg = cfg
        self._exp_dir = Path(cfg.exp_dir)
        self._may_restart = trains and cfg.distributed.max_restarts > 0
        self._policy = RestartPolicy(cfg.distributed)
        self._job_start = time.monotonic()
        self._has_gpus = cfg.device != "cpu" and torch.cuda.is_available()
        self._ranks: Ranks | None = None
        self._saved_step = 0  # of the newest checkpoint, as the current start found it
        self._has_restarted = False
        self._had_raised = False  # whether an exception has ended the start before this one
        self._stop_signal: str | None = None

    def stop(self, number: int) -> None:
        """Pass the stop signal `number` on to the ranks, and start no others."""
        self._stop_signal = self._stop_signal or signal.Signals(number).name
        if self._ranks:
            self._ranks.ask_to_stop()

    def _start_workers(self, worker_group: elastic.WorkerGroup) -> dict[int, Any]:
        self._saved_step = Store(self._exp_dir).last_step()
        self._ranks = Ranks(
            self._task, self._config_for_start(), self._policy.slots, self._job_start
        )
        pids = self._ranks.start()
        if self._stop_signal:  # It has come before there were ranks to tell.
            self._ranks.ask_to_stop()
        return pids

    def _monitor_workers(self, worker_group: elastic.WorkerGroup) -> elastic.RunResult:
        ranks = self._ranks
        assert ranks
        if not ranks.has_ended():
            return elastic.RunResult(elastic.WorkerState.HEALTHY)
        self._shutdown()
        if ranks.has_finished:
            results = dict.fromkeys(range(len(worker_group.workers)), ranks.result)
            return elastic.RunResult(elastic.WorkerState.SUCCEEDED, results)
        self.ending = self._end_or_restart(ranks)
        # torch counts all restarts, whereas the policy counts only those without progress.
        self._remaining_restarts = 0 if self.ending else 1
        worker_group.spec.local_world_size = len(self._policy.slots)
        return elastic.RunResult(elastic.WorkerState.FAILED)

    def _stop_workers(self, worker_group: elastic.WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 30) -> None:
        if self._ranks:
            self._ranks.kill()

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        """Return a bare event. Nothing reads it, and torch's own would each wait for the DNS."""
        return Event(state, source)

    def _config_for_start(self) -> RunConfig:
        if not self._has_restarted:
            return self._cfg
        cfg = copy.deepcopy(self._cfg)
        if self._has_gpus:  # With device=auto, a failed driver would send the run to the CPU.
            cfg.device = "cuda"
        if isinstance(cfg.memory.limit_mb, list):
            cfg.memory.limit_mb = [cfg.memory.limit_mb[slot] for slot in self._policy.slots]
        return cfg

    def _end_or_restart(self, ranks: Ranks) -> Ended | None:
        """Return the ending of the job, or else announce a restart and return None."""
        cause = ranks.find_first_cause()
        has_advanced = Store(self._exp_dir).last_step() != self._saved_step
        lacks_gpus = isinstance(cause, TooFewGpus) and self._has_restarted
        # An exception is likely to recur. It gets one restart if it has struck only some ranks.
        has_raised = isinstance(cause, RankRaised)
        may_pass = has_raised and ranks.has_survivors and has_advanced and not self._had_raised
        self._had_raised = has_raised
        is_loss = isinstance(cause, RankDied | PeerLost | JoinFailed)
        if self._stop_signal and (is_loss or lacks_gpus):
            return Stopped(f"Received {self._stop_signal}. {cause}")
        if self._stop_signal or not (self._may_restart and (is_loss or lacks_gpus or may_pass)):
            return cause
        if isinstance(cause, TooFewGpus):
            self._policy.record_missing_gpus(cause.count)
            cause = Failed(f"torch now sees only {cause.count} of this machine's GPUs.")
        else:
            self._policy.record_loss(ranks.lost_slots, has_advanced=has_advanced)
        reason = self._policy.explain_giving_up()
        if reason:
            return Failed(f"{cause} {reason}")
        return None if self._announce_restart(cause) else cause

    def _announce_restart(self, cause: Ended) -> bool:
        """Record the restart after `cause`. Return False if the folder is not this job's to use."""
        config = self._cfg.distributed
        slots = self._policy.slots
        left_out = ", ".join(str(slot) for slot in range(config.nproc) if slot not in slots)
        which = f"all {len(slots)} ranks"
        if left_out:
            which = f"{len(slots)} of {config.nproc} ranks, leaving out local rank {left_out}"
        message = f"{cause} Restart {self._policy.restarts} of {config.max_restarts}, with {which}."
        if not status.write_status_if_free(self._exp_dir, status.RUNNING, message):
            return False
        with logs.log_to_file(self._exp_dir / "train.log"):
            step = _last_step(self._exp_dir)
            recovery.announce(self._exp_dir, step, recovery.RESTART, message, ranks=len(slots))
        self._has_restarted = True
        return True
