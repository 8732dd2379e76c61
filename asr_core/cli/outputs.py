"""The folder that `asr transcribe` writes to, which knows what is done."""

import hashlib
import json
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from asr_core import files
from asr_core.errors import Refused

RECORD = ".transcribed.jsonl"


def output_names(recordings: dict[Path, Path]) -> dict[Path, str]:
    """Each one's path within its folder, without the suffix. Where two agree, more of it stays."""
    names = {path: str(inner.with_suffix("")) for path, inner in recordings.items()}
    for longer in (lambda x: str(recordings[x]), lambda x: str(x.resolve()).lstrip("/")):
        counts = Counter(names.values())
        names = {path: longer(path) if counts[x] > 1 else x for path, x in names.items()}
    return names


def stamp(path: Path) -> list[int] | None:
    """Tells a file from its earlier contents, without reading it."""
    with suppress(OSError):
        return [(found := path.stat()).st_size, found.st_mtime_ns]
    return None


class Outputs:
    """A file is replaced only if it is as we wrote it, and its recording or `settings` are new."""

    def __init__(self, folder: Path, settings: str) -> None:
        files.make_folder(folder, "--output")
        self._folder, self._settings = folder, settings
        self._records = defaultdict[str, dict[str, dict[str, object]]](dict)
        with suppress(FileNotFoundError), (folder / RECORD).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, LookupError, TypeError):  # torn by a kill
                    record = json.loads(line)
                    self._records[record["output"]][record["sha256"]] = record

    def state(self, name: str, audio: Path) -> str:
        """missing, done, outdated, or edited, which is also any file that is not ours."""
        if not (path := self._folder / name).exists():
            return "missing"
        if not path.is_file() or not (record := self._records[name].get(files.sha256(path))):
            return "edited"
        if record.get("stamp") == stamp(audio):
            return "done" if record.get("settings") == self._settings else "outdated"
        if record.get("audio") != str(audio.resolve()):
            raise Refused(f"{path} is the transcript of {record.get('audio')}. Move it away.")
        return "outdated"

    def write(self, name: str, text: str, audio: Path, read_at: list[int] | None) -> None:
        """`read_at` is the recording's stamp from before it was read, as it may be growing."""
        digest = hashlib.sha256(text.encode()).hexdigest()
        record = {"output": name, "sha256": digest, "audio": str(audio.resolve())}
        # The record comes first, so that no kill leaves a file that seems to be somebody else's.
        with (self._folder / RECORD).open("a") as lines:
            lines.write("\n" + json.dumps(record | {"stamp": read_at, "settings": self._settings}))
        files.make_folder((self._folder / name).parent, "--output")
        files.write_text(self._folder / name, text)
