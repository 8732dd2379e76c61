"""From manifests in any format to utterances with unique ids, found files and normalised text."""

import hashlib
import json
import re
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, fields
from functools import cached_property, lru_cache, partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from asr_core.corpora import formats
from asr_core.corpora.entry import NOTE, Entry, ReadOptions, UntranscribedOptions
from asr_core.corpora.finding import find_manifests
from asr_core.corpora.folder import list_recordings
from asr_core.corpora.ids import UniqueIds
from asr_core.corpora.paths import choose_base, locate
from asr_core.corpora.selection import SPLITS, Selection, find_split
from asr_core.corpora.spans import read_header_size, resolve_span
from asr_core.corpora.utterance import LeftOut, Listing, Place, Utterance, features_file
from asr_core.errors import Refused, require_choice
from asr_core.storage import files
from asr_core.text import TextConfig
from asr_core.text.markers import find_recurring_tags

_REVISION = 4  # Raise it when the same files give other utterances, so that sets are made again.
_SAMPLED_ENTRIES = 50
_URL = re.compile(r"\w+://")


class _Bases(NamedTuple):
    """The folders from which a manifest's relative paths start."""

    audio: Path
    features: Path


class _Manifest(NamedTuple):
    """A manifest, with the index of the entry of `data.train` or the like that stands for it."""

    selection: Selection
    part: int
    bases: _Bases


