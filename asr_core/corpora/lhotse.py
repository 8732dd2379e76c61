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

from asr_core.corpora.archives import Archives
from asr_core.corpora.entry import Entry, seconds
from asr_core.corpora.records import Record, name_of, read_records, text_of
from asr_core.corpora.utterance import IN_AN_ARCHIVE
from asr_core.errors import Refused

log = logging.getLogger(__name__)
# Not kaldiio, whose paths can be commands, nor those that download.
_STORAGE_TYPES = ["lilcom_chunky", "lilcom_files", "numpy_files", "lilcom_hdf5"]
_STORAGE_TYPES += ["chunked_lilcom_hdf5", "numpy_hdf5"]
_SHARD = re.compile(r"cuts\.(\d+)\.jsonl(?:\.gz)?")
_ROUNDING_SECONDS = 0.02


def is_cut(record: Record) -> bool:
    return str(record.get("type")).endswith("Cut")


def shards_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("cuts.*") if _SHARD.fullmatch(path.name))


def archive_of(shard: Path, field: str) -> Path | None:
    match = _SHARD.fullmatch(shard.name)
    return shard.with_name(f"{field}.{match[1]}.tar") if match else None


def pair_of(path: Path, first: Record, *, is_needed: bool) -> tuple[Path, Path] | None:
    """The recordings and the supervisions, if `path` holds either. Their names differ in that."""
    kinds = ["recordings", "supervisions"]
    is_supervision = {"recording_id", "start", "duration"} <= first.keys()
    if not (is_supervision or {"sources", "sampling_rate"} <= first.keys()):
        return None
    own, other = reversed(kinds) if is_supervision else kinds
    partner = path.with_name(path.name.replace(own, other))
    if partner == path or not partner.is_file():
        if not (is_needed or is_supervision):
            return None
        raise Refused(
            f"{path} holds lhotse's {own}. Put the {other} beside it, under the same name but with "
            f"`{other}` for `{own}`; or make cuts of the two."
        )
    return (partner, path) if is_supervision else (path, partner)


def heard_whole(record: Record) -> Record:
    """A recording, or a cut without supervisions, as a cut with one for all its audio."""
    if {"id", "sources", "duration"} <= record.keys():
        channels = record.get("channel_ids", 0)
        cut = {"type": "MultiCut", "start": 0, "channel": channels, "recording": record}
        record = cut | {"id": record["id"], "duration": record["duration"]}
    if not is_cut(record) or record.get("supervisions") or "duration" not in record:
        return record
    whole = {key: record[key] for key in ("id", "duration", "channel") if key in record}
    return record | {"supervisions": [whole | {"start": 0, "text": ""}]}


