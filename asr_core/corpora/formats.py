"""Detecting a manifest's format, and the files that it consists of."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PurePath

from asr_core.corpora import (
    aishell,
    fairseq,
    gigaspeech,
    kaldi,
    layouts,
    lhotse,
    nemo,
    parquet,
    stm,
    table,
)
from asr_core.corpora.archives import ArchiveIndex
from asr_core.corpora.entry import Entry, ReadOptions, UntranscribedOptions
from asr_core.corpora.folder import read_folder
from asr_core.corpora.records import Record, has_records, read_records
from asr_core.corpora.selection import Selection, find_split
from asr_core.corpora.unknown import refuse_known_text
from asr_core.errors import Refused


def list_files(path: Path) -> list[Path]:
    """Return the files whose contents define the utterances of the manifest at `path`."""
    if path.is_dir():
        files = _list_shards(path) or [path / name for name in (*kaldi.FILES, kaldi.SIDES)]
    elif parquet.is_parquet(path):
        files = []  # It may hold the audio, and so is among the archives.
    else:
        pair = _find_lhotse_pair(path, is_required=False)
        files = list(pair) if pair else [path, fairseq.find_transcripts(path)]
    return [file for file in files if file.is_file()]


def list_archives(path: Path) -> list[Path]:
    """Return what else the manifest at `path` depends on. That may be large, or missing."""
    if parquet.is_parquet(path):
        return [path]
    if aishell.is_list(path):
        return list(aishell.list_split_folders(path).values())
    # A folder may hold a table for each recording, and must not be listed again for each of them.
    if path.is_file() and not has_records(path):
        return []
    shards = _list_shards(path) if path.is_dir() else [path]
    if not shards:
        return []
    archives = []
    for shard in shards:
        for field in lhotse.SHAR_FIELDS:
            archive = lhotse.find_shar_archive(shard, field)
            if archive:
                archives.append(archive)
    return archives + nemo.list_archives(path)


def is_audio_folder(path: Path) -> bool:
    """Return True if the manifest `path` is a folder that stands for all its recordings."""
    return path.is_dir() and not (path / "wav.scp").exists() and not _list_shards(path)


def read_entries(selection: Selection, options: ReadOptions) -> Iterator[Entry]:
    """Return the entries of `selection`, read under `options` by its format's reader."""
    path = selection.path
    if gigaspeech.is_list(path):
        return gigaspeech.read_gigaspeech(selection)
    if aishell.is_list(path):
        return aishell.read_aishell(selection, options)
    entries = _read_whole(path, options)
    return _select_by_folder(entries, selection.subset) if selection.subset else entries


def _read_whole(path: Path, options: ReadOptions) -> Iterator[Entry]:
    needs_text = not isinstance(options, UntranscribedOptions)
    if is_audio_folder(path):
        return read_folder(path)
    if path.is_dir():
        shards = _list_shards(path)
        if shards:
            return _read_objects(path, shards, options)
        return kaldi.read_kaldi(path, needs_text)
    if parquet.is_parquet(path):
        return parquet.read_parquet(path, options)
    if has_records(path):
        refuse_known_text(path)
        return _read_objects(path, [path], options)
    if not table.has_header(path, options):
        if fairseq.is_fairseq(path):
            return fairseq.read_fairseq(path, needs_text)
        if stm.is_stm(path):
            return stm.read_stm(path)
        layout = layouts.find_layout(path)
        if layout:
            return layouts.read_list(path, layout, options)
        refuse_known_text(path)
    return table.read_table(path, options)


def _select_by_folder(entries: Iterator[Entry], split: str) -> Iterator[Entry]:
    """Keep the entries of an audiofolder whose recordings lie in the folder of `split`."""
    for entry in entries:
        own_split = find_split(PurePath(entry.audio.replace("\\", "/")).parent)
        if own_split is None and not entry.may_be_a_note:
            raise Refused(
                f"{entry.where}: {entry.audio} is in no folder of a split, as other recordings "
                "are. Move it to one, or name the list itself to take all its rows."
            )
        if own_split == split:
            yield entry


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
