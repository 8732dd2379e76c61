"""A manifest of any format, written again as a table of the utterances that are to stay."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile

from asr_core.audio import Unreadable
from asr_core.corpora.columns import is_reserved, plain
from asr_core.corpora.utterance import Utterance
from asr_core.data.cuts import ACCESS, Cut, file_of
from asr_core.errors import Refused
from asr_core.inference.align.audit import Checked, load
from asr_core.inference.table import as_csv
from asr_core.storage import files

MAX_MISFIT = 0.1
_OURS = ["id", "path", "start", "end", "channel", "speaker", "language", "text"]
_Row = dict[str, str | float]


class _Table:
    """What a table cannot point to, such as audio in an archive, is saved in `audio_folder`."""

    def __init__(self, audio_folder: Path, partial: Path, scratch: Path) -> None:
        self.rows: list[_Row] = []
        self._audio_folder, self._partial, self._scratch = audio_folder, partial, scratch

    def add(self, utterance: Utterance, cut: Cut) -> None:
        row: _Row = {}
        for name, value in (utterance.columns or {}).items():
            # Under its own name a column such as `sentence` would be taken for ours.
            name = f"original_{name}" if is_reserved(name) else name
            row[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        said = {"speaker": utterance.speaker, "language": utterance.language}
        row |= {name: value for name, value in said.items() if value}
        if (place := self._place(cut)) is None:
            place = {"path": self._save(cut)}
        if "channel" in place or utterance._place.side is not None:
            row = {name: value for name, value in row.items() if plain(name) != "channel"}
        self.rows.append(row | place | {"id": utterance.id, "text": utterance.text})

    def _place(self, cut: Cut) -> _Row | None:
        recording, path = cut["recording"], file_of(cut)
        is_inside = any(span for span, _ in cut.get("custom", {}).get(ACCESS, ()))
        if is_inside or len(recording["sources"]) > 1 or path.is_relative_to(self._scratch):
            return None
        place: _Row = {"path": str(path)}
        if cut["duration"] != recording["duration"]:
            place |= {"start": cut["start"], "end": cut["start"] + cut["duration"]}
        if np.atleast_1d(cut["channel"]).tolist() == recording["channel_ids"]:
            return place
        return place | {"channel": "AB"[cut["channel"]]} if cut["channel"] in (0, 1) else None

    def _save(self, cut: Cut) -> str:
        if isinstance(recording := load(cut), Unreadable):
            raise Refused(f"The audio of {cut['id']} can no longer be read: {recording.reason}")
        name, samples = f"{len(self.rows):08d}.flac", np.concatenate(list(recording.blocks))
        soundfile.write(self._partial / name, samples, recording.rate, "PCM_24")
        return str(self._audio_folder / name)


def cleaning(
    checked: Iterable[Checked], path: Path, max_misfit: float, scratch: Path
) -> Iterator[Checked]:
    """Passes all on, and then writes the table. The output of commands is in `scratch`."""
    audio_folder = files.fitting(path.absolute().with_name(f"{path.stem}-audio"))
    _require_new(path)
    files.require_unused(audio_folder)
    files.make_folder(audio_folder.parent, "the cleaned table")
    with files.adding_to(audio_folder) as partial:
        table = _Table(audio_folder, partial, scratch)
        for each in checked:
            if each.utterance and each.cut and (each.finding.misfit or 0) <= max_misfit:
                table.add(each.utterance, each.cut)
            yield each
        _require_new(path)  # an audit can take hours
    used = {"path": None, "text": None} | {name: None for row in table.rows for name in row}
    columns = [*(x for x in _OURS if x in used), *(x for x in used if x not in _OURS)]
    files.write_text(path, as_csv(columns, table.rows))


def _require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise Refused(f"{path} exists. Name a new file for the cleaned table.")
