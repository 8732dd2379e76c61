"""lhotse's manifests: cuts of any type, Shar, and recordings with supervisions."""

import json
import logging
import pickle
import re
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from asr_core.corpora.archives import ArchiveIndex
from asr_core.corpora.entry import Entry, parse_seconds
from asr_core.corpora.records import Record, parse_name, parse_text, read_records
from asr_core.corpora.utterance import ARCHIVE_STORAGE_TYPE
from asr_core.errors import Refused

log = logging.getLogger(__name__)
# This leaves out kaldiio, whose paths can be commands, and the types that download.
_STORAGE_TYPES = (
    "lilcom_chunky",
    "lilcom_files",
    "numpy_files",
    "lilcom_hdf5",
    "chunked_lilcom_hdf5",
    "numpy_hdf5",
)
_SHARD = re.compile(r"cuts(\.\d+|)\.jsonl(?:\.gz)?")
_TOLERANCE_SECONDS = 0.02
_LOUDNESS = "LoudnessNormalization"
SHAR_FIELDS = ("recording", "features")


def is_cut(record: Record) -> bool:
    """Return True if `record` is a serialised cut of any type."""
    return str(record.get("type")).endswith("Cut")


def list_shards(folder: Path) -> list[Path]:
    """Return the manifests of the Shar shards in `folder`, in order.

    An export without `shard_size` has one without a number, which only its archives tell from any
    other manifest of cuts.
    """
    shards = sorted(path for path in folder.glob("cuts.*") if _SHARD.fullmatch(path.name))
    if any((folder / f"{field}.tar").exists() for field in SHAR_FIELDS):
        return shards
    return [path for path in shards if not path.name.startswith("cuts.jsonl")]


def find_shar_archive(shard: Path, field: str) -> Path | None:
    """Return the tar file with a `field` of the cuts in `shard`, or None if that is no shard."""
    match = _SHARD.fullmatch(shard.name)
    return shard.with_name(f"{field}{match[1]}.tar") if match else None


def find_pair(path: Path, first: Record, *, is_required: bool) -> tuple[Path, Path] | None:
    """Return the files of the recordings and of the supervisions, whose names differ in that word.

    Args:
        path: A manifest. If it is of neither kind, the result is None.
        first: Its first record.
        is_required: Refuse recordings that have no supervisions beside them.
    """
    is_supervision = {"recording_id", "start", "duration"} <= first.keys()
    if not (is_supervision or {"sources", "sampling_rate"} <= first.keys()):
        return None
    kind = "supervisions" if is_supervision else "recordings"
    other = "recordings" if is_supervision else "supervisions"
    partner = path.with_name(path.name.replace(kind, other))
    if partner == path or not partner.is_file():
        if not (is_required or is_supervision):
            return None
        raise Refused(
            f"{path} holds lhotse's {kind}. Put the {other} beside it, under the same name but "
            f"with `{other}` for `{kind}`; or make cuts of the two."
        )
    return (partner, path) if is_supervision else (path, partner)


def add_full_supervision(record: Record) -> Record:
    """Turn a recording, or a cut without supervisions, into a cut with one for all its audio.

    Any other `record` is returned as it is.
    """
    if {"id", "sources", "duration"} <= record.keys():
        record = {
            "type": "MultiCut",
            "id": record["id"],
            "start": 0,
            "duration": record["duration"],
            "channel": record.get("channel_ids", 0),
            "recording": record,
        }
    if not is_cut(record) or record.get("supervisions") or "duration" not in record:
        return record
    supervision = {key: record[key] for key in ("id", "duration", "channel") if key in record}
    return record | {"supervisions": [supervision | {"start": 0, "text": ""}]}


