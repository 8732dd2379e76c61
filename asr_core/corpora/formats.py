"""Telling a manifest's format, and which files it consists of."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from asr_core.corpora import fairseq, kaldi, lhotse, nemo, table
from asr_core.corpora.archives import Archives
from asr_core.corpora.entry import AudioAlone, Entry, ReadOptions
from asr_core.corpora.folder import read_folder
from asr_core.corpora.records import has_records, read_records
from asr_core.errors import Refused


def checked(path: Path) -> Path:
    """The path that stands for the manifest, whichever of its files has been named."""
    if not path.exists():
        raise Refused(f"{path} does not exist. Check data.train, data.dev and data.test.")
    if not (path.is_dir() or path.is_file()):
        raise Refused(f"{path} is a pipe or a device, and must be read twice. Save it as a file.")
    if (path / nemo.TARRED_MANIFEST).is_file() and not (path / "wav.scp").exists():
        return path / nemo.TARRED_MANIFEST
    is_kaldis = path.name in kaldi.FILES and path.with_name("wav.scp").is_file()
    return path.parent if is_kaldis else path


def files_of(path: Path) -> list[Path]:
    """Those whose contents say what the utterances are."""
    if path.is_dir():
        parts = _shards(path) or [path / name for name in (*kaldi.FILES, kaldi.SIDES)]
    else:
        parts = list(_pair(path, is_needed=False) or [path, fairseq.transcripts_of(path)])
    return [each for each in parts if each.is_file()]


def more_inputs(path: Path) -> list[Path]:
    """The archives in which utterances are looked up. They may be large, and may be missing."""
    if path.is_dir() and not _shards(path):
        return []
    shards = _shards(path) if path.is_dir() else [path]
    in_shar = (lhotse.archive_of(x, field) for x in shards for field in ("recording", "features"))
    return [*filter(None, in_shar), *nemo.archives_of(path)]


def is_of_audio(path: Path, options: ReadOptions) -> bool:
    """Whether it is a folder that stands for all the recordings in it."""
    is_bare = path.is_dir() and not (path / "wav.scp").exists() and not _shards(path)
    return is_bare and isinstance(options, AudioAlone)


def entries(path: Path, options: ReadOptions) -> Iterator[Entry]:
    needs_text = not isinstance(options, AudioAlone)
    if is_of_audio(path, options):
        return read_folder(path)
    if path.is_dir():
        shards = _shards(path)
        return _of_records(path, shards, options) if shards else kaldi.read_kaldi(path, needs_text)
    if has_records(path):
        return _of_records(path, [path], options)
    if not table.has_header(path, options) and fairseq.is_fairseq(path):
        return fairseq.read_fairseq(path, needs_text)
    return table.read_table(path, options)


def _shards(folder: Path) -> list[Path]:
    return [] if (folder / "wav.scp").exists() else lhotse.shards_in(folder)


def _pair(path: Path, *, is_needed: bool) -> tuple[Path, Path] | None:
    if not {"recordings", "supervisions"} & set(re.split(r"[\W_]", path.name)):
        return None
    _, first = next(read_records(path), ("", {})) if has_records(path) else ("", {})
    return lhotse.pair_of(path, first, is_needed=is_needed)


def _of_records(path: Path, files: list[Path], options: ReadOptions) -> Iterator[Entry]:
    with closing(sqlite3.connect("")) as database:  # on the disk, as there may be millions
        archives = Archives(database)
        cuts, others = (
            lhotse.CutReader(database, archives),
            nemo.NemoReader(path, options, archives),
        )
        for file in files:
            pair = _pair(file, is_needed=not isinstance(options, AudioAlone))
            for where, record in cuts.cuts_of(*pair) if pair else read_records(file):
                if isinstance(options, AudioAlone):
                    record = lhotse.heard_whole(record)
                if lhotse.is_cut(record):
                    yield from cuts.entries(file, where, record)
                else:
                    yield others.entry(where, record)
        yield from cuts.finish(path)
