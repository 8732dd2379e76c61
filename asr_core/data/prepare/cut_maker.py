"""The lhotse cut that an utterance becomes, once its audio has been looked at."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asr_core import audio
from asr_core.audio import Header, Source, Unreadable
from asr_core.corpora.utterance import Utterance
from asr_core.data.cuts import ACCESS, DOWNMIX, Cut
from asr_core.data.prepare.surveys import Surveys

SLACK_SECONDS = 0.5  # by so much a stated time may miss the end of the audio
_Files = list[tuple[Source, Header]]
DAMAGED, OUTSIDE = "damaged audio", "segment outside its audio"  # causes of being left out
NOT_OPENED = ("missing audio", "failed command")
_ROUNDING_SECONDS = 0.06
_MOST_SILENCE_IN_A_CLIP = 300  # seconds, beyond ten times the length of its sound


class CutMaker:
    """Looks at the audio. The output of commands is kept in `folder`.

    The cuts in `known` stand in, by id, for utterances whose audio cannot be read just now.
    """

    def __init__(
        self, folder: Path, *, keeps_parts: bool = False, known: Mapping[str, Cut] | None = None
    ) -> None:
        self._keeps_parts = keeps_parts
        self._known = known or {}
        self._survey = Surveys(folder)

    def __call__(self, utterance: Utterance) -> Cut | Unreadable:
        if utterance.features:
            cut = _stored_cut(utterance, utterance.features)
        else:
            found = self._files(utterance)
            cut = found if isinstance(found, Unreadable) else _audio_cut(utterance, found)
        if isinstance(cut, Unreadable) and utterance.id in self._known:
            cut = _like(self._known[utterance.id], utterance)
        if isinstance(cut, dict) and self._keeps_parts and utterance.part is not None:
            cut.setdefault("custom", {})["part"] = utterance.part
        return cut

    def _files(self, each: Utterance) -> _Files | Unreadable:
        _, within, more_audio = each._place
        within = within and (within[0], within[1])  # JSON has made it a list
        found = [self._survey(each.audio, each.command, within)]
        found += [self._survey(Path(path)) for path in more_audio]
        files = []
        for source, header in found:
            if isinstance(header, Unreadable):
                return header
            files.append((source, header))
        if len({header.rate for _, header in files}) > 1:
            return Unreadable(f"{each.audio}: the files of its channels differ in their rates")
        return files


def _like(known: Cut, utterance: Utterance) -> Cut:
    """Return the utterance's cut with the audio of `known`, under the paths that it has now."""
    recording = copy.deepcopy(known["recording"])
    if not utterance.command:
        paths = [utterance.audio, *map(Path, utterance._place.more_audio)]
        for source, path in zip(recording["sources"], paths, strict=False):
            source["source"] = str(path.absolute())
    cut = _cut(utterance, known["start"], known["duration"], known["channel"])
    custom = {key: x for key, x in known.get("custom", {}).items() if key in (ACCESS, DOWNMIX)}
    return cut | {"recording": recording} | ({"custom": custom} if custom else {})


def _audio_cut(utterance: Utterance, files: _Files) -> Cut | Unreadable:
    frames, rate = min(header.frames for _, header in files), files[0][1].rate
    sources, channels = [], list[int]()
    for source, header in files:
        own = list(range(len(channels), len(channels) + header.channels))
        sources.append({"type": "file", "channels": own, "source": str(source.path)})
        channels += own
    chosen = _chosen(utterance, channels)
    if lacking := sorted(set(chosen) - set(channels)):
        return Unreadable(f"{files[0][0]}: it has no channel {lacking[0]}", cause="no such channel")
    if isinstance(stretch := _stretch(utterance, files, frames, rate), Unreadable):
        return stretch
    first, count = stretch
    custom: dict[str, Any] = {}
    access = [[source.span, header.route(first, count)] for source, header in files]
    if any(map(any, access)):
        custom[ACCESS] = access
    downmix = files[0][1].downmix
    if downmix and len(files) == 1 and chosen == channels:
        custom[DOWNMIX] = list(downmix)
        channels = [0]
        chosen = [0]
        sources[0]["channels"] = [0]
    recording = {"id": utterance.id, "sources": sources, "sampling_rate": rate}
    recording |= {"num_samples": frames, "duration": frames / rate, "channel_ids": channels}
    cut = _cut(utterance, first / rate, count / rate, chosen if chosen[1:] else chosen[0])
    return cut | {"recording": recording} | ({"custom": custom} if custom else {})


