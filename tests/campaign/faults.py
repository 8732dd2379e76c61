"""Carrying a fault out, from outside the job, while one of its processes waits at the moment."""

import os
import resource
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import psutil

from asr_core.checkpoint.format import Checkpoint
from asr_core.drill.damage import damage
from asr_core.errors import Failed, Refused, Stopped
from asr_core.system import processes
from tests.campaign.job import RETRY_SECONDS, TIMEOUT_SECONDS, CampaignJob

KILLED = -signal.SIGKILL


@dataclass
class Effect:
    """What has been done, and what may come of it beside a run that goes on."""

    what: str
    exits: set[int] = field(default_factory=set)
    must_exit: bool = False
    undo: Callable[[], object] = lambda: None  # after so many seconds or updates, or at the exit
    seconds: float = 0.0
    updates: int = 10**6
    holds_on: bool = False  # the process is never released


@dataclass
class Strike:
    """Each method is a kind of fault. `victim` is the process that waits."""

    job: CampaignJob
    victim: psutil.Process
    draw: Random

    def kill_the_job(self) -> Effect:
        self.job.kill()
        return Effect("kill -9", {KILLED}, must_exit=True)

    def kill_a_rank(self) -> Effect:
        self.victim.kill()
        return Effect("kill -9", {Failed.exit_code, KILLED}, must_exit=True)

    def freeze_a_rank(self) -> Effect:
        self.victim.suspend()
        return Effect("SIGSTOP", {Failed.exit_code}, must_exit=True)

    def stall_a_rank(self) -> Effect:
        return Effect("its main thread waits", {Failed.exit_code}, must_exit=True, holds_on=True)

    def suspend_the_job(self) -> Effect:
        os.killpg(self._leader, signal.SIGSTOP)
        seconds = TIMEOUT_SECONDS * self.draw.uniform(0.5, 1.5)

        def undo() -> None:
            with suppress(ProcessLookupError):
                os.killpg(self._leader, signal.SIGCONT)

        return Effect(f"for {seconds:.1f} s", undo=undo, seconds=seconds)

    def kill_a_worker(self) -> Effect:
        self.draw.choice(self.victim.children()).kill()
        return Effect("kill -9")

    def freeze_a_worker(self) -> Effect:
        self.draw.choice(self.victim.children()).suspend()
        return Effect("SIGSTOP")

    def stop_signal(self) -> Effect:
        number = self.draw.choice(processes.STOP_SIGNALS)
        targets = {"the rank": self.victim.pid, "the first process": self._leader}
        whom, pid = self.draw.choice([*targets.items(), ("all", -self._leader)])
        os.kill(pid, number)
        return Effect(f"{number.name} to {whom}", {Stopped.exit_code}, must_exit=True)

    def memory_cap(self) -> Effect:
        """At the very edge a library's own allocator may abort, which is a death like any other."""
        victim, spare = self.victim, int(2 ** self.draw.uniform(18, 25))
        status = Path(f"/proc/{victim.pid}/status").read_text()
        used = 1024 * int(status.partition("VmData:")[2].split()[0])
        before = victim.rlimit(resource.RLIMIT_DATA)
        victim.rlimit(resource.RLIMIT_DATA, (used + spare, before[1]))

        def undo() -> None:
            with suppress(psutil.Error):
                victim.rlimit(resource.RLIMIT_DATA, before)

        exits = {Stopped.exit_code, Refused.exit_code, Failed.exit_code}
        exits |= {-signal.SIGABRT, -signal.SIGSEGV}
        seconds, updates = self.draw.uniform(1, 6), self.draw.randint(2, 6)
        return Effect(f"{spare >> 10} kB to spare", exits, False, undo, seconds, updates)

    def full_disk(self) -> Effect:
        filler, spare = self.job.disk / "filler", self.draw.choice((0, 0, 0, 4096, 40_960))
        with filler.open("wb") as file, suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - spare)
        exits, updates = {Failed.exit_code, Refused.exit_code}, self.draw.randint(1, 9)
        return Effect(f"{spare} bytes free", exits, False, filler.unlink, 60, updates)

    def damage_a_checkpoint(self) -> Effect:
        self.job.kill()
        whole = whole_checkpoints(self.job)
        return self._damage(list(whole[-1].iterdir()) if len(whole) > 1 else [])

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
        """One file that stays away is set aside by name, so only all of them stay away for long."""
        one = self.draw.choice(sorted(self.job.corpus.glob("train/*/*/*.flac")))
        path = self.draw.choice((one, self.job.corpus / "train", self.job.corpus))
        away = path.rename(self.job.folder / "away")
        seconds = RETRY_SECONDS * self.draw.uniform(0.1, 0.5 if path == one else 3)
        what = f"{path.name} for {seconds:.1f} s"
        return Effect(what, {Refused.exit_code}, False, lambda: away.rename(path), seconds)

    def other_ranks(self) -> Effect:
        effect = self._pre_emption()
        self.job.ranks = self.draw.choice([n for n in (1, 2, 3) if n != self.job.ranks])
        effect.what += f", then {self.job.ranks} ranks"
        return effect

    def other_workers(self) -> Effect:
        effect = self._pre_emption()
        self.job.workers = self.draw.choice([n for n in (0, 1, 2) if n != self.job.workers])
        effect.what += f", then {self.job.workers} workers"
        return effect

    @property
    def _leader(self) -> int:
        return self.job.process.pid if self.job.process else self.victim.pid

    def _pre_emption(self) -> Effect:
        return self.draw.choice((self.kill_the_job, self.stop_signal))()

    def _damage(self, paths: list[Path]) -> Effect:
        """As by a power cut, which ends the job too. `what` is empty if there is no such file."""
        paths = sorted(filter(Path.is_file, paths))
        what = damage(self.draw.choice(paths), self.draw) if paths else ""
        return Effect(what, {KILLED}, must_exit=True)


def strike(kind: str, job: CampaignJob, pid: int, draw: Random) -> Effect:
    effect: Effect = getattr(Strike(job, psutil.Process(pid), draw), kind.replace(" ", "_"))()
    return effect


def whole_checkpoints(job: CampaignJob) -> list[Path]:
    return [path for path in job.checkpoints if Checkpoint(path).damage() is None]