class CutReader:
    """A reader that gives each supervision once, however many cuts have it or a part of it.

    Args:
        database: A scratch database, for the supervisions that have been seen.
        archives: The index in which Shar's data are looked up.
    """

    def __init__(self, database: sqlite3.Connection, archives: ArchiveIndex) -> None:
        self._database = database
        self._archives = archives
        self._num_mixed_cuts = 0
        database.execute("CREATE TABLE yielded (key TEXT PRIMARY KEY)")
        database.execute("CREATE TABLE pending (key TEXT PRIMARY KEY, entry BLOB)")

    def read(self, path: Path, where: str, cut: Record) -> Iterator[Entry]:
        """Yield the new supervisions of `cut`, which stands at `where` in the file `path`."""
        try:
            entries = list(self._read_supervisions(path, where, cut, is_track=False))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise Refused(f"{where} is not a whole lhotse cut ({error!r}).") from None
        if not entries:
            reason = f"{where} has no supervision"
            yield Entry(where, "", None, str(cut.get("id")), unusable=reason, cause="no transcript")
        execute = self._database.execute
        for key, entry in entries:
            if entry.text is None:
                yield entry
            elif entry.unusable:  # Another cut may have all of it.
                execute("INSERT OR IGNORE INTO pending VALUES (?, ?)", (key, pickle.dumps(entry)))
            elif execute("INSERT OR IGNORE INTO yielded VALUES (?)", [key]).rowcount:
                yield entry

    def finish(self, path: Path) -> Iterator[Entry]:
        """Yield the supervisions of the manifest `path` that were unusable in every cut."""
        query = (
            "SELECT entry FROM pending WHERE key NOT IN (SELECT key FROM yielded) ORDER BY rowid"
        )
        for (pickled,) in self._database.execute(query):
            yield pickle.loads(pickled)
        if self._num_mixed_cuts:
            log.warning(
                f"{path}: {self._num_mixed_cuts} cuts have tracks that overlap, such as noise. "
                "Each supervision is read from its own track alone."
            )

    def join_into_cuts(self, recordings: Path, supervisions: Path) -> Iterator[tuple[str, Record]]:
        """Yield the place and a cut for each of the `supervisions`, with one of `recordings`."""
        self._database.execute("CREATE TABLE recordings (id TEXT PRIMARY KEY, record TEXT)")
        for where, recording in read_records(recordings):
            self._add_recording(where, recording)
        for where, supervision in read_records(supervisions):
            cut = {
                "type": "MultiCut",
                "id": supervision.get("id"),
                "start": 0,
                "channel": supervision.get("channel", 0),
                "recording": self._find_recording(str(supervision.get("recording_id"))),
                "supervisions": [supervision],
            }
            yield where, cut

    def _find_recording(self, name: str) -> Record | None:
        query = "SELECT record FROM recordings WHERE id = ?"
        row = self._database.execute(query, [name]).fetchone()
        return json.loads(row[0]) if row else None

    def _add_recording(self, where: str, recording: Record) -> None:
        name = str(recording.get("id"))
        earlier = self._find_recording(name)
        if earlier is None:
            row = name, json.dumps(recording)
            self._database.execute("INSERT INTO recordings VALUES (?, ?)", row)
        elif earlier.get("sources") != recording.get("sources"):
            raise Refused(
                f"{where} has the id {name}, as other audio does, so a supervision cannot say "
                "which it is for. Give each recording an id of its own."
            )

    def _read_supervisions(
        self, path: Path, where: str, cut: Record, *, is_track: bool
    ) -> Iterator[tuple[str, Entry]]:
        """Yield each supervision's entry, after a key that is the same in all cuts that have it."""
        if "tracks" in cut:
            if _do_tracks_overlap(cut["tracks"]):
                self._num_mixed_cuts += 1
            for track in cut["tracks"]:
                track_cut = track["cut"] | {"custom": _get_custom(cut) | _get_custom(track["cut"])}
                yield from self._read_supervisions(path, where, track_cut, is_track=True)
            return
        supervisions = cut.get("supervisions") or []
        for supervision in supervisions:
            if is_track and supervision.get("text") is None:  # The track is noise.
                continue
            start = supervision["start"]
            end = start + supervision["duration"] - _TOLERANCE_SECONDS
            is_inside = start > -_TOLERANCE_SECONDS and end < cut.get("duration", end + 1)
            takes_own_id = (
                is_track
                or len(supervisions) > 1
                # lhotse names a cut after its supervision, with a number.
                or str(cut["id"]).startswith(str(supervision["id"]))
                or not is_inside
            )
            name = supervision["id"] if takes_own_id else cut["id"]
            entry = _make_entry(where, str(name), cut, supervision)
            self._add_source(entry, path, cut, supervision, is_inside)
            yield _supervision_key(entry, cut, supervision), entry

    def _add_source(
        self, entry: Entry, path: Path, cut: Record, supervision: Record, is_inside: bool
    ) -> None:
        """Fill in the entry's audio, and the stored features that are used if that is not there."""
        recording = cut.get("recording")
        features = cut.get("features") or {}
        source_types = {source["type"] for source in recording["sources"]} if recording else set()
        has_shar_audio = source_types == {"shar"}
        has_shar_features = features.get("storage_type") == "shar"
        if features.get("storage_type") in _STORAGE_TYPES:
            storage = {key: str(features[key]) for key in ("storage_path", "storage_key")}
            entry.features = features | storage
        elif has_shar_features and not has_shar_audio:
            self._add_shar_features(entry, path, cut)
        if (has_shar_audio or has_shar_features) and not is_inside:
            entry.unusable = "its shard has only a part of its audio, as the cut is a window"
            entry.cause = "segment outside its audio"
        elif not recording:
            if not entry.features and not entry.unusable:
                entry.unusable = f"it has no audio, and no features in {', '.join(_STORAGE_TYPES)}"
        elif augmentations := _list_augmentations(recording):
            entry.text = None
            entry.unusable = f"it is an augmented copy ({', '.join(augmentations)})"
            entry.cause = "augmented copy"
        else:
            _add_channels(entry, recording["sources"], _choose_channels(cut, supervision))
            for transform in recording.get("transforms") or ():
                if transform["name"] == _LOUDNESS:
                    entry.loudness = float(transform["kwargs"]["target"])
            if has_shar_audio and not entry.unusable:
                self._add_shar_member(entry, path, "recording", str(cut["id"]))

    def _add_shar_member(self, entry: Entry, shard: Path, field: str, name: str) -> None:
        archive = find_shar_archive(shard, field)
        if archive is None:
            entry.unusable = "its data are in Shar, whose cuts must be named like cuts.000000.jsonl"
        elif member := self._archives.find(archive, name, any_suffix=True):
            entry.audio = str(archive)
            entry.member = member.name
            entry.within = member.span
        else:
            entry.unusable = self._archives.explain_missing(archive, name)

    def _add_shar_features(self, entry: Entry, shard: Path, cut: Record) -> None:
        stored = Entry(entry.where, "", None)
        self._add_shar_member(stored, shard, "features", str(cut["id"]))
        if stored.within:
            offset, size = stored.within
            entry.features = cut["features"] | {
                "storage_path": stored.audio,
                "storage_key": f"{offset},{size}",
                "storage_type": ARCHIVE_STORAGE_TYPE,
            }
        elif not cut.get("recording"):
            entry.unusable = stored.unusable


