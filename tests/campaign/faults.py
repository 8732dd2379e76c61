"""Injecting a fault from outside the job, while one of its processes waits at a breakpoint."""

import os
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import psutil

from asr_core.checkpoint.format import Checkpoint
from asr_core.drill.damage import damage
from asr_core.drill.jobs import limit_memory
from asr_core.errors import Failed, Refused, Stopped
from asr_core.system import processes
from tests.campaign.job import RETRY_SECONDS, TIMEOUT_SECONDS, CampaignJob

KILLED = -signal.SIGKILL


@dataclass
class Effect:
    """An injected fault, and what may come of it other than a run that goes on.

    Attributes:
        what: A description of what was done. It is empty if there was nothing to damage.
        exits: The exit codes that the fault may cause.
        must_exit: The job must not go on.
        undo: Ends the fault. It is called after `seconds` or `updates`, or when the job exits.
        keeps_waiting: The process at the breakpoint is never released.
        costs_no_update: The job must restart its ranks, and make no update again.
        strikes_again: Takes each later message from the job, and says whether to kill its sender.
    """

    what: str
    exits: set[int] = field(default_factory=set)
    must_exit: bool = False
    undo: Callable[[], object] = lambda: None
    seconds: float = 0.0
    updates: int = 10**6
    keeps_waiting: bool = False
    costs_no_update: bool = False
    strikes_again: Callable[[dict[str, Any]], bool] = lambda message: False


