"""The output of commands that make audio, which is kept so that each is run once."""

import hashlib
import json
import logging
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asr_core import files, kept
from asr_core.audio import Source, Unreadable, survey

log = logging.getLogger(__name__)
FOLDER = "commands"  # in prepared_dir
LIST = "commands.jsonl"  # in a set: the outputs that it uses
_OUTPUT = "audio"


def output_of(command: str, where: Path, folder: Path) -> Path | Unreadable:
    """Run `command` in `where`, unless its output is in `folder` and whole."""

    def write(path: Path) -> None:
        with path.open("wb") as output, _blaming_a_full_disk(path.parent):
            streams: Any = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            shell = ["bash", "-o", "pipefail", "-c", command]
            subprocess.run(shell, cwd=where, stdout=output, check=True, **streams)

    name = hashlib.sha256(f"{where}\0{command}".encode()).hexdigest()[:24]
    try:
        return kept.make_once(folder.absolute() / name, _OUTPUT, write, _check)
    except subprocess.CalledProcessError as error:
        said = " ".join(error.stderr.decode(errors="replace").split())[-200:]
        reason = f"`{command}` has failed with status {error.returncode}: {said}"
        return Unreadable(reason, cause="failed command")


def describe(command: str, where: Path, output: Path) -> str:
    """A line of a set's list."""
    found = output.stat()
    line = [command, str(where.absolute()), str(output), found.st_size, found.st_mtime_ns]
    return json.dumps(line) + "\n"


def mend_outputs(set_folder: Path) -> str | None:
    """Run again the set's commands whose output is damaged; return what that cannot mend.

    Only the first outputs are read. The others are trusted while they have their size and time.
    """
    if not (set_folder / LIST).exists():
        return None
    folder, total = set_folder.parent / FOLDER, 0
    with (set_folder / LIST).open(encoding="utf-8") as lines:
        for command, where, output, size, time in map(json.loads, lines):
            total += size
            if total > kept.ALWAYS_READ_BYTES and files.stamp(Path(output)) == (size, time):
                continue
            if not kept.damage(Path(output).parent, _OUTPUT, _check):
                continue
            if Path(output).parent.parent != folder.absolute():  # prepared_dir has moved
                return f"{output} is missing or damaged"
            if isinstance(result := output_of(command, Path(where), folder), Unreadable):
                Path(output).unlink(missing_ok=True)  # to be set aside, and not trained on
                log.warning(f"{output} cannot be made again: {result.reason}")
    return None


def _check(path: Path) -> None:
    """For the outputs that have no checksum, which are those of releases before 0.5."""
    if isinstance(header := survey(Source(path), trusts_header=True), Unreadable):
        raise ValueError(header.reason)
    if header.damage:
        raise ValueError(header.damage.reason)


@contextmanager
def _blaming_a_full_disk(folder: Path) -> Iterator[None]:
    """A command's status does not say why it has failed, so a write of our own finds that out."""
    try:
        yield
    except subprocess.CalledProcessError:
        with (folder / "trial").open("wb") as trial:
            trial.write(os.urandom(1 << 16))
            trial.flush()
            os.fsync(trial.fileno())
        raise
