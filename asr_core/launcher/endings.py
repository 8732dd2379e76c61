"""Turning foreseen errors into endings, and recording those in `status.json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asr_core.distributed.group import current_rank
from asr_core.errors import Ended, Failed, Stopped
from asr_core.records import status
from asr_core.storage import disk
from asr_core.system import processes
from asr_core.system.oom import describe_oom, is_out_of_memory


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise an `Ended` in place of an error from a stop signal, an OOM or a full disk."""
    try:
        with processes.ending_as_stop():
            yield
    except Ended:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            processes.lift_memory_cap()
            raise Stopped(describe_oom(current_rank(), error)) from error
        failure = disk.as_failure(error)
        if failure:
            raise failure from error
        raise


@contextmanager
def record_early_ending(exp_dir: Path | None) -> Iterator[None]:
    """Translate the block's errors, and write them to the status in `exp_dir` unless it is None.

    This is for a training run that has not recorded its own ending, because that came before it
    held the folder, or because its rank 0 is gone.
    """
    before = status.read_status(exp_dir) if exp_dir else {}
    try:
        with translate_errors():
            yield
    except Exception as error:
        after = status.read_status(exp_dir) if exp_dir else {}
        if exp_dir and (after == before or after.get("status") == status.RUNNING):
            ending = error if isinstance(error, Ended) else Failed(describe_bug(error))
            status.write_status_if_free(exp_dir, ending.status, str(ending))
        raise


def describe_bug(error: Exception) -> str:
    """Return the type and the text of an unforeseen `error`."""
    return f"{type(error).__name__}: {error}"