def _chosen(utterance: Utterance, channels: list[int]) -> list[int]:
    named = utterance.channel
    if named is None and channels[1:]:
        named = utterance._place.side
    if named is None:
        return channels
    return [named] if isinstance(named, int) else sorted(set(named))


def _stretch(
    utterance: Utterance, files: _Files, frames: int, rate: int
) -> tuple[int, int] | Unreadable:
    """The first sample, and how many."""
    (source, header), whole = files[0], frames / rate
    start, stated = utterance.start or 0.0, utterance.duration
    if (
        not start
        and stated
        and not header.libsndfile
        and _repeats_a_false_claim(source, stated, whole)
    ):
        stated = None
    end = whole + 1 if stated is None else start + stated
    for each, found in files:
        if found.damage and end > found.damage.sample / rate + _ROUNDING_SECONDS:
            return Unreadable(f"{each}: {found.damage.reason}", cause=DAMAGED)
    sound = header.decoded_frames / rate
    if stated is None and whole - start > 10 * sound + _MOST_SILENCE_IN_A_CLIP:
        reason = f"{source}: its timestamps spread {sound:.2f} s of sound over {whole:.0f} s"
        return Unreadable(reason, cause=DAMAGED)
    if start >= whole or start + (stated or 0) > whole + SLACK_SECONDS:
        reason = f"{source}: it ends at {whole:.2f} s, before {start + (stated or 0):.2f} s"
        return Unreadable(reason, cause=OUTSIDE)
    first, last = round(start * rate), frames
    if stated is not None and (utterance.start is not None or stated < whole - SLACK_SECONDS):
        last = min(last, round(end * rate))
    if last <= first:
        return Unreadable(f"{source}: the segment at {start:.2f} s has no samples", cause=OUTSIDE)
    return first, last - first


def _repeats_a_false_claim(source: Source, stated: float, whole: float) -> bool:
    """Tools write manifests from headers, so that a wrong length of the whole file is passed on."""
    if abs(stated - whole) < _ROUNDING_SECONDS:
        return False
    claim = audio.claim(source)
    return isinstance(claim, Header) and abs(claim.seconds - stated) < 0.006


def _stored_cut(utterance: Utterance, features: dict[str, Any]) -> Cut | Unreadable:
    if not utterance.audio.is_file():
        return Unreadable(f"{utterance.audio}: No such file or directory", cause="missing audio")
    start, seconds = utterance.start or 0, utterance.duration or features["duration"]
    first = features.get("start", 0)
    if start < first - 0.001 or start + seconds > first + features["duration"] + SLACK_SECONDS:
        return Unreadable(f"{utterance.audio}: its features cover only a part of it", cause=OUTSIDE)
    return _cut(utterance, start, seconds, 0) | {"features": features}


def _cut(utterance: Utterance, start: float, seconds: float, channel: int | list[int]) -> Cut:
    span = {"id": utterance.id, "start": start, "duration": seconds, "channel": channel}
    supervision = span | {"recording_id": utterance.id, "start": 0, "text": utterance.text}
    supervision |= _said_of(utterance)
    kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
    return span | {"supervisions": [supervision], "type": kind}


def _said_of(utterance: Utterance) -> dict[str, Any]:
    """What it has of speaker, language and columns, as the fields of a lhotse supervision."""
    columns = utterance.columns or None
    fields = {"speaker": utterance.speaker, "language": utterance.language, "custom": columns}
    return {name: value for name, value in fields.items() if value is not None}