def read_corpus(
    paths: Sequence[str | Path],
    text: TextConfig | None,
    options: ReadOptions,
    *,
    split: str | None = None,
) -> Listing:
    """Return the listing of some manifests. Its key covers their contents and the settings.

    Args:
        paths: Manifests in any of the formats, patterns of them, or the folders of corpora.
        text: The rules that normalise the transcripts. With None, all transcripts are empty and
            none is needed, so a folder of audio will do.
        options: Where the audio is, and what the columns are called.
        split: "train", "dev" or "test": what to take of a corpus that has several splits. With
            None, such a corpus is refused.
    """
    if split is not None:
        require_choice("split", split, SPLITS)
    # `options` may be a whole data config, of which only these fields change what is read.
    settings = {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
    options = ReadOptions(**settings) if text else UntranscribedOptions(**settings)
    manifests = []
    for part, path in enumerate(paths):
        selections = find_manifests(Path(path).expanduser().absolute(), split, options)
        for _, in_one_folder in groupby(selections, _get_folder):
            group = list(in_one_folder)
            bases = _choose_bases(group, options)
            manifests += [_Manifest(selection, part, bases) for selection in group]
    found = [manifest.selection.path for manifest in manifests]
    digests = [files.sha256(file) for path in found for file in formats.list_files(path)]
    digests += [_hash_names(path) for path in found if formats.is_audio_folder(path)]
    stamps = [files.size_and_mtime(file) for path in found for file in formats.list_archives(path)]
    rules = (text.key, text.language) if text else None
    # The home folder is where a path that begins with ~ leads.
    inputs = _REVISION, manifests, digests, stamps, Path.home(), rules, asdict(options)
    key = hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()
    return Listing(key, _Corpus(manifests, text, options).read)


class _Corpus:
    def __init__(
        self, manifests: list[_Manifest], text: TextConfig | None, options: ReadOptions
    ) -> None:
        self._manifests = manifests
        self._text = text
        self._options = options
        self._tags = _RecurringTags(manifests, options)
        self._read_size = lru_cache(50_000)(read_header_size)

    def read(self) -> Iterator[Utterance | LeftOut]:
        with closing(sqlite3.connect("")) as database:
            ids = UniqueIds(database)
            for manifest in self._manifests:
                find_audio = lru_cache(1024)(partial(locate, manifest.bases.audio))
                for entry in formats.read_entries(manifest.selection, self._options):
                    if not (self._text or entry.unusable):
                        entry.text = ""
                    audio = find_audio("" if entry.is_command else entry.audio)
                    resolve_span(entry, audio, self._read_size)
                    yield self._make_utterance(entry, audio, manifest, ids)

    def _make_utterance(
        self, entry: Entry, audio: Path, manifest: _Manifest, ids: UniqueIds
    ) -> Utterance | LeftOut:
        if entry.may_be_a_note and not audio.is_file():
            reason = f"{entry.where} has no words, and {entry.audio!r} is no file"
            return LeftOut(entry.audio, reason, cause=NOTE)
        if entry.text is None and entry.unusable:
            # It is assigned no id, since it may be a copy of an utterance that needs the same one.
            return LeftOut(entry.id or audio.stem, entry.unusable, cause=entry.cause)
        if entry.text is None:
            raise Refused(
                f"{entry.where} has no transcript. Add it, or an empty one for non-speech."
            )
        if entry.is_command and not self._options.allow_commands:
            raise Refused(
                f"{entry.where} gets its audio from a command: {entry.audio[:200]}\n"
                "If you trust the commands in that file, set data.allow_commands=true."
            )
        name, original = ids.assign(entry, audio)
        if original:
            reason = f"{entry.where} repeats the id and the audio of {original}"
            return LeftOut(name, reason, cause="repeated id")
        rules = self._text
        text = rules.normalize(entry.text, entry.language, recurring=self._tags) if rules else ""
        if _URL.match(entry.audio) and not (entry.unusable or entry.is_command):
            entry.unusable = f"its audio is at {entry.audio[:200]}, and must be a local file"
        if entry.unusable:
            return LeftOut(name, entry.unusable, text, entry.cause)
        bases = manifest.bases
        command = entry.audio if entry.is_command else None
        features = None
        if entry.features and not (command or audio.is_file()):
            storage = str(locate(bases.features, entry.features["storage_path"]))
            features = entry.features | {"storage_path": storage}
            audio = features_file(features)
        more_audio = tuple(str(locate(bases.audio, path).absolute()) for path in entry.more_audio)
        return Utterance(
            name,
            audio,
            text,
            speaker=entry.speaker and unicodedata.normalize("NFC", entry.speaker),
            start=entry.start,
            duration=entry.duration,
            channel=entry.channel,
            command=command,
            features=features,
            language=entry.language or (rules.language if rules else None),
            columns=entry.columns or None,
            part=manifest.part,
            _place=Place(entry.side, entry.within, more_audio, entry.cell, entry.loudness),
        )


class _RecurringTags:
    """The tags in parentheses that recur in a corpus, found only once a tag is in doubt."""

    def __init__(self, manifests: list[_Manifest], options: ReadOptions) -> None:
        self._manifests = manifests
        self._options = options

    def __contains__(self, tag: object) -> bool:
        return tag in self._tags

    @cached_property
    def _tags(self) -> set[str]:
        return find_recurring_tags(self._read_texts())

    def _read_texts(self) -> Iterator[str]:
        for manifest in self._manifests:
            for entry in formats.read_entries(manifest.selection, self._options):
                yield unicodedata.normalize("NFC", entry.text or "")


def _hash_names(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in list_recordings(folder):
        digest.update(bytes(path) + b"\0")
    return digest.hexdigest()


def _get_folder(selection: Selection) -> tuple[Path, str | None]:
    """Return what the manifests that have their audio in the same place have in common."""
    path = selection.path
    return (path if path.is_dir() else path.parent), find_split(Path(path.name))


def _choose_bases(group: list[Selection], options: ReadOptions) -> _Bases:
    path = group[0].path
    entries = (entry for selection in group for entry in formats.read_entries(selection, options))
    sample: list[Entry] = []
    # Reading the listing raises the same error later, unless a run goes on with a prepared set.
    with suppress(Refused):
        sample.extend(islice(entries, _SAMPLED_ENTRIES))
    audio = []
    for entry in sample:
        if entry.is_command:  # Any of its arguments may be a file.
            audio += [word.strip("\"'") for word in entry.audio.split()]
        else:
            audio.append(entry.audio)
    features = [str(features_file(entry.features)) for entry in sample if entry.features]
    return _Bases(
        choose_base(path, options.audio_dir, [name for name in audio if name]),
        choose_base(path, options.audio_dir, features),
    )