class CutReader:
    """Gives an entry for each supervision, once, however many cuts have it or a part of it."""

    def __init__(self, database: sqlite3.Connection, archives: Archives) -> None:
        self._database, self._archives, self._unmixed = database, archives, 0
        database.execute("CREATE TABLE given (key TEXT PRIMARY KEY)")
        database.execute("CREATE TABLE in_part (key TEXT PRIMARY KEY, entry BLOB)")

    def entries(self, path: Path, where: str, cut: Record) -> Iterator[Entry]:
        try:
            found = list(self._of_cut(path, where, cut, is_track=False))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise Refused(f"{where} is not a whole lhotse cut ({error!r}).") from None
        if not found:
            why = f"{where} has no supervision"
            yield Entry(where, "", None, str(cut.get("id")), unusable=why, cause="no transcript")
        for key, entry in found:
            if entry.text is None:
                yield entry
            elif entry.unusable:  # another cut may have all of it
                row = key, pickle.dumps(entry)
                self._database.execute("INSERT OR IGNORE INTO in_part VALUES (?, ?)", row)
            elif self._database.execute("INSERT OR IGNORE INTO given VALUES (?)", [key]).rowcount:
                yield entry

    def finish(self, path: Path) -> Iterator[Entry]:
        """The supervisions that no cut has given."""
        query = "SELECT entry FROM in_part WHERE key NOT IN (SELECT key FROM given) ORDER BY rowid"
        yield from (pickle.loads(entry) for (entry,) in self._database.execute(query))
        if self._unmixed:
            log.warning(
                f"{path}: {self._unmixed} cuts have tracks that overlap, such as noise. Each "
                "supervision is read from its own track alone."
            )

    def cuts_of(self, recordings: Path, supervisions: Path) -> Iterator[tuple[str, Record]]:
        self._database.execute("CREATE TABLE recordings (id TEXT PRIMARY KEY, record TEXT)")
        for where, recording in read_records(recordings):
            self._add_recording(where, recording)
        for where, said in read_records(supervisions):
            query = "SELECT record FROM recordings WHERE id = ?"
            found = self._database.execute(query, [str(said.get("recording_id"))]).fetchone()
            cut = {"id": said.get("id"), "type": "MultiCut", "start": 0, "supervisions": [said]}
            recording = found and json.loads(found[0])
            yield where, cut | {"channel": said.get("channel", 0), "recording": recording}

    def _add_recording(self, where: str, recording: Record) -> None:
        name = str(recording.get("id"))
        query = "SELECT record FROM recordings WHERE id = ?"
        earlier = self._database.execute(query, [name]).fetchone()
        if earlier is None:
            row = name, json.dumps(recording)
            self._database.execute("INSERT INTO recordings VALUES (?, ?)", row)
        elif json.loads(earlier[0]).get("sources") != recording.get("sources"):
            raise Refused(
                f"{where} has the id {name}, as other audio does, so a supervision cannot say "
                "which it is for. Give each recording an id of its own."
            )

    def _of_cut(
        self, path: Path, where: str, cut: Record, *, is_track: bool
    ) -> Iterator[tuple[str, Entry]]:
        if "tracks" in cut:
            self._unmixed += _overlap(cut["tracks"])
            for track in cut["tracks"]:
                own = track["cut"] | {"custom": _custom(cut) | _custom(track["cut"])}
                yield from self._of_cut(path, where, own, is_track=True)
            return
        supervisions = cut.get("supervisions") or []
        for said in supervisions:
            if is_track and said.get("text") is None:  # noise
                continue
            end = said["start"] + said["duration"] - _ROUNDING_SECONDS
            is_inside = said["start"] > -_ROUNDING_SECONDS and end < cut.get("duration", end + 1)
            # lhotse names a cut after its supervision, with a number.
            is_own = is_track or supervisions[1:] or str(cut["id"]).startswith(str(said["id"]))
            entry = _entry(where, str((said if is_own or not is_inside else cut)["id"]), cut, said)
            self._add_source(entry, path, cut, said, is_inside)
            sources = (cut.get("recording") or {}).get("sources") or [{}]
            same = said["id"], said.get("recording_id"), said["duration"], said.get("text")
            # In Shar a cut's times start from its own audio, and so differ between windows.
            start = None if sources[0].get("type", "shar") == "shar" else entry.start
            place = sources[0].get("source"), start and round(round(start, 6), 1)
            yield ascii((*same, *place)), entry

    def _add_source(
        self, entry: Entry, path: Path, cut: Record, said: Record, is_inside: bool
    ) -> None:
        """Stored features are used only where the audio is not there."""
        recording, features = cut.get("recording"), cut.get("features") or {}
        in_shar = {x["type"] for x in recording["sources"]} == {"shar"} if recording else False
        if features.get("storage_type") in _STORAGE_TYPES:
            entry.features = features | {
                x: str(features[x]) for x in ("storage_path", "storage_key")
            }
        elif features.get("storage_type") == "shar" and not in_shar:
            self._add_shar_features(entry, path, cut)
        if (in_shar or features.get("storage_type") == "shar") and not is_inside:
            entry.unusable = "its shard has only a part of its audio, as the cut is a window"
            entry.cause = "segment outside its audio"
        elif not recording:
            if not entry.features and not entry.unusable:
                entry.unusable = f"it has no audio, and no features in {', '.join(_STORAGE_TYPES)}"
        elif changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
            entry.text, entry.cause = None, "augmented copy"
            entry.unusable = f"it is an augmented copy ({', '.join(sorted(changes))})"
        else:
            _add_channels(entry, recording["sources"], _channels(cut, said))
            if in_shar and not entry.unusable:
                self._add_member(entry, path, "recording", str(cut["id"]))

    def _add_member(self, entry: Entry, shard: Path, field: str, name: str) -> None:
        if (archive := archive_of(shard, field)) is None:
            entry.unusable = "its data are in Shar, whose cuts must be named like cuts.000000.jsonl"
        elif member := self._archives.find(archive, name, any_suffix=True):
            entry.audio, entry.member, entry.within = str(archive), member.name, member.span
        else:
            entry.unusable = self._archives.why_not(archive, name)

    def _add_shar_features(self, entry: Entry, shard: Path, cut: Record) -> None:
        found = Entry(entry.where, "", None)
        self._add_member(found, shard, "features", str(cut["id"]))
        if found.within:
            place = {"storage_path": found.audio, "storage_key": "{},{}".format(*found.within)}
            entry.features = cut["features"] | place | {"storage_type": IN_AN_ARCHIVE}
        elif not cut.get("recording"):
            entry.unusable = found.unusable


