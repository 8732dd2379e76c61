"""From manifests in any format to utterances with unique ids, found files and normalised text."""

import copy
import hashlib
import re
import sqlite3
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from asr_core import files
from asr_core.corpora import formats
from asr_core.corpora.entry import NOTE, AudioAlone, Entry, ReadOptions
from asr_core.corpora.folder import recordings_in
from asr_core.corpora.paths import choose_base, locate
from asr_core.corpora.utterance import LeftOut, Listing, Place, Utterance, features_file
from asr_core.errors import Refused
from asr_core.text import TextConfig

_VERSION = 2  # of the readers: prepared sets are made again when it changes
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
    others = [files.stamp(each) for path in manifests for each in formats.more_inputs(path)]
    bases = [_bases(path, own) for path in manifests]

    def key(version: int, settings: object) -> str:
        described = f"{version} {manifests} {contents} {bases} {text and text.key} {settings}"
        return hashlib.sha256(described.encode(errors="replace")).hexdigest()

    def read() -> Iterator[Utterance | LeftOut]:
        with closing(sqlite3.connect("")) as database:  # on the disk, as there may be millions
            database.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, place TEXT, span TEXT)")
            for part, (path, folders) in enumerate(zip(manifests, bases, strict=True)):
                audio, stored = [lru_cache(1024)(partial(locate, folder)) for folder in folders]
                for entry in formats.entries(path, own):
                    if not (text or entry.unusable):
                        entry.text = ""
                    yield _utterance(entry, part, audio, stored, text, own, database)

    def former_keys(saved: Mapping[str, Any]) -> Iterator[str]:
        return (key(1, settings) for settings in (own, *_former(options, saved)))

    return Listing(key(_VERSION, (own, others)), read, former_keys=former_keys)


def _former(options: ReadOptions, saved: Mapping[str, Any]) -> Iterator[str]:
    """Before 0.5 the key held the whole of `options`: as they are today, or as a run has saved."""
    then = copy.copy(options)
    for name in saved.keys() & vars(options).keys() - {x.name for x in fields(ReadOptions)}:
        now, value = getattr(options, name), saved[name]
        if is_dataclass(now) and not isinstance(now, type):
            value = replace(now, **{k: v for k, v in value.items() if hasattr(now, k)})
        setattr(then, name, value)
    for settings in (str(then), str(options)):
        yield settings.replace("num_workers=None", "num_workers=0")
        for default in (0, 2):  # of those releases
            yield re.sub(r"num_workers=\w+", f"num_workers={default}", settings)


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


def _utterance(
    entry: Entry,
    part: int,
    find_audio: Callable[[str], Path],
    find_features: Callable[[str], Path],
    text: TextConfig | None,
    options: ReadOptions,
    database: sqlite3.Connection,
) -> Utterance | LeftOut:
    audio = find_audio("" if entry.is_command else entry.audio)
    if entry.may_be_a_note and not audio.is_file():
        why = f"{entry.where} has no words, and {entry.audio!r} is no file"
        return LeftOut(entry.audio, why, cause=NOTE)
    if entry.text is None and entry.unusable:  # it claims no id, which its original may have too
        return LeftOut(entry.id or audio.stem, entry.unusable, cause=entry.cause)
    if entry.text is None:
        raise Refused(f"{entry.where} has no transcript. Add it, or an empty one for non-speech.")
    if entry.is_command and not options.allow_commands:
        raise Refused(
            f"{entry.where} gets its audio from a command: {entry.audio[:200]}\n"
            "If you trust the commands in that file, set data.allow_commands=true."
        )
    name, first_place = _claim_id(database, entry, audio)
    if first_place:
        return LeftOut(name, f"{entry.where} repeats the id of {first_place}", cause="repeated id")
    words = text.normalize(entry.text or "", entry.language) if text else ""
    if entry.unusable:
        return LeftOut(name, entry.unusable, words, entry.cause)
    speaker = entry.speaker and unicodedata.normalize("NFC", entry.speaker)
    command, features = entry.audio if entry.is_command else None, None
    if entry.features and not (command or audio.is_file()):
        storage = str(find_features(entry.features["storage_path"]))
        audio = features_file(features := entry.features | {"storage_path": storage})
    span = entry.start, entry.duration, entry.channel
    about = entry.language or (text.language if text else None), entry.columns or None, part
    more = tuple(str(find_audio(each).absolute()) for each in entry.more_audio)
    place = Place(entry.side, entry.within, more)
    return Utterance(name, audio, words, speaker, *span, command, features, *about, _place=place)


def _claim_id(database: sqlite3.Connection, entry: Entry, audio: Path) -> tuple[str, str | None]:
    """The entry's id, and where the same utterance has been before, if it has.

    An id that is made from a file's name takes in folders, if other audio has that name.
    """
    channel = entry.side if entry.channel is None else entry.channel
    span = f"{audio} {entry.within} {entry.start or 0} {channel}"
    named = audio / entry.member if entry.member else audio
    for name in [entry.id] if entry.id else _made_ids(named, entry.start, channel):
        name = "_".join(unicodedata.normalize("NFC", name).split())
        try:
            database.execute("INSERT INTO seen VALUES (?, ?, ?)", (name, entry.where, span))
            return name, None
        except sqlite3.IntegrityError:
            query = "SELECT place, span FROM seen WHERE id = ?"
            place, other_span = database.execute(query, (name,)).fetchone()
            if other_span == span:
                break
        except UnicodeEncodeError:
            raise Refused(f"{entry.where} has a name that is not valid Unicode.") from None
    return name, place


def _made_ids(audio: Path, start: float | None, channel: object) -> Iterator[str]:
    offset = f"-{round(1000 * start):08d}" if start else ""
    yield audio.stem + offset
    if isinstance(channel, int):  # the other side of a call
        offset += f"-channel{channel}"
        yield audio.stem + offset
    for count in range(2, len(audio.parts)):
        yield "-".join([*audio.parts[-count:-1], audio.stem]) + offset
