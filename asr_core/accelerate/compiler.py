"""Compiling regions of a model, with a cache that lasts as long as the run."""

import importlib.util
import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asr_core.distributed.group import Group
from asr_core.layers.packing import Unsupported

log = logging.getLogger(__name__)
_MIN_CAPABILITY = (8, 0)
_RECOMPILE_LIMIT = 256
_MAX_PROCESSES = 8


def check_machine(device: torch.device) -> None:
    """Raise `Unsupported` if `device` is a GPU for which the kernels cannot be compiled."""
    if device.type != "cuda":
        return
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        raise Unsupported(f"the {torch.cuda.get_device_name(device)} is older than Ampere")
    if not importlib.util.find_spec("triton"):
        raise Unsupported("Triton is not installed")
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(name) for name in c_compilers):
        raise Unsupported("Triton needs a C compiler: install gcc, or name one in CC")


class Compiler:
    """A wrapper of `torch.compile`, which is called with a function and returns it compiled.

    Args:
        backend: The back end for `torch.compile`. With None, functions stay as they are.
        folder: The folder of the compiler's cache.
        cores: The processor cores that compiling may use.
        slow_section: Gives the context in which the watchdog allows more time.
        heartbeat: Called before each kind of region is compiled. It may raise to give up.
    """

    def __init__(
        self,
        backend: str | None,
        folder: Path,
        cores: int,
        slow_section: Callable[[], AbstractContextManager[None]],
        heartbeat: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._folder = folder
        self._cores = cores
        self._slow_section = slow_section
        self._heartbeat = heartbeat
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._announced: set[str] = set()
        self._started = time.monotonic()

    @classmethod
    def for_rank(cls, exp_dir: Path, group: Group, tick: Callable[[], None]) -> "Compiler":
        """Return the compiler for this rank of `group`, with a cache of its own in `exp_dir`.

        No two ranks then write to one file. `tick` is its `heartbeat`.
        """
        backend = "inductor" if group.device.type == "cuda" else None
        folder = exp_dir / "compiled" / f"rank-{group.rank}"
        return cls(backend, folder, group.cores, group.with_long_timeout, tick)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self._backend:
            return function
        if function not in self._compiled:
            # Otherwise timing would choose the order of a sum, which would vary between starts.
            options: Any = {"deterministic": True} if self._backend == "inductor" else None
            compiled = torch.compile(
                function, backend=self._backend, dynamic=False, options=options
            )

            def announced(first: Any, *args: Any, **kwargs: Any) -> Any:
                is_module = isinstance(first, nn.Module)
                self.announce(type(first).__name__.strip("_") if is_module else "the front end")
                return compiled(first, *args, **kwargs)

            self._compiled[function] = announced
        return self._compiled[function]

    def announce(self, what: str) -> None:
        """Log that `what` is being compiled, the first time that it is."""
        if self._backend and what not in self._announced:
            self._heartbeat()
            self._announced.add(what)
            log.info(f"Compiling {what} ({time.monotonic() - self._started:.0f} s so far)")

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Set up the watchdog, cuDNN and Dynamo for a context in which anything may compile."""
        with ExitStack() as stack:
            stack.enter_context(self._slow_section())
            cudnn: Any = torch.backends.cudnn
            stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = True
            if self._backend:
                # One function calls all regions, so each kind and shape of them recompiles it.
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT))
            yield

    @contextmanager
    def use_run_cache(self) -> Iterator[None]:
        """Keep the compiler's cache in `folder` within this context, unless the user has set one.

        The default is in the machine's /tmp, which is lost when a job is requeued.
        """
        with ExitStack() as stack:
            if self._backend == "inductor":
                from torch._inductor import config
                from torch._inductor.runtime.cache_dir_utils import default_cache_dir

                if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
                    stack.enter_context(_set_path_variable("TORCHINDUCTOR_CACHE_DIR", self._folder))
                    stack.enter_context(
                        _set_path_variable("TRITON_CACHE_DIR", self._folder / "triton")
                    )
                if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
                    config.compile_threads = min(self._cores, _MAX_PROCESSES)
                # What stays in fp32 does so on purpose, so Inductor's advice would mislead.
                warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
            yield

    def clear_cache(self, failure: str) -> None:
        """Empty the cache, which may be damaged, and leave the traceback `failure` there."""
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):  # A full disk may have been the cause.
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "failure.txt").write_text(failure, errors="replace")


@contextmanager
def _set_path_variable(name: str, folder: Path) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = str(folder.absolute())
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
