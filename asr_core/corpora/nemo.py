"""An object for each utterance: NeMo's manifests, also tarred, and WeNet's and SpeechBrain's."""

import re
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from asr_core.corpora.archives import Archives
from asr_core.corpora.columns import by_role, looks_like_a_time, plain, rank
from asr_core.corpora.entry import Entry, ReadOptions, seconds, side_of
from asr_core.corpora.records import Record, name_of, text_of
from asr_core.corpora.spans import read_span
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
        given = {str(k): v for k, v in record.items() if v is not None}
        names = _names(tuple(given))
        key = self._options.audio_column or names.get("audio", _AUDIO)
        paths: list[Any] = value if isinstance(value := record.get(key), list) else [value]
        if not paths or not all(isinstance(each, str) and each.strip() for each in paths):
            raise Refused(
                f"{where} has no {key}, and is none of lhotse's manifests. Name the key of the "
                "audio's path with data.audio_column."
            )
        text_key = self._options.text_column or names.get("text", "text")
        audio, *more = (_PLACEHOLDER.sub("", each) for each in paths)
        entry = Entry(where, audio, text_of(record.get(text_key), where))
        entry.more_audio = tuple(more)
        entry.id = name_of(given.get(names.get("id", "id")))
        if key != _AUDIO:  # WeNet's
            entry.id = entry.id or name_of(record.get("key"))
        entry.speaker = name_of(given.get(names.get("speaker", "speaker")))
        entry.language = name_of(given.get(names.get("language", "language")))
        entry.columns = {k: v for k, v in record.items() if k not in {key, text_key, *_KEYS}}
        _add_span(entry, given, names, is_nemos=key == _AUDIO)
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


@lru_cache(256)
def _names(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the key for each role that an object with these keys has."""
    found = by_role(keys)
    names = {role: min(rivals, key=rank) for role, rivals in found.items()}
    if found.get("audio") and _AUDIO not in keys:
        names["audio"] = found["audio"][0]
    texts = [key for key in keys if key in found.get("text", ()) or plain(key) == "txt"]
    if texts and "text" not in keys:
        names["text"] = texts[0]
    if names.get("start") == "offset" and ("duration" in names or found["start"][1:]):
        names.pop("end", None)  # it belongs to another start, or adds nothing
    return names


def _add_span(entry: Entry, record: Record, names: dict[str, str], *, is_nemos: bool) -> None:
    read = partial(read_span, record, names, seconds, entry.where)
    stated = seconds(record.get("duration"), "duration", entry.where) or None  # 0 is "all"
    has_offset = names.get("start") == "offset"
    if is_nemos and stated and not has_offset:
        # NeMo ignores other times, which in its manifests mostly say where a clip was cut from.
        entry.duration = stated
        if names.keys() & {"start", "end"} or any(map(looks_like_a_time, record)):
            entry.span_if_longer = read
        return
    entry.start, duration = read()
    entry.duration = stated if entry.start is None else duration or None
    entry.may_be_cut_out = not has_offset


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
