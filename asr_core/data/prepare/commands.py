"""A cache of the output of shell commands that write audio, so that each is run once."""

import hashlib
import json
import logging
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asr_core.audio import Unreadable
from asr_core.storage import cache, files

log = logging.getLogger(__name__)
FOLDER = "commands"  # in prepared_dir
LIST = "commands.jsonl"  # in a set: the outputs that it uses
_OUTPUT = "audio"
_INPUTS = "inputs.json"
_WORDS = re.compile(r"""(?:'([^']*)'|"([^"]*)"|((?:\\.|[^\s'"|;&<>()=])+))""")
_Stamps = dict[str, list[int]]  # by path


def run_cached(command: str, cwd: Path, folder: Path) -> Path | Unreadable:
    """Return a file with a command's output. It is run unless its input files are unchanged.

    Args:
        command: A shell command that writes audio to its standard output.
        cwd: The folder to run it in.
        folder: The cache.
    """

    def write(path: Path) -> None:
        before = _read_stamps(_find_named_files(command, cwd))
        with path.open("wb") as output, _detect_full_disk(path.parent):
            subprocess.run(
                ["bash", "-o", "pipefail", "-c", command],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                check=True,
            )
        # A file that the command has written to, such as a log, is no input.
        inputs = {
            name: stamp for name, stamp in _read_stamps(before).items() if stamp == before[name]
        }
        path.with_name(_INPUTS).write_text(json.dumps(inputs))

    def is_current(path: Path) -> bool:
        inputs = files.read_json_or(path.with_name(_INPUTS), None)
        return inputs is not None and not _have_changed(inputs)

    name = hashlib.sha256(f"{cwd}\0{command}".encode()).hexdigest()[:24]
    try:
        return cache.get_or_create(folder.absolute() / name, _OUTPUT, write, is_current=is_current)
    except subprocess.CalledProcessError as error:
        message = " ".join(error.stderr.decode(errors="replace").split())[-200:]
        reason = f"`{command}` has failed with status {error.returncode}: {message}"
        return Unreadable(reason, cause="failed command")


def describe(command: str, cwd: Path, output: Path) -> str:
    """Return the line of a set's list for a `command` that has run in `cwd` and given `output`."""
    size, time = files.size_and_mtime(output) or (0, 0)
    inputs = files.read_json_or(output.with_name(_INPUTS), {})
    return json.dumps([command, str(cwd.absolute()), str(output), size, time, inputs]) + "\n"


def have_inputs_changed(set_folder: Path) -> bool:
    """Return True if a file that a command of `set_folder` names has changed since it was run."""
    with (set_folder / LIST).open(encoding="utf-8") as lines:
        return any(_have_changed(json.loads(line)[-1]) for line in lines)


def repair_outputs(set_folder: Path) -> str | None:
    """Run again the commands of `set_folder` whose output is damaged.

    Only the first outputs are read. The others are trusted while they have their size and time.

    Returns:
        A problem that takes preparing the set again, or None.
    """
    folder = set_folder.parent / FOLDER
    total_bytes = 0
    with (set_folder / LIST).open(encoding="utf-8") as lines:
        for command, cwd, output, size, time, _ in map(json.loads, lines):
            total_bytes += size
            if total_bytes > cache.ALWAYS_READ_BYTES and files.size_and_mtime(Path(output)) == (
                size,
                time,
            ):
                continue
            if not cache.verify(Path(output).parent, _OUTPUT):
                continue
            if Path(output).parent.parent != folder.absolute():  # `prepared_dir` has moved.
                return f"{output} is missing or damaged"
            result = run_cached(command, Path(cwd), folder)
            if isinstance(result, Unreadable):
                Path(output).unlink(missing_ok=True)  # It is to be set aside, and not trained on.
                log.warning(f"{output} cannot be made again: {result.reason}")
    return None


def _find_named_files(command: str, cwd: Path) -> list[str]:
    """Return the words of a command that are paths of files."""
    paths = []
    for single_quoted, double_quoted, bare in _WORDS.findall(command):
        word = single_quoted or double_quoted or re.sub(r"\\(.)", r"\1", bare)
        path = os.path.join(cwd.absolute(), os.path.expanduser(word))
        if os.path.isfile(path):
            paths.append(path)
    return paths


def _read_stamps(paths: Iterable[str]) -> _Stamps:
    """Return the files' sizes and times. They include the ctime, which no archive can set back."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            stamps[path] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return stamps


def _have_changed(inputs: _Stamps) -> bool:
    # A file that has gone is no change, since the output may be all that is left of it.
    return any(stamp != inputs[path] for path, stamp in _read_stamps(inputs).items())


@contextmanager
def _detect_full_disk(folder: Path) -> Iterator[None]:
    """Raise the disk's own error if a command fails because it is full, which no status says."""
    try:
        yield
    except subprocess.CalledProcessError:
        with (folder / "trial").open("wb") as trial:
            trial.write(os.urandom(1 << 16))
            trial.flush()
            os.fsync(trial.fileno())
        raise
