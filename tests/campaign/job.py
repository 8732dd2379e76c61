"""The command that the campaign runs again and again, with its corpus and its disk."""

import gc
import importlib
import inspect
import multiprocessing
import os
import pickle
import resource
import runpy
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
import numpy as np
import psutil
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from asr_core.drill.jobs import Job
from asr_core.drill.patching import around
from asr_core.launcher.quoting import add_quotes
from asr_core.storage import files
from asr_core.system import processes
from asr_core.system.resources import CONF, RECIPES
from benchmarks.synthetic import write_part
from tests.campaign.breakpoints import COMPOSING, Breakpoints
from tests.campaign.plan import Setup

STEPS = 30
TIMEOUT_SECONDS = 6
RETRY_SECONDS = 3
_SPARE_BYTES = 1 << 30
_SETTINGS = f"""+exp=tiny device=cpu model.dim=16 model.heads=2 model.hidden_dim=32 model.layers=1
model.kernel_size=5 model.subsampling_channels=16 model.decoder_layers=1 train.batch_seconds=8
train.max_steps={STEPS} train.validate_every_steps=6 checkpoint.every_steps=2 checkpoint.keep_last=2
distributed.timeout_seconds={TIMEOUT_SECONDS} data.io_retry_seconds={RETRY_SECONDS}
memory.wait_seconds=2 distributed.nproc=${{oc.env:RANKS}} distributed.threads=1
data.num_workers=${{oc.env:WORKERS}} distributed.shard_optimizer=${{oc.env:SHARDED}}"""
_BY_RECIPE = {
    "librispeech": "data.train=[train] data.dev=[dev] data.test=[dev]",
    "custom": "data.train=[table.csv] data.dev_fraction=0.2 optim=madam train.ema_decay=0.9",
}


def write_corpus(folder: Path) -> None:
    """Write a corpus in LibriSpeech's layout to `folder`, with a table of its training part."""
    with files.atomic_folder(folder) as partial:
        write_part(partial / "train", np.linspace(1, 2.5, 40))
        write_part(partial / "dev", np.linspace(1, 2.5, 8))
        lines = (partial / "train/1/1/1-1.trans.txt").read_text().splitlines()
        rows = [f"train/1/1/{line.replace(' ', '.flac,', 1)}\n" for line in lines]
        (partial / "table.csv").write_text("path,text\n" + "".join(rows))


def warm_up() -> None:
    """Do the imports and fill the caches, so that the jobs forked from here start quickly."""
    modules = [f"asr_core.{x}" for x in ("corpora", "launcher.main", "losses", "trainer")]
    for name in [*modules, "multiprocessing.sharedctypes", "scipy.signal", "torch._dynamo"]:
        importlib.import_module(name)
    inspect.stack()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        hydra.compose(overrides=["+a.b=[c,1]", "+d=/e/f-1", "+g=${h.i:j}"])
    for override in [*_SETTINGS.split(), *" ".join(_BY_RECIPE.values()).split()]:
        add_quotes(override)  # This fills the parser's cache.
    gc.freeze()


def _compose_once(folder: Path) -> None:
    """Cache the composed config in `folder`, since composing is half of a start's work."""

    def load_cached(compose: Callable[..., Any], loader: ConfigLoaderImpl, **request: Any) -> Any:
        path = folder / request["run_mode"].name
        if not path.exists():
            folder.mkdir(exist_ok=True)
            path.with_suffix(".new").write_bytes(pickle.dumps(compose(loader, **request)))
            path.with_suffix(".new").rename(path)
        return pickle.loads(path.read_bytes())

    around(ConfigLoaderImpl, "load_configuration", load_cached)


class _Forked:
    """A forked process with the interface of `jobs.Process`."""

    def __init__(self, process: multiprocessing.process.BaseProcess) -> None:
        process.start()
        self._process = process
        self.pid = process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        return self._process.exitcode or 0


class CampaignJob(Job):
    """A job that is forked from the campaign's process.

    Its numbers of ranks and workers come from the environment, as under SLURM, so that they can
    change while the command stays the same.

    Args:
        setup: The recipe and its settings.
        folder: The job's working folder, for its output and its own links to the corpus.
        disk: The folder for all that the job stores, which may be a small tmpfs.
        corpus: The corpus to link to.
    """

    def __init__(self, setup: Setup, folder: Path, disk: Path, corpus: Path) -> None:
        self.setup = setup
        self.folder = folder
        self.disk = disk
        self.corpus = folder / "corpus"
        self.prepared = disk / "prepared"
        if not self.corpus.exists():
            shutil.copytree(corpus, self.corpus, copy_function=os.link)
        overrides = [*_SETTINGS.split(), *_BY_RECIPE[setup.recipe].split()]
        overrides += [f"data.corpus_dir={self.corpus}", f"data.prepared_dir={self.prepared}"]
        overrides += [f"train.accelerate={setup.accelerate}"]
        if not setup.is_exact:
            overrides.append("model.dropout=0")
        script = RECIPES / setup.recipe / "train.py"
        super().__init__(script, disk / "exp", overrides, folder / "output.txt")
        self.ranks = setup.ranks
        self.workers = 1
        self.is_sharded = False
        self.breakpoints: Breakpoints | None = None
        self.updates: dict[int, dict[str, Any]] = {}  # by step, as each was last made

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The updates as the job has reported them, whatever was done to its records since."""
        return [self.updates[step] for step in sorted(self.updates)] or super().metrics

    def spawn(self, arguments: list[str]) -> _Forked:
        self.output.touch()
        context = multiprocessing.get_context("fork")
        return _Forked(context.Process(target=self._run_in_child, args=(arguments, os.getpid())))

    def _run_in_child(self, arguments: list[str], supervisor: int) -> None:
        """Do what `python *arguments` would, except that the ranks are forked too."""
        os.setsid()
        processes.die_with_parent(supervisor)
        for number in processes.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        with self.output.open("a") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        os.chdir(self.folder)
        os.environ.update(RANKS=str(self.ranks), WORKERS=str(self.workers), TMPDIR=str(self.folder))
        os.environ.update(SHARDED=str(self.is_sharded))
        if not self.setup.is_exact:  # A generous cap sets the allocators up as any cap would.
            cap = psutil.Process().memory_info().data + _SPARE_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
        fork: Any = multiprocessing.get_context("fork")
        vars(multiprocessing)["get_context"] = lambda _: fork
        if self.breakpoints:
            self.breakpoints.install()
        if not (self.breakpoints and self.breakpoints.watches(COMPOSING)):
            _compose_once(self.folder / "composed")
        sys.argv = arguments
        sys.path[0] = str(self.script.parent)
        runpy.run_path(arguments[0], run_name="__main__")
