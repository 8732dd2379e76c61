"""The output of commands that make audio, which is kept so that each is run once."""

import hashlib
import json
import logging
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from asr_core.audio import Unreadable
from asr_core.storage import cache, files

log = logging.getLogger(__name__)
FOLDER = "commands"  # in prepared_dir
LIST = "commands.jsonl"  # in a set: the outputs that it uses
_OUTPUT, _INPUTS = "audio", "inputs.json"
_WORDS = re.compile(r"""(?:'([^']*)'|"([^"]*)"|((?:\\.|[^\s'"|;&<>()=])+))""")
_Stamps = dict[str, list[int]]  # by path


def output_of(command: str, where: Path, folder: Path) -> Path | Unreadable:
    """Run `command` in `where`, unless `folder` has its whole output for the same input files."""

    def write(path: Path) -> None:
        before = _stamps(_named_files(command, where))
        with path.open("wb") as output, _blaming_a_full_disk(path.parent):
            streams: Any = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
            shell = ["bash", "-o", "pipefail", "-c", command]
            subprocess.run(shell, cwd=where, stdout=output, check=True, **streams)
        # A file that the command has written to, such as a log, is no input.
        inputs = {name: now for name, now in _stamps(before).items() if now == before[name]}
        path.with_name(_INPUTS).write_text(json.dumps(inputs))

    def is_current(path: Path) -> bool:
        inputs = files.read_json_or(path.with_name(_INPUTS), None)
        return inputs is not None and not _have_changed(inputs)

    name = hashlib.sha256(f"{where}\0{command}".encode()).hexdigest()[:24]
    try:
        return cache.get_or_create(folder.absolute() / name, _OUTPUT, write, is_current=is_current)
    except subprocess.CalledProcessError as error:
        said = " ".join(error.stderr.decode(errors="replace").split())[-200:]
        reason = f"`{command}` has failed with status {error.returncode}: {said}"
        return Unreadable(reason, cause="failed command")


def describe(command: str, where: Path, output: Path) -> str:
    """A line of a set's list."""
    size, time = files.stamp(output) or (0, 0)
    line = [command, str(where.absolute()), str(output), size, time]
    return json.dumps([*line, files.read_json_or(output.with_name(_INPUTS), {})]) + "\n"


def has_new_inputs(set_folder: Path) -> bool:
    """Whether a file that one of the set's commands names has changed since it was run."""
    with (set_folder / LIST).open(encoding="utf-8") as lines:
        return any(_have_changed(json.loads(line)[-1]) for line in lines)


def mend_outputs(set_folder: Path) -> str | None:
    """Run again the set's commands whose output is damaged; return what that cannot mend.

    Only the first outputs are read. The others are trusted while they have their size and time.
    """
    folder, total = set_folder.parent / FOLDER, 0
    with (set_folder / LIST).open(encoding="utf-8") as lines:
        for command, where, output, size, time, _ in map(json.loads, lines):
            total += size
            if total > cache.ALWAYS_READ_BYTES and files.stamp(Path(output)) == (size, time):
                continue
            if not cache.verify(Path(output).parent, _OUTPUT):
                continue
            if Path(output).parent.parent != folder.absolute():  # prepared_dir has moved
                return f"{output} is missing or damaged"
            if isinstance(result := output_of(command, Path(where), folder), Unreadable):
                Path(output).unlink(missing_ok=True)  # to be set aside, and not trained on
                log.warning(f"{output} cannot be made again: {result.reason}")
    return None


def _named_files(command: str, where: Path) -> list[str]:
    words = (x or y or re.sub(r"\\(.)", r"\1", bare) for x, y, bare in _WORDS.findall(command))
    paths = (os.path.join(where.absolute(), os.path.expanduser(word)) for word in words)
    return [path for path in paths if os.path.isfile(path)]


def _stamps(paths: Iterable[str]) -> _Stamps:
    """The time of the last change of any kind is among them, which no archive can set back."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            found = os.stat(path)
            stamps[path] = [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return stamps


def _have_changed(inputs: _Stamps) -> bool:
    """A file that has gone is no change, since the output may be all that is left of it."""
    return any(now != inputs[path] for path, now in _stamps(inputs).items())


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
