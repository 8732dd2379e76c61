"""Telling the format of a file or a folder of transcripts, and reading it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from asr_core.corpora import ReadOptions, parquet
from asr_core.corpora.records import has_records
from asr_core.corpora.transcribed import list_label_tables
from asr_core.errors import Refused
from asr_core.scoring import manifests, sclite_formats, subtitles, text_formats
from asr_core.scoring.item import Item
from asr_core.storage.lines import read_lines

# Where a folder has a recording in several formats, the first of these is read.
_OUTPUT_SUFFIXES = (".txt", ".json", ".ctm", ".vtt", ".srt")
_JSON_OBJECT = re.compile(r'\{\s*(?:"|$)|\[\s*(?:\{|$)')


@dataclass
class Source:
    """A file or a folder of references, or of one system's hypotheses.

    Attributes:
        path: The file or the folder.
        is_hypothesis: Whether a column of predictions, if there is one, wins over the transcript.
        options: The names of a manifest's columns, where they are unusual.
    """

    path: Path
    is_hypothesis: bool = False
    options: ReadOptions = field(default_factory=ReadOptions)

    @cached_property
    def format(self) -> str:
        """The name of the format, such as `manifest`, `text`, `trn`, `stm` or `ctm`."""
        path = self.path
        if not path.exists():
            raise Refused(f"{path} does not exist. Check the path.")
        if path.is_dir():
            if manifests.is_manifest(path, self.options):
                return "manifest"
            if list_label_tables(path) and not any(_list_outputs(path)):
                return "manifest"
            return "kaldi text" if (path / "text").is_file() else "folder"
        if not path.is_file():
            raise Refused(f"{path} is a pipe or a device, and must be read twice. Save it first.")
        if parquet.is_parquet(path):
            return "manifest"
        if subtitles.is_subtitle_file(path):
            return "subtitles"
        if _has_objects(path):
            return "manifest" if manifests.is_manifest(path, self.options) else "objects"
        if not has_records(path) and manifests.is_manifest(path, self.options):
            return "manifest"
        if manifests.find_id_column(path, self.options):
            return "table"
        if text_formats.has_windows(path):
            return "windows"
        if text_formats.has_two_cells(path) and path.suffix.lower() not in (".trn", ".stm"):
            return "text"
        return sclite_formats.detect_format(path) or "text"

    def read(self) -> Iterator[Item]:
        """Yield the transcripts with the reader of the format."""
        readers_with_options = {
            "manifest": manifests.read_manifest,
            "objects": manifests.read_objects,
            "table": manifests.read_table_of_ids,
        }
        if self.format in readers_with_options:
            read = readers_with_options[self.format]
            return read(self.path, self.options, is_hypothesis=self.is_hypothesis)
        if self.format == "kaldi text":
            return text_formats.read_text(self.path / "text")
        if self.format == "folder":
            return self._read_folder()
        readers = {
            "subtitles": subtitles.read_subtitles,
            "windows": text_formats.read_windows,
            "text": text_formats.read_text,
            "trn": sclite_formats.read_trn,
            "stm": sclite_formats.read_stm,
            "ctm": sclite_formats.read_ctm,
        }
        return readers[self.format](self.path)

    def _read_folder(self) -> Iterator[Item]:
        """Read what `asr transcribe -o` writes. A file's path there is that of its recording."""
        is_empty = True
        for path in _list_outputs(self.path):
            is_empty = False
            items = list(islice(Source(path, self.is_hypothesis).read(), 2))
            lacks_an_id = path.suffix == ".txt" and not _begins_with_an_id(path)
            if items[1:] or lacks_an_id:
                raise Refused(
                    f"{path} is not the transcript of one recording as `asr transcribe -o` writes "
                    f"it, and {self.path} is no Kaldi directory. Name the file to be scored."
                )
            name = str(path.relative_to(self.path).with_suffix(""))
            yield Item(name, items[0].wording if items else [], str(path), recording=name)
        if is_empty:
            raise Refused(
                f"{self.path} holds no transcripts: neither a Kaldi directory's `text`, nor files "
                f"that end in {', '.join(_OUTPUT_SUFFIXES)}."
            )


def _has_objects(path: Path) -> bool:
    """Return whether the file is JSON or YAML. A trn line may begin with a brace too."""
    for _, line in read_lines(path):
        if line.startswith(("{", "[")):
            return bool(_JSON_OBJECT.match(line))
        return has_records(path)
    return False


def _begins_with_an_id(path: Path) -> bool:
    """Return whether a tab, or the file's name, sets the first word apart from the transcript."""
    file_id = "_".join(path.stem.split())
    for _, line in read_lines(path):
        return "\t" in line or line.split()[0] in (file_id, Path(file_id).stem)
    return True


def _list_outputs(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        chosen: dict[str, Path] = {}
        for suffix in reversed(_OUTPUT_SUFFIXES):
            chosen |= {path.stem: path for path in paths if path.suffix == suffix}
        yield from chosen.values()
