"""Compiling regions of a model, with a cache that lasts as long as the run."""

import importlib.util
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asr_core.distributed.group import Group
from asr_core.layers.packing import Unsupported

log = logging.getLogger(__name__)
_LEAST_CAPABILITY, _LEAST_TORCH = (8, 0), "2.10"
_MOST_FORMS, _MOST_PROCESSES = 256, 8


def check_machine(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        raise Unsupported(f"the {torch.cuda.get_device_name(device)} is older than Ampere")
    if torch.__version__ < _LEAST_TORCH:
        raise Unsupported(f"it needs torch {_LEAST_TORCH}, and this is {torch.__version__}")
    if not importlib.util.find_spec("triton"):
        raise Unsupported("Triton is not installed")
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise Unsupported("Triton needs a C compiler: install gcc, or name one in CC")


class Compiler:
    """Called with a function, it returns that compiled. Without a `backend` it stays as it is.

    Within `slowly()` the watchdog is patient. `tick` may raise to give up between two regions.
    """

    def __init__(
        self,
        backend: str | None,
        folder: Path,
        cores: int,
        slowly: Callable[[], AbstractContextManager[None]],
        tick: Callable[[], None],
    ) -> None:
        self._backend, self._folder, self._cores = backend, folder, cores
        self._slowly, self._tick = slowly, tick
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._announced: set[str] = set()
        self._started = time.monotonic()

    @classmethod
    def for_rank(cls, exp_dir: Path, group: Group, tick: Callable[[], None]) -> "Compiler":
        """Each has its own cache, so that no two write to one file."""
        backend = "inductor" if group.device.type == "cuda" else None
        folder = exp_dir / "compiled" / f"rank-{group.rank}"
        return cls(backend, folder, group.cores, group.slowly, tick)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self._backend:
            return function
        if function not in self._compiled:
            # Or the order of a sum would be chosen by timing it, and differ from start to start.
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
        if self._backend and what not in self._announced:
            self._tick()
            self._announced.add(what)
            log.info(f"Compiling {what} ({time.monotonic() - self._started:.0f} s so far)")

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Around whatever may compile."""
        with ExitStack() as stack:
            stack.enter_context(self._slowly())
            cudnn: Any = torch.backends.cudnn
            stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = True
            if self._backend:
                # One function calls all regions, so each kind and shape of them is a form of it.
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_FORMS))
            yield

    @contextmanager
    def cached(self) -> Iterator[None]:
        """In `folder`, since a machine's own /tmp is lost on a requeue. A user's choice wins."""
        with ExitStack() as stack:
            if self._backend == "inductor":
                from torch._inductor import config
                from torch._inductor.runtime.cache_dir_utils import default_cache_dir

                if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
                    stack.enter_context(_variable("TORCHINDUCTOR_CACHE_DIR", self._folder))
                    stack.enter_context(_variable("TRITON_CACHE_DIR", self._folder / "triton"))
                if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
                    config.compile_threads = min(self._cores, _MOST_PROCESSES)
            yield

    def forget(self, failure: str) -> None:
        """Empty the cache, in case a damaged file was the cause, and leave the traceback there."""
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):  # a full disk may have been the cause
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "failure.txt").write_text(failure, errors="replace")


@contextmanager
def _variable(name: str, folder: Path) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), str(folder.absolute())
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