def _entry(where: str, name: str, cut: Record, said: Record) -> Entry:
    entry = Entry(where, "", text_of(said.get("text"), where), name, name_of(said.get("speaker")))
    entry.language, entry.columns = name_of(said.get("language")), _custom(cut) | _custom(said)
    if gender := said.get("gender"):
        entry.columns["gender"] = gender
    entry.start = seconds(max(0, cut["start"] + said["start"]), "start", where)
    entry.duration = seconds(said["duration"], "duration", where)
    return entry


def _custom(record: Record) -> Record:
    return record.get("custom") or {}


def _overlap(tracks: list[Record]) -> bool:
    heard = (x for x in tracks if "recording" in x["cut"] or "features" in x["cut"])
    spans = sorted((x.get("offset", 0), x.get("offset", 0) + x["cut"]["duration"]) for x in heard)
    return any(b[0] < a[1] - _ROUNDING_SECONDS for a, b in pairwise(spans))


def _channels(cut: Record, said: Record) -> list[int]:
    """The supervision's. Of several, those that the cut has kept."""
    own, kept = (_listed(each.get("channel", cut["channel"])) for each in (said, cut))
    if shared := [each for each in own if each in kept]:
        return shared
    recorded = {each for source in cut["recording"]["sources"] for each in source["channels"]}
    is_the_default = all(each.get("channel", 0) == 0 for each in cut["supervisions"])
    return kept if is_the_default or not recorded >= set(own) else own


def _listed(channel: Any) -> list[int]:
    return channel if isinstance(channel, list) else [channel]


def _add_channels(entry: Entry, sources: Iterable[Record], channels: list[int]) -> None:
    used = [each for each in sources if set(channels) & set(each["channels"])]
    has = [channel for each in used for channel in each["channels"]]
    kinds = [each["type"] for each in used]
    if not channels or not set(channels) <= set(has):
        entry.unusable, entry.cause = (
            f"its recording lacks the channel {channels}",
            "no such channel",
        )
    elif set(kinds) != {"file"} and kinds not in (["command"], ["shar"]):
        entry.unusable = f"its audio is not in local files, but of the type {', '.join(kinds)}"
    else:
        entry.audio, *more = (str(each["source"]) for each in used)
        entry.more_audio, entry.is_command = tuple(more), kinds == ["command"]
        if len(places := tuple(map(has.index, channels))) < len(has):
            entry.channel = places if places[1:] else places[0]