@dataclass
class Injector:
    """The faults, with a method for each key of `KINDS`. `victim` is the waiting process."""

    job: CampaignJob
    victim: psutil.Process
    rank: int
    rng: Random

    def kill_the_job(self) -> Effect:
        self.job.kill()
        return Effect("kill -9", {KILLED}, must_exit=True)

    def kill_a_rank(self) -> Effect:
        self.victim.kill()
        return Effect("kill -9", costs_no_update=True)

    def freeze_a_rank(self) -> Effect:
        self.victim.suspend()
        return Effect("SIGSTOP", costs_no_update=True)

    def stall_a_rank(self) -> Effect:
        what = "its main thread waits"
        if self.job.ranks == 1:  # It has no launcher to start it again.
            return Effect(what, {Failed.exit_code}, must_exit=True, keeps_waiting=True)
        return Effect(what, keeps_waiting=True, costs_no_update=True)

    def kill_a_rank_and_its_rescuer(self) -> Effect:
        """The third rank must then save, if there is anything to save."""
        effect = self.kill_a_rank()
        files_begun = count()
        fatal = self.rng.randrange(2)
        effect.strikes_again = lambda message: "rescuing" in message and next(files_begun) == fatal
        return effect

    def kill_a_rank_at_each_start(self) -> Effect:
        """Its device is broken for the rest of the job, which must go on without it."""
        effect = self.kill_a_rank()
        effect.strikes_again = lambda message: message.get("slot") == self.rank
        return effect

    def kill_a_rank_with_a_shard(self) -> Effect:
        self.victim.kill()
        return Effect("kill -9")

    def suspend_the_job(self) -> Effect:
        os.killpg(self._leader, signal.SIGSTOP)
        seconds = TIMEOUT_SECONDS * self.rng.uniform(0.5, 1.5)

        def undo() -> None:
            with suppress(ProcessLookupError):
                os.killpg(self._leader, signal.SIGCONT)

        return Effect(f"for {seconds:.1f} s", undo=undo, seconds=seconds)

    def kill_a_worker(self) -> Effect:
        self.rng.choice(self.victim.children()).kill()
        return Effect("kill -9")

    def freeze_a_worker(self) -> Effect:
        self.rng.choice(self.victim.children()).suspend()
        return Effect("SIGSTOP")

    def stop_signal(self) -> Effect:
        number = self.rng.choice(processes.STOP_SIGNALS)
        targets = {"the rank": self.victim.pid, "the first process": self._leader}
        whom, pid = self.rng.choice([*targets.items(), ("all", -self._leader)])
        os.kill(pid, number)
        return Effect(f"{number.name} to {whom}", {Stopped.exit_code}, must_exit=True)

    def memory_cap(self) -> Effect:
        """Leave little memory. A library's allocator may then abort, which counts as a death."""
        victim = self.victim
        spare = int(2 ** self.rng.uniform(18, 25))
        status = Path(f"/proc/{victim.pid}/status").read_text()
        used = 1024 * int(status.partition("VmData:")[2].split()[0])
        restore = limit_memory(victim.pid, used + spare)

        def undo() -> None:
            with suppress(ProcessLookupError):
                restore()

        exits = {Stopped.exit_code, Refused.exit_code, Failed.exit_code}
        exits |= {-signal.SIGABRT, -signal.SIGSEGV}
        seconds = self.rng.uniform(1, 6)
        updates = self.rng.randint(2, 6)
        return Effect(f"{spare >> 10} kB to spare", exits, False, undo, seconds, updates)

    def full_disk(self) -> Effect:
        filler = self.job.disk / "filler"
        spare = self.rng.choice((0, 0, 0, 4096, 40_960))
        with filler.open("wb") as file, suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - spare)
        exits = {Failed.exit_code, Refused.exit_code}
        updates = self.rng.randint(1, 9)
        return Effect(f"{spare} bytes free", exits, False, filler.unlink, 60, updates)

    def damage_a_checkpoint(self) -> Effect:
        self.job.kill()
        intact = intact_checkpoints(self.job)
        return self._damage(list(intact[-1].iterdir()) if len(intact) > 1 else [])

    def damage_prepared_data(self) -> Effect:
        self.job.kill()
        return self._damage(list(self.job.prepared.glob("[!.]*/*")))

    def damage_the_records(self) -> Effect:
        self.job.kill()
        names = ("*.jsonl", "*.log", "*.yaml", "tensorboard/*")
        return self._damage([path for name in names for path in self.job.exp_dir.glob(name)])

    def damage_the_status_or_notes(self) -> Effect:
        self.job.kill()
        names = ("status.json", "crashes.json", ".lock", ".ranks/*")
        return self._damage([path for name in names for path in self.job.exp_dir.glob(name)])

    def audio_vanishes(self) -> Effect:
        """Move audio away. One file goes only briefly, since it would rightly be set aside."""
        one = self.rng.choice(sorted(self.job.corpus.glob("train/*/*/*.flac")))
        path = self.rng.choice((one, self.job.corpus / "train", self.job.corpus))
        away = path.rename(self.job.folder / "away")
        seconds = RETRY_SECONDS * self.rng.uniform(0.1, 0.5 if path == one else 3)
        what = f"{path.name} for {seconds:.1f} s"
        return Effect(what, {Refused.exit_code}, False, lambda: away.rename(path), seconds)

    def other_ranks(self) -> Effect:
        effect = self._preempt()
        self.job.ranks = self.rng.choice([n for n in (1, 2, 3) if n != self.job.ranks])
        effect.what += f", then {self.job.ranks} ranks"
        return effect

    def other_workers(self) -> Effect:
        effect = self._preempt()
        self.job.workers = self.rng.choice([n for n in (0, 1, 2) if n != self.job.workers])
        effect.what += f", then {self.job.workers} workers"
        return effect

    @property
    def _leader(self) -> int:
        return self.job.process.pid if self.job.process else self.victim.pid

    def _preempt(self) -> Effect:
        return self.rng.choice((self.kill_the_job, self.stop_signal))()

    def _damage(self, paths: list[Path]) -> Effect:
        """Damage one of `paths`, as would a power cut, which ends the job too."""
        paths = sorted(filter(Path.is_file, paths))
        what = damage(self.rng.choice(paths), self.rng) if paths else ""
        return Effect(what, {KILLED}, must_exit=True)


def inject(kind: str, job: CampaignJob, pid: int, rank: int, rng: Random) -> Effect:
    """Inject one fault, and return its effect.

    Args:
        kind: A key of `KINDS`.
        job: The running job.
        pid: Its process that waits at the breakpoint.
        rank: That process's rank.
        rng: Draws the fault's details.
    """
    injector = Injector(job, psutil.Process(pid), rank, rng)
    return getattr(injector, kind.replace(" ", "_"))()


def intact_checkpoints(job: CampaignJob) -> list[Path]:
    """Return the checkpoints of `job` that are not damaged, oldest first."""
    return [path for path in job.checkpoints if Checkpoint(path).find_damage() is None]
