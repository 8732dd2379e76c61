"""Detecting that the last start crashed on the accelerated path, and was not merely pre-empted.

A rank on the path keeps a file open, in which a fatal signal or an error leaves its cause. kill -9
leaves it empty. That is what a scheduler does, so the history of crashes deals with it.
"""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asr_core.errors import Ended
from asr_core.storage import disk
from asr_core.system.oom import is_out_of_memory

_PREFIX = "accelerated-"


def take_last_crash(folder: Path) -> str | None:
    """Describe the crash that the files in `folder` record, if any, and remove those files."""
    causes = []
    for path in folder.glob(f"{_PREFIX}*"):
        causes.append(path.read_text(errors="replace").partition("\n")[0])
        path.unlink()
    return f"the last start died on it ({max(causes)[:200]})" if any(causes) else None


@contextmanager
def record_crashes(folder: Path, rank: int) -> Iterator[None]:
    """Record a crash of this `rank` in a file in `folder`, within this context."""
    path = folder / f"{_PREFIX}{rank}"
    was_enabled = faulthandler.is_enabled()
    with path.open("wb", buffering=0) as file:
        faulthandler.enable(file, all_threads=False)
        try:
            yield
        except Exception as error:
            if not (isinstance(error, Ended) or is_out_of_memory(error) or disk.as_failure(error)):
                with suppress(OSError):
                    file.write(f"{type(error).__name__}: {error}\n".encode(errors="replace"))
            raise
        finally:
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            if not file.tell():
                path.unlink(missing_ok=True)