def _make_entry(where: str, name: str, cut: Record, supervision: Record) -> Entry:
    entry = Entry(where, "", parse_text(supervision.get("text"), where), name)
    entry.speaker = parse_name(supervision.get("speaker"))
    entry.language = parse_name(supervision.get("language"))
    entry.columns = _get_custom(cut) | _get_custom(supervision)
    if supervision.get("gender"):
        entry.columns["gender"] = supervision["gender"]
    entry.start = parse_seconds(max(0, cut["start"] + supervision["start"]), "start", where)
    entry.duration = parse_seconds(supervision["duration"], "duration", where)
    return entry


def _supervision_key(entry: Entry, cut: Record, supervision: Record) -> str:
    recording = cut.get("recording") or {}
    source = (recording.get("sources") or [{}])[0]
    start = None
    # In Shar a cut's times start from its own audio, and so differ between windows.
    if source.get("type", "shar") != "shar" and entry.start is not None:
        start = round(round(entry.start, 6), 1)
    ids = supervision["id"], supervision.get("recording_id")
    content = supervision["duration"], supervision.get("text")
    return ascii((*ids, *content, source.get("source"), start))


def _get_custom(record: Record) -> Record:
    return record.get("custom") or {}


def _list_augmentations(recording: Record) -> list[str]:
    transforms = {transform["name"] for transform in recording.get("transforms") or ()}
    return sorted(transforms - {"Resample", _LOUDNESS})


def _do_tracks_overlap(tracks: list[Record]) -> bool:
    spans = []
    for track in tracks:
        if "recording" in track["cut"] or "features" in track["cut"]:  # Others are padding.
            offset = track.get("offset", 0)
            spans.append((offset, offset + track["cut"]["duration"]))
    return any(start < end - _TOLERANCE_SECONDS for (_, end), (start, _) in pairwise(sorted(spans)))


def _choose_channels(cut: Record, supervision: Record) -> list[int]:
    """Return the supervision's channels that the cut has too.

    If they share none, the cut's win where the supervision's are the default or do not exist.
    """
    wanted = _as_list(supervision.get("channel", cut["channel"]))
    in_cut = _as_list(cut["channel"])
    shared = [channel for channel in wanted if channel in in_cut]
    if shared:
        return shared
    recorded = {channel for source in cut["recording"]["sources"] for channel in source["channels"]}
    is_default = all(each.get("channel", 0) == 0 for each in cut["supervisions"])
    return in_cut if is_default or not recorded >= set(wanted) else wanted


def _as_list(channel: Any) -> list[int]:
    return channel if isinstance(channel, list) else [channel]


def _add_channels(entry: Entry, sources: Iterable[Record], channels: list[int]) -> None:
    """Fill in the sources that hold `channels`, and where among theirs those channels are."""
    used = [source for source in sources if set(channels) & set(source["channels"])]
    available = [channel for source in used for channel in source["channels"]]
    types = [source["type"] for source in used]
    if not channels or not set(channels) <= set(available):
        entry.unusable = f"its recording lacks the channel {channels}"
        entry.cause = "no such channel"
    elif set(types) != {"file"} and types not in (["command"], ["shar"]):
        entry.unusable = f"its audio is not in local files, but of the type {', '.join(types)}"
    else:
        entry.audio = str(used[0]["source"])
        entry.more_audio = tuple(str(source["source"]) for source in used[1:])
        entry.is_command = types == ["command"]
        indices = tuple(available.index(channel) for channel in channels)
        if len(indices) < len(available):
            entry.channel = indices if len(indices) > 1 else indices[0]
