"""Manifests with an object for each utterance: NeMo's, also tarred, WeNet's and SpeechBrain's."""

import re
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from asr_core.corpora.archives import ArchiveIndex, Member
from asr_core.corpora.columns import group_by_role, looks_like_a_time, normalize_name, rank
from asr_core.corpora.entry import Entry, ReadOptions, parse_seconds, parse_side
from asr_core.corpora.records import Record, parse_name, parse_text
from asr_core.corpora.spans import read_span
from asr_core.errors import Refused

TARRED_MANIFEST = "tarred_audio_manifest.json"
_NEMO_AUDIO_KEY = "audio_filepath"
_KNOWN_KEYS = {"id", "offset", "duration", "speaker", "speaker_id", "lang", "language"}
# NeMo archives a file once, and adds this to its name for each further segment of it.
_SEGMENT_SUFFIX = re.compile(r"-sub\d+(?=\.\w+$)")
_SAMPLE = re.compile(r"(\d{1,15})(\.0*)?")


def list_archives(manifest: Path) -> list[Path]:
    """Return the tar files beside `manifest`, or those above it if it is that of one shard."""
    folder = manifest.parent
    if folder.name == "sharded_manifests":
        folder = folder.parent
    return sorted(folder.glob("audio_*.tar"))


class NemoReader:
    """A reader of the objects in one manifest.

    Args:
        manifest: The manifest's path.
        options: The keys of the audio and the text, if they are not usual ones.
        archives: The index in which tarred audio is looked up.
    """

    def __init__(self, manifest: Path, options: ReadOptions, archives: ArchiveIndex) -> None:
        self._manifest = manifest
        self._options = options
        self._archives = archives
        self._shards = {path.stem.removeprefix("audio_"): path for path in list_archives(manifest)}

    def read(self, where: str, record: Record) -> Entry:
        """Return the entry of `record`, which stands at `where`."""
        entry = make_entry(where, record, self._options)
        if self._shards:
            self._add_archive(entry, record.get("shard_id"))
        if record.get("_skipme"):
            entry.text = None
            entry.unusable = f"{where} has _skipme: {record['_skipme']}"
            entry.cause = "marked to be skipped"
        return entry

    def _add_archive(self, entry: Entry, shard_id: object) -> None:
        archive = self._shards.get(str(shard_id))
        if archive is None and shard_id is not None:
            return
        member = self._find_member(archive, entry.audio)
        member = member or self._find_member(archive, _SEGMENT_SUFFIX.sub("", entry.audio))
        if member:
            entry.member = entry.audio
            entry.audio = str(member.archive)
            entry.within = member.span
        elif archive and not (self._manifest.parent / entry.audio).exists():
            entry.unusable = self._archives.explain_missing(archive, entry.audio)

    def _find_member(self, archive: Path | None, name: str) -> Member | None:
        if archive:
            return self._archives.find(archive, name)
        return self._full_index.find_in_any(name)

    @cached_property
    def _full_index(self) -> ArchiveIndex:
        for archive in self._shards.values():
            self._archives.add(archive)
        return self._archives


def make_entry(where: str, record: Record, options: ReadOptions, *, is_clip: bool = False) -> Entry:
    """Return the entry of an object that stands for one utterance.

    Args:
        where: Its file and line.
        record: The object.
        options: The keys of the audio and the text, if they are not usual ones.
        is_clip: Whether the audio is the object's own, so that times which are not understood
            are mere notes.
    """
    values = {str(key): value for key, value in record.items() if value is not None}
    keys = _choose_keys(tuple(values))
    audio_key = options.audio_column or keys.get("audio", _NEMO_AUDIO_KEY)
    text_key = options.text_column or keys.get("text", "text")
    is_nemo = audio_key == _NEMO_AUDIO_KEY
    audio, *more_audio = _read_paths(record, audio_key, where)
    entry = Entry(where, audio, parse_text(record.get(text_key), where))
    entry.more_audio = tuple(more_audio)
    entry.id = parse_name(values.get(keys.get("id", "id")))
    if not (entry.id or is_nemo):
        entry.id = parse_name(record.get("key"))  # as WeNet calls it
    entry.speaker = parse_name(values.get(keys.get("speaker", "speaker")))
    entry.language = parse_name(values.get(keys.get("language", "language")))
    used_keys = {audio_key, text_key, *_KNOWN_KEYS}
    entry.columns = {key: value for key, value in record.items() if key not in used_keys}
    segment = record[audio_key]
    if is_clip:
        with suppress(Refused):
            entry.start, entry.duration = read_span(values, keys, parse_seconds, where)
    elif isinstance(segment, dict) and segment.keys() & {"start", "stop"}:
        entry.samples = _read_samples(segment, where)
    else:
        _add_span(entry, values, keys, is_nemo=is_nemo)
    _add_channel(entry, record)
    return entry


