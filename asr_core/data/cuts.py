"""The lhotse cut that an utterance becomes, once its audio has been looked at."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from asr_core.audio import Header, Unreadable, read_header
from asr_core.corpora.utterance import Utterance, features_file
from asr_core.data import commands

SLACK_SECONDS = 0.5  # by so much a stated time may miss the end of the audio
Cut = dict[str, Any]  # as lhotse serialises one


class CutMaker:
    """Looks at the audio. The output of commands is kept in `folder`.

    `headers` stand in, by utterance, for those of files that cannot be read just now.
    """

    def __init__(
        self,
        folder: Path,
        *,
        keeps_parts: bool = False,
        headers: Mapping[str, Header] | None = None,
    ) -> None:
        self._folder, self._keeps_parts, self._headers = folder, keeps_parts, headers or {}
        # Segments of one recording tend to follow each other.
        self._open = lru_cache(1024)(self._open_uncached)

    def __call__(self, utterance: Utterance) -> Cut | Unreadable:
        if utterance.features:
            cut = _stored_cut(utterance, utterance.features)
        else:
            path, header = self._open(utterance.audio, utterance.command)
            if isinstance(header, Unreadable) and not utterance.command:
                header = self._headers.get(utterance.id, header)
            cut = header if isinstance(header, Unreadable) else _audio_cut(utterance, path, header)
        if isinstance(cut, dict) and self._keeps_parts and utterance.part is not None:
            cut["custom"] = {"part": utterance.part}
        return cut

    def _open_uncached(self, audio: Path, command: str | None) -> tuple[str, Header | Unreadable]:
        path: Path | Unreadable = audio.absolute()
        if command:
            path = commands.output_of(command, audio.absolute(), self._folder)
        return ("", path) if isinstance(path, Unreadable) else (str(path), read_header(path))


def _audio_cut(utterance: Utterance, path: str, header: Header) -> Cut | Unreadable:
    whole, channels = header.frames / header.rate, list(range(header.channels))
    start, stated = utterance.start or 0.0, utterance.duration
    if start >= whole or start + (stated or 0) > whole + SLACK_SECONDS:
        return Unreadable(f"{path}: it ends at {whole:.2f} s, before {start + (stated or 0):.2f} s")
    if utterance.channel is not None and utterance.channel not in channels:
        return Unreadable(f"{path}: it has no channel {utterance.channel}")
    first, last = round(start * header.rate), header.frames
    if stated is not None and (utterance.start is not None or stated < whole - SLACK_SECONDS):
        last = min(last, round((start + stated) * header.rate))
    if last <= first:
        return Unreadable(f"{path}: the segment at {start:.2f} s has no samples")
    source = {"type": "file", "channels": channels, "source": path}
    recording = {"id": utterance.id, "sources": [source], "sampling_rate": header.rate}
    recording |= {"num_samples": header.frames, "duration": whole, "channel_ids": channels}
    channel = channels if utterance.channel is None and channels[1:] else utterance.channel or 0
    cut = _cut(utterance, first / header.rate, (last - first) / header.rate, channel)
    return cut | {"recording": recording}


def _stored_cut(utterance: Utterance, features: dict[str, Any]) -> Cut | Unreadable:
    if not utterance.audio.is_file():
        return Unreadable(f"{utterance.audio}: No such file or directory")
    cut = _cut(utterance, utterance.start or 0, utterance.duration or features["duration"], 0)
    return cut | {"features": features}


def _cut(utterance: Utterance, start: float, seconds: float, channel: int | list[int]) -> Cut:
    span = {"id": utterance.id, "start": start, "duration": seconds, "channel": channel}
    supervision = span | {"recording_id": utterance.id, "start": 0, "text": utterance.text}
    supervision |= said_of(utterance)
    kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
    return span | {"supervisions": [supervision], "type": kind}


def said_of(utterance: Utterance) -> dict[str, Any]:
    """What it has of speaker, language and columns, as the fields of a lhotse supervision."""
    columns = utterance.columns or None
    fields = {"speaker": utterance.speaker, "language": utterance.language, "custom": columns}
    return {name: value for name, value in fields.items() if value is not None}


def file_of(cut: Cut) -> Path:
    """The file that a cut's audio or features are in."""
    if "recording" in cut:
        return Path(cut["recording"]["sources"][0]["source"])
    return features_file(cut["features"])
