"""Whether the last start died on the accelerated path, as opposed to being pre-empted.

A rank on the path keeps a file open, in which a fatal signal or an error leaves its cause. kill -9
leaves it empty. That is what a scheduler does, so it counts only if it comes twice in one place.
"""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asr_core.errors import Ended
from asr_core.oom import is_out_of_memory

_PREFIX = "accelerated-"
_KILLS_IN_ONE_PLACE = 2


def last_death(folder: Path, deaths_in_one_place: int) -> str | None:
    """What became of the last start, if that speaks against the path. It tells only once."""
    causes = []
    for path in folder.glob(f"{_PREFIX}*"):
        causes.append(path.read_text(errors="replace").partition("\n")[0])
        path.unlink()
    if any(causes):
        return f"the last start died on it ({max(causes)[:200]})"
    if causes and deaths_in_one_place >= _KILLS_IN_ONE_PLACE:
        return f"{deaths_in_one_place} starts have been killed on it in the same place"
    return None


@contextmanager
def watched(folder: Path, rank: int) -> Iterator[None]:
    path, was_enabled = folder / f"{_PREFIX}{rank}", faulthandler.is_enabled()
    with path.open("w") as file:
        faulthandler.enable(file, all_threads=False)
        try:
            yield
        except Exception as error:
            if not isinstance(error, Ended) and not is_out_of_memory(error):
                print(f"{type(error).__name__}: {error}", file=file)
            raise
        finally:
            faulthandler.disable()
            if was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            if not file.tell():
                path.unlink(missing_ok=True)