@lru_cache(256)
def _choose_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the key for each role that an object with these keys has."""
    candidates = group_by_role(keys)
    chosen = {role: min(names, key=rank) for role, names in candidates.items()}
    if candidates.get("audio") and _NEMO_AUDIO_KEY not in keys:
        chosen["audio"] = candidates["audio"][0]
    texts = [
        key for key in keys if key in candidates.get("text", ()) or normalize_name(key) == "txt"
    ]
    if texts and "text" not in keys:
        chosen["text"] = texts[0]
    if chosen.get("start") == "offset" and ("duration" in chosen or len(candidates["start"]) > 1):
        chosen.pop("end", None)  # It belongs to another start, or adds nothing.
    return chosen


def _read_paths(record: Record, key: str, where: str) -> list[str]:
    """Return the audio's path, or one for each file if its channels are stored separately."""
    value = record.get(key)
    if isinstance(value, dict):  # SpeechBrain's segment, or the audio column of `datasets`
        value = value.get("file") or value.get("files") or value.get("path")
    paths: list[Any] = value if isinstance(value, list) else [value]
    if not paths or not all(isinstance(path, str) and path.strip() for path in paths):
        raise Refused(
            f"{where} has no {key}, and is none of lhotse's manifests. Name the key of the "
            "audio's path with data.audio_column."
        )
    return paths


def _read_samples(segment: Record, where: str) -> tuple[int, int | None]:
    """Return the bounds of SpeechBrain's `segment`. A stop at its start stands for the rest."""
    bounds = [_SAMPLE.fullmatch(str(segment.get(key) or 0)) for key in ("start", "stop")]
    if not all(bounds):
        raise Refused(f"{where}: a segment's start and stop count samples. Give whole numbers.")
    start, stop = (int(bound[1]) for bound in bounds if bound)
    if 0 < stop < start:
        raise Refused(f"{where}: the segment stops at sample {stop}, before its start at {start}.")
    return start, stop if stop > start else None


def _add_span(entry: Entry, record: Record, keys: dict[str, str], *, is_nemo: bool) -> None:
    read_times = partial(read_span, record, keys, parse_seconds, entry.where)
    # A duration of 0 stands for the whole file.
    stated = parse_seconds(record.get("duration"), "duration", entry.where) or None
    has_offset = keys.get("start") == "offset"
    if is_nemo and stated and not has_offset:
        # NeMo ignores other times, which in its manifests mostly say where a clip was cut from.
        entry.duration = stated
        if keys.keys() & {"start", "end"} or any(map(looks_like_a_time, record)):
            entry.span_if_longer = read_times
        return
    entry.start, duration = read_times()
    entry.duration = stated if entry.start is None else duration or None
    entry.may_be_precut = not has_offset


def _add_channel(entry: Entry, record: Record) -> None:
    selector: Any = record.get("channel_selector", "average")
    side = record.get("channel")
    if selector not in ("average", None):
        numbers = selector if isinstance(selector, list) else [selector]
        if not numbers or not all(type(number) is int for number in numbers):
            raise Refused(f"{entry.where}: channel_selector must be a number, several, or average.")
        entry.channel = tuple(numbers) if len(numbers) > 1 else numbers[0]
    elif type(side) is int or re.fullmatch(r"\d{1,2}", str(side)):
        entry.side = int(str(side))
    else:
        entry.side = parse_side(side)
