"""From manifests in any format to utterances with unique ids, found files and normalised text."""

import hashlib
import json
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, fields
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path

from asr_core.corpora import formats
from asr_core.corpora.entry import NOTE, AudioAlone, Entry, ReadOptions
from asr_core.corpora.folder import recordings_in
from asr_core.corpora.ids import Ids
from asr_core.corpora.paths import choose_base, locate
from asr_core.corpora.spans import settle_span, stated_seconds
from asr_core.corpora.utterance import LeftOut, Listing, Place, Utterance, features_file
from asr_core.errors import Refused
from asr_core.storage import files
from asr_core.text import TextConfig
from asr_core.text.markers import recurring_tags

_REVISION = 3  # Raise it when the same files give other utterances, so that sets are made again.
_SAMPLED_ENTRIES = 50


def read_corpus(
    paths: Sequence[str | Path], text: TextConfig | None, options: ReadOptions
) -> Listing:
    """Each path is a manifest in any of the formats, or the folder of one.

    Without `text`, all transcripts are empty and none is needed, so a folder of audio will do.
    """
    # `options` may be a whole data config, of which only these change what is read.
    chosen = {x.name: getattr(options, x.name) for x in fields(ReadOptions)}
    own = ReadOptions(**chosen) if text else AudioAlone(**chosen)
    manifests = [formats.checked(Path(path).expanduser().absolute()) for path in paths]
    contents = [files.sha256(each) for path in manifests for each in formats.files_of(path)]
    contents += [_digest_of_names(path) for path in manifests if formats.is_of_audio(path, own)]
    archives = [files.stamp(each) for path in manifests for each in formats.more_inputs(path)]
    bases = [_bases(path, own) for path in manifests]
    rules = text and (text.key, text.language)
    # The home folder is where a path that begins with ~ leads.
    inputs = _REVISION, manifests, contents, archives, bases, Path.home(), rules, asdict(own)
    key = hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()
    return Listing(key, _Corpus(manifests, bases, text, own).read)


class _Corpus:
    def __init__(
        self,
        manifests: list[Path],
        bases: list[tuple[Path, Path]],
        text: TextConfig | None,
        options: ReadOptions,
    ) -> None:
        self._manifests = manifests
        self._bases = bases
        self._text = text
        self._options = options
        self._tags = _RecurringTags(manifests, options)
        self._seconds_of = lru_cache(50_000)(stated_seconds)

    def read(self) -> Iterator[Utterance | LeftOut]:
        with closing(sqlite3.connect("")) as database:
            ids = Ids(database)
            for part, path in enumerate(self._manifests):
                audio_base = self._bases[part][0]
                find_audio = lru_cache(1024)(partial(locate, audio_base))
                for entry in formats.entries(path, self._options):
                    if not (self._text or entry.unusable):
                        entry.text = ""
                    audio = find_audio("" if entry.is_command else entry.audio)
                    settle_span(entry, audio, self._seconds_of)
                    yield self._utterance(entry, audio, part, ids)

    def _utterance(self, entry: Entry, audio: Path, part: int, ids: Ids) -> Utterance | LeftOut:
        if entry.may_be_a_note and not audio.is_file():
            why = f"{entry.where} has no words, and {entry.audio!r} is no file"
            return LeftOut(entry.audio, why, cause=NOTE)
        if entry.text is None and entry.unusable:  # it claims no id, which its original may have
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
        name, first_place = ids.claim(entry, audio)
        if first_place:
            why = f"{entry.where} repeats the id and the audio of {first_place}"
            return LeftOut(name, why, cause="repeated id")
        text = self._text
        words = text.normalize(entry.text, entry.language, recurring=self._tags) if text else ""
        if entry.unusable:
            return LeftOut(name, entry.unusable, words, entry.cause)
        audio_base, features_base = self._bases[part]
        command = entry.audio if entry.is_command else None
        features = None
        if entry.features and not (command or audio.is_file()):
            storage = str(locate(features_base, entry.features["storage_path"]))
            features = entry.features | {"storage_path": storage}
            audio = features_file(features)
        more_audio = tuple(str(locate(audio_base, each).absolute()) for each in entry.more_audio)
        return Utterance(
            name,
            audio,
            words,
            speaker=entry.speaker and unicodedata.normalize("NFC", entry.speaker),
            start=entry.start,
            duration=entry.duration,
            channel=entry.channel,
            command=command,
            features=features,
            language=entry.language or (text.language if text else None),
            columns=entry.columns or None,
            part=part,
            _place=Place(entry.side, entry.within, more_audio),
        )


class _RecurringTags:
    """The manifests are read once more to find them, but only if a tag is in doubt."""

    def __init__(self, manifests: list[Path], options: ReadOptions) -> None:
        self._manifests = manifests
        self._options = options

    def __contains__(self, tag: object) -> bool:
        return tag in self._all

    @cached_property
    def _all(self) -> set[str]:
        entries = (x for path in self._manifests for x in formats.entries(path, self._options))
        return recurring_tags(unicodedata.normalize("NFC", x.text or "") for x in entries)


def _digest_of_names(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in recordings_in(folder):
        digest.update(bytes(path) + b"\0")
    return digest.hexdigest()


def _bases(path: Path, options: ReadOptions) -> tuple[Path, Path]:
    """Where relative paths start: those of audio, and those of stored features."""
    sample = list[Entry]()
    with suppress(Refused):  # reading will say so, unless a run goes on with what it has
        sample.extend(islice(formats.entries(path, options), _SAMPLED_ENTRIES))
    audio = [x for e in sample for x in (_arguments(e.audio) if e.is_command else [e.audio]) if x]
    stored = [str(features_file(each.features)) for each in sample if each.features]
    return choose_base(path, options.audio_dir, audio), choose_base(path, options.audio_dir, stored)


def _arguments(command: str) -> list[str]:
    return [word.strip("\"'") for word in command.split()]
