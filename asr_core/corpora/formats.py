"""Detecting a manifest's format, and the files that it consists of."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from asr_core.corpora import fairseq, kaldi, lhotse, nemo, table
from asr_core.corpora.archives import ArchiveIndex
from asr_core.corpora.entry import Entry, ReadOptions, UntranscribedOptions
from asr_core.corpora.folder import read_folder
from asr_core.corpora.records import Record, has_records, read_records
from asr_core.errors import Refused


def resolve_manifest(path: Path) -> Path:
    """Return the path that stands for a manifest, whichever of its files `path` names."""
    if not path.exists():
        raise Refused(f"{path} does not exist. Check data.train, data.dev and data.test.")
    if not (path.is_dir() or path.is_file()):
        raise Refused(f"{path} is a pipe or a device, and must be read twice. Save it as a file.")
    if (path / nemo.TARRED_MANIFEST).is_file() and not (path / "wav.scp").exists():
        return path / nemo.TARRED_MANIFEST
    is_kaldi_file = path.name in kaldi.FILES and path.with_name("wav.scp").is_file()
    return path.parent if is_kaldi_file else path


def list_files(path: Path) -> list[Path]:
    """Return the files whose contents define the utterances of the manifest at `path`."""
    if path.is_dir():
        files = _list_shards(path) or [path / name for name in (*kaldi.FILES, kaldi.SIDES)]
    else:
        pair = _find_lhotse_pair(path, is_required=False)
        files = list(pair) if pair else [path, fairseq.find_transcripts(path)]
    return [file for file in files if file.is_file()]


def list_archives(path: Path) -> list[Path]:
    """Return the archives that the manifest at `path` refers to. They may be large, or missing."""
    shards = _list_shards(path) if path.is_dir() else [path]
    if not shards:
        return []
    archives = []
    for shard in shards:
        for field in ("recording", "features"):
            archive = lhotse.find_shar_archive(shard, field)
            if archive:
                archives.append(archive)
    return archives + nemo.list_archives(path)


def is_audio_folder(path: Path, options: ReadOptions) -> bool:
    """Return True if, under `options`, `path` is a folder that stands for all its recordings."""
    has_no_manifest = path.is_dir() and not (path / "wav.scp").exists() and not _list_shards(path)
    return has_no_manifest and isinstance(options, UntranscribedOptions)


def read_entries(path: Path, options: ReadOptions) -> Iterator[Entry]:
    """Return the entries of the manifest at `path`, read under `options` by its format's reader."""
    needs_text = not isinstance(options, UntranscribedOptions)
    if is_audio_folder(path, options):
        return read_folder(path)
    if path.is_dir():
        shards = _list_shards(path)
        if shards:
            return _read_objects(path, shards, options)
        return kaldi.read_kaldi(path, needs_text)
    if has_records(path):
        return _read_objects(path, [path], options)
    if not table.has_header(path, options) and fairseq.is_fairseq(path):
        return fairseq.read_fairseq(path, needs_text)
    return table.read_table(path, options)


def _list_shards(folder: Path) -> list[Path]:
    return [] if (folder / "wav.scp").exists() else lhotse.list_shards(folder)


def _find_lhotse_pair(path: Path, *, is_required: bool) -> tuple[Path, Path] | None:
    if not {"recordings", "supervisions"} & set(re.split(r"[\W_]", path.name)):
        return None
    first: Record = {}
    if has_records(path):
        _, first = next(read_records(path), ("", {}))
    return lhotse.find_pair(path, first, is_required=is_required)


def _read_objects(path: Path, files: list[Path], options: ReadOptions) -> Iterator[Entry]:
    """Read files of JSON or YAML, in which each object is a lhotse cut or one utterance."""
    needs_text = not isinstance(options, UntranscribedOptions)
    # A database without a name is a temporary file, which can hold millions of rows.
    with closing(sqlite3.connect("")) as database:
        archives = ArchiveIndex(database)
        cut_reader = lhotse.CutReader(database, archives)
        nemo_reader = nemo.NemoReader(path, options, archives)
        for file in files:
            pair = _find_lhotse_pair(file, is_required=needs_text)
            records = cut_reader.join_into_cuts(*pair) if pair else read_records(file)
            for where, record in records:
                if not needs_text:
                    record = lhotse.add_full_supervision(record)
                if lhotse.is_cut(record):
                    yield from cut_reader.read(file, where, record)
                else:
                    yield nemo_reader.read(where, record)
        yield from cut_reader.finish(path)
