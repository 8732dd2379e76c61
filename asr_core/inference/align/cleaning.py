"""Writing the utterances that pass an audit as a CSV table, whatever their manifest's format."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import soundfile

from asr_core.audio import Unreadable
from asr_core.corpora.columns import is_reserved, normalize_name
from asr_core.corpora.utterance import Utterance
from asr_core.data.cuts import ACCESS, Cut, get_main_file
from asr_core.errors import Refused
from asr_core.inference.align.audit import Checked, load_recording
from asr_core.inference.table import as_csv
from asr_core.storage import files

MAX_MISFIT = 0.1
_STANDARD_COLUMNS = ["id", "path", "start", "end", "channel", "speaker", "language", "text"]
_Row = dict[str, str | float]


class _Table:
    """The rows of a cleaned table.

    Audio that a row cannot point to, such as that in an archive, is saved in `staging`, which
    becomes `audio_folder` at the end.
    """

    def __init__(self, audio_folder: Path, staging: Path, scratch: Path) -> None:
        self.rows: list[_Row] = []
        self._audio_folder = audio_folder
        self._staging = staging
        self._scratch = scratch

    def add(self, utterance: Utterance, cut: Cut) -> None:
        row: _Row = {}
        for name, value in (utterance.columns or {}).items():
            # Under its own name a column such as `sentence` would be taken for a standard one.
            name = f"original_{name}" if is_reserved(name) else name
            row[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        labels = {"speaker": utterance.speaker, "language": utterance.language}
        row |= {name: value for name, value in labels.items() if value}
        location = self._locate(cut)
        if location is None:
            location = {"path": self._save(cut)}
        if "channel" in location or utterance._place.side is not None:
            row = {name: value for name, value in row.items() if normalize_name(name) != "channel"}
        self.rows.append(row | location | {"id": utterance.id, "text": utterance.text})

    def _locate(self, cut: Cut) -> _Row | None:
        """Return the cells that point to the audio of `cut`, or None if no cells can."""
        recording = cut["recording"]
        path = get_main_file(cut)
        is_inside = any(span for span, _ in cut.get("custom", {}).get(ACCESS, ()))
        if is_inside or len(recording["sources"]) > 1 or path.is_relative_to(self._scratch):
            return None
        location: _Row = {"path": str(path)}
        if cut["duration"] != recording["duration"]:
            location |= {"start": cut["start"], "end": cut["start"] + cut["duration"]}
        if np.atleast_1d(cut["channel"]).tolist() == recording["channel_ids"]:
            return location
        if cut["channel"] in (0, 1):
            return location | {"channel": "AB"[cut["channel"]]}
        return None

    def _save(self, cut: Cut) -> str:
        recording = load_recording(cut)
        if isinstance(recording, Unreadable):
            raise Refused(f"The audio of {cut['id']} can no longer be read: {recording.reason}")
        name = f"{len(self.rows):08d}.flac"
        samples = np.concatenate(list(recording.blocks))
        soundfile.write(self._staging / name, samples, recording.rate, "PCM_24")
        return str(self._audio_folder / name)


def write_cleaned_table(
    checked: Iterable[Checked], path: Path, max_misfit: float, scratch: Path
) -> Iterator[Checked]:
    """Pass on each finding of an audit, and then write the table of those that pass.

    Args:
        checked: The findings.
        path: The table, which must not exist. Audio that must be copied goes in a folder beside it.
        max_misfit: The highest misfit that passes.
        scratch: The temporary folder with the audio that the manifest's commands have written.
    """
    audio_folder = files.shorten_name(path.absolute().with_name(f"{path.stem}-audio"))
    _require_new(path)
    files.require_unused(audio_folder)
    files.make_folder(audio_folder.parent, "the cleaned table")
    with files.add_files_to(audio_folder) as staging:
        table = _Table(audio_folder, staging, scratch)
        for each in checked:
            if each.utterance and each.cut and (each.finding.misfit or 0) <= max_misfit:
                table.add(each.utterance, each.cut)
            yield each
        _require_new(path)  # An audit can take hours, so the file may have appeared.
    used = dict.fromkeys(chain(["path", "text"], *table.rows))
    columns = [name for name in _STANDARD_COLUMNS if name in used]
    columns += [name for name in used if name not in _STANDARD_COLUMNS]
    files.write_text(path, as_csv(columns, table.rows))


def _require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise Refused(f"{path} exists. Name a new file for the cleaned table.")
