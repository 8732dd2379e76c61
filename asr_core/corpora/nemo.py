"""An object for each utterance: NeMo's manifests, also tarred, and WeNet's and SpeechBrain's."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from asr_core.corpora.archives import Archives
from asr_core.corpora.entry import NAMES, Entry, ReadOptions, in_seconds, plain, seconds, side_of
from asr_core.corpora.records import Record, name_of, text_of
from asr_core.errors import Refused

TARRED_MANIFEST = "tarred_audio_manifest.json"
_AUDIO = "audio_filepath"
_KEYS = {"id", "offset", "duration", "speaker", "speaker_id", "lang", "language"}
_LATER_SEGMENT = re.compile(r"-sub\d+(?=\.\w+$)")  # of a member that is in the archive once
_PLACEHOLDER = re.compile(r"^\{\w+\}/")


def archives_of(manifest: Path) -> list[Path]:
    """Those beside it; or above, for the manifest of one shard."""
    is_shard = manifest.parent.name == "sharded_manifests"
    return sorted(manifest.parents[is_shard].glob("audio_*.tar"))


class NemoReader:
    def __init__(self, manifest: Path, options: ReadOptions, archives: Archives) -> None:
        self._manifest, self._options, self._archives = manifest, options, archives
        self._shards = {path.stem.removeprefix("audio_"): path for path in archives_of(manifest)}

    def entry(self, where: str, record: Record) -> Entry:
        key = self._options.audio_column or _key(record, _AUDIO, NAMES["audio"])
        paths: list[Any] = value if isinstance(value := record.get(key), list) else [value]
        if not paths or not all(isinstance(each, str) and each.strip() for each in paths):
            raise Refused(
                f"{where} has no {key}, and is none of lhotse's manifests. Name the key of the "
                "audio's path with data.audio_column."
            )
        text_key = self._options.text_column or _key(record, "text", f"{NAMES['text']} txt")
        audio, *more = (_PLACEHOLDER.sub("", each) for each in paths)
        entry = Entry(where, audio, text_of(record.get(text_key), where), name_of(record.get("id")))
        entry.more_audio = tuple(more)
        entry.speaker = name_of(record.get("speaker", record.get("speaker_id")))
        entry.language = name_of(record.get("language", record.get("lang")))
        entry.columns = {k: v for k, v in record.items() if k not in {key, text_key, *_KEYS}}
        entry.start = seconds(record.get("offset"), "offset", where)
        entry.duration = seconds(record.get("duration"), "duration", where) or None  # 0 is "all"
        if key != _AUDIO:  # in NeMo's own, such keys are notes on where a clip was cut from
            _add_as_in_wenet(entry, record)
        _add_channel(entry, record)
        if self._shards:
            self._look_in_archives(entry, record.get("shard_id"))
        if why := record.get("_skipme"):
            entry.text, entry.cause = None, "marked to be skipped"
            entry.unusable = f"{where} has _skipme: {why}"
        return entry

    def _look_in_archives(self, entry: Entry, shard: object) -> None:
        names = dict.fromkeys([entry.audio, _LATER_SEGMENT.sub("", entry.audio)])
        archive, found = self._shards.get(str(shard)), []
        if archive:
            found = [self._archives.find(archive, name) for name in names]
        elif shard is None:
            found = list(map(self._all_indexed.find_in_any, names))
        if member := next(filter(None, found), None):
            entry.member, entry.audio, entry.within = entry.audio, str(member.archive), member.span
        elif archive and not (self._manifest.parent / entry.audio).exists():
            entry.unusable = self._archives.why_not(archive, entry.audio)

    @cached_property
    def _all_indexed(self) -> Archives:
        for archive in self._shards.values():
            self._archives.index(archive)
        return self._archives


def _key(record: Record, usual: str, others: str) -> str:
    if usual in record:
        return usual
    return next((key for key in record if plain(str(key)) in others.split()), usual)


def _add_as_in_wenet(entry: Entry, record: Record) -> None:
    entry.id = entry.id or name_of(record.get("key"))
    if entry.start is not None:
        return
    entry.start = seconds(record.get("start"), "start", entry.where)
    if (end := seconds(record.get("end", record.get("stop")), "end", entry.where)) is not None:
        if entry.start is None:
            raise Refused(f"{entry.where} has an end, and no start. Give both, or neither.")
        entry.start, entry.duration = in_seconds(entry.start, end, entry.duration, entry.where)


def _add_channel(entry: Entry, record: Record) -> None:
    chosen: Any = record.get("channel_selector", "average")
    if chosen not in ("average", None):
        numbers = chosen if isinstance(chosen, list) else [chosen]
        if not numbers or not all(type(each) is int for each in numbers):
            raise Refused(f"{entry.where}: channel_selector must be a number, several, or average.")
        entry.channel = tuple(numbers) if numbers[1:] else numbers[0]
    elif type(side := record.get("channel")) is int or re.fullmatch(r"\d{1,2}", str(side)):
        entry.side = int(str(side))
    else:
        entry.side = side_of(side)
