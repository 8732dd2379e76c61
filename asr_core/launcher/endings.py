"""Which errors are foreseen ends, and keeping `status.json` true of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asr_core.distributed.group import current_rank
from asr_core.errors import Ended, Failed, Stopped
from asr_core.records import status
from asr_core.storage import disk
from asr_core.system import processes
from asr_core.system.oom import describe_shortage, is_out_of_memory


@contextmanager
def as_endings() -> Iterator[None]:
    """Raise an `Ended` in place of any error that is no bug."""
    try:
        yield
    except Ended:
        raise
    except Exception as error:
        if name := processes.stop_signal():  # a library has wrapped the signal's exception
            raise Stopped(f"Received {name}.") from error
        if is_out_of_memory(error):
            processes.lift_memory_cap()
            raise Stopped(describe_shortage(current_rank(), error)) from error
        if failure := disk.as_failure(error):
            raise failure from error
        raise


@contextmanager
def noting_endings(exp_dir: Path | None) -> Iterator[None]:
    """For a training run that ends before it holds `exp_dir`, or without its rank 0."""
    before = status.read_status(exp_dir) if exp_dir else {}
    try:
        with as_endings():
            yield
    except Exception as error:
        known = status.read_status(exp_dir) if exp_dir else {}
        if exp_dir and (known == before or known.get("status") == status.RUNNING):
            ending = error if isinstance(error, Ended) else Failed(describe_bug(error))
            status.write_status_if_free(exp_dir, ending.status, str(ending))
        raise


def describe_bug(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
