"""JSON Lines manifests: NeMo's, and lhotse's cuts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asr_core.corpora.entry import Entry, ReadOptions, seconds
from asr_core.errors import Refused
from asr_core.lines import read_lines

# Not kaldiio, whose paths can be commands, nor those that download.
_STORAGE_TYPES = (
    "lilcom_chunky",
    "lilcom_files",
    "numpy_files",
    "lilcom_hdf5",
    "chunked_lilcom_hdf5",
    "numpy_hdf5",
)
_NEMO_KEYS = {"id", "offset", "duration", "speaker", "speaker_id", "lang", "language"}
Record = dict[str, Any]


def read_json_lines(path: Path, options: ReadOptions) -> Iterator[Entry]:
    for where, line in read_lines(path):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise Refused(f"{where} is not JSON ({cause}). Write an object on each line.") from None
        if not isinstance(record, dict):
            raise Refused(f"{where} is not a JSON object. Write one on each line.")
        if not str(record.get("type")).endswith("Cut"):
            yield _from_nemo(where, record, options)
            continue
        try:
            yield from _from_cut(where, record)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise Refused(f"{where} is not a whole lhotse cut ({error!r}).") from None


def _from_nemo(where: str, record: Record, options: ReadOptions) -> Entry:
    key = options.audio_column or "audio_filepath"
    if not isinstance(audio := record.get(key), str) or not audio.strip():
        raise Refused(
            f"{where} has no {key}, and is no lhotse cut. Name the key of the audio's path with "
            "data.audio_column, or make cuts of lhotse's recordings and supervisions."
        )
    start = seconds(record.get("offset"), "offset", where)
    duration = seconds(record.get("duration"), "duration", where) or None  # NeMo's 0 is "all"
    text = _text(record.get(text_key := options.text_column or "text"), where)
    speaker = _name(record.get("speaker", record.get("speaker_id")))
    entry = Entry(where, audio, text, _name(record.get("id")), speaker, start, duration)
    entry.language = _name(record.get("language", record.get("lang")))
    entry.columns = {k: v for k, v in record.items() if k not in {key, text_key, *_NEMO_KEYS}}
    return entry


def _from_cut(where: str, cut: Record) -> Iterator[Entry]:
    """An entry for each supervision. Stored features are used only where the audio is not there."""
    if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
        yield Entry(
            where, "", None, str(cut["id"]), unusable=f"a {cut['type']} is not one recording"
        )
        return
    if not (supervisions := cut.get("supervisions") or []):
        yield Entry(where, "", None, str(cut["id"]))
    for supervision in supervisions:
        # lhotse names a cut after its supervision, with a number.
        is_own = len(supervisions) > 1 or str(cut["id"]).startswith(str(supervision["id"]))
        name = str((supervision if is_own else cut)["id"])
        text, speaker = _text(supervision.get("text"), where), _name(supervision.get("speaker"))
        entry = Entry(where, "", text, name, speaker, language=_name(supervision.get("language")))
        entry.columns = {**(cut.get("custom") or {}), **(supervision.get("custom") or {})}
        if gender := supervision.get("gender"):
            entry.columns["gender"] = gender
        entry.start = seconds(max(0, cut["start"] + supervision["start"]), "start", where)
        entry.duration = seconds(supervision["duration"], "duration", where)
        _add_source(entry, cut)
        yield entry


def _add_source(entry: Entry, cut: Record) -> None:
    recording, features = cut.get("recording"), cut.get("features")
    if features and features["storage_type"] in _STORAGE_TYPES:
        entry.features = {**features, "storage_path": str(features["storage_path"])}
        entry.features["storage_key"] = str(features["storage_key"])
    if not recording:
        if not entry.features:
            entry.unusable = f"it has no audio, and no features in {', '.join(_STORAGE_TYPES)}"
        return
    channels = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    source = next((x for x in recording["sources"] if set(channels) <= set(x["channels"])), None)
    if changes := {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}:
        entry.text, entry.unusable = None, f"it is an augmented copy ({', '.join(sorted(changes))})"
    elif source is None or source["type"] not in ("file", "command"):
        entry.unusable = "its audio is not in one local file"
    else:
        entry.audio, entry.is_command = str(source["source"]), source["type"] == "command"
        if len(channels) == 1 and len(source["channels"]) > 1:
            entry.channel = source["channels"].index(channels[0])


def _text(value: object, where: str) -> str | None:
    if isinstance(value, list | dict | bool):
        raise Refused(f"{where}: the transcript must be a string.")
    if "\0" in str(value):
        raise Refused(f"{where}: the transcript holds a NUL character. Remove it.")
    return None if value is None else str(value)


def _name(value: object) -> str | None:
    return None if value is None or value == "" else str(value)
