"""Saving the picture of `asr report` without replacing a file that it has not drawn."""

import io
import itertools
import os
from pathlib import Path

from matplotlib.figure import Figure

from asr_core.errors import Refused
from asr_core.storage import files

_CREATOR = "asr-core's asr report"
_MARKED_FORMATS = ("png", "svg", "pdf", "eps", "ps")  # matplotlib notes a creator in these.


def choose_picture(given: Path | None) -> Path:
    """Return the file to draw in, or refuse a `given` one that `asr report` has not drawn.

    The default is report.png, or report-2.png and so on if that is taken.
    """
    if given is None:
        numbered = (Path(f"report-{number}.png") for number in itertools.count(2))
        candidates = itertools.chain([Path("report.png")], numbered)
        return next(path for path in candidates if _may_write(path))
    path = given if given.suffix else Path(f"{given}.png")
    if not _may_write(path):
        raise Refused(
            f"{path} exists, and is not marked as a picture of `asr report`. Delete it, or set "
            "another --picture."
        )
    return path


def save_picture(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` in the format of its suffix, marked as this command's."""
    file_format = path.suffix[1:].lower()
    metadata = {"Creator": _CREATOR} if file_format in _MARKED_FORMATS else None
    content = io.BytesIO()
    try:
        figure.savefig(content, format=file_format, dpi=110, metadata=metadata)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path.resolve(), content.getvalue())
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot write {path}: {error}. Set another --picture.") from error


def _may_write(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    is_readable = path.is_file() and os.access(path, os.R_OK)
    is_picture = is_readable and path.suffix[1:].lower() in _MARKED_FORMATS
    return is_picture and _CREATOR.encode() in path.read_bytes()
