"""Turning an utterance into a serialised lhotse cut, which takes a survey of its audio."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from asr_core import audio
from asr_core.audio import Header, Source, Unreadable
from asr_core.corpora.spans import is_precut
from asr_core.corpora.utterance import LeftOut, Utterance
from asr_core.data.cuts import ACCESS, DOWNMIX, LOUDNESS, Cut
from asr_core.data.prepare import commands, unpacking
from asr_core.data.prepare.survey_cache import SurveyCache
from asr_core.system import threads

# These are causes of being left out.
DAMAGED = "damaged audio"
OUTSIDE = "segment outside its audio"
NOT_OPENED = ("missing audio", "failed command")

_END_TOLERANCE_SECONDS = 0.5  # by so much a stated time may miss the end of the audio
_ROUNDING_SECONDS = 0.06
_MAX_GAP_SECONDS = 300  # in a clip's timestamps, beyond ten times the length of its sound
_NUM_THREADS = 8
_CHUNK_SIZE = 64  # utterances for a thread at a time
_Files = list[tuple[Source, Header]]  # several if the channels are stored separately
Fallback = Callable[[Utterance], Cut | None]


class CutMaker:
    """A thread-safe function from an utterance to its cut, or to why it has none.

    Args:
        cache_dir: The folder that caches the output of commands, and the audio of Parquet files.
        stores_parts: Store each utterance's `part` in its cut, for `data.weights`.
        fallback: Is asked for the cut of an utterance whose audio cannot be read.
    """

    def __init__(
        self, cache_dir: Path, *, stores_parts: bool = False, fallback: Fallback | None = None
    ) -> None:
        self._fallback = fallback
        self._stores_parts = stores_parts
        self._surveys = SurveyCache(cache_dir / commands.FOLDER)
        self._unpacked = unpacking.UnpackedAudio(cache_dir / unpacking.FOLDER)

    def __call__(self, utterance: Utterance) -> Cut | Unreadable:
        if utterance.features:
            cut = _make_features_cut(utterance, utterance.features)
        elif utterance._place.cell:
            cut = self._make_parquet_cut(utterance, *utterance._place.cell)
        else:
            files = self._survey_files(utterance)
            cut = files if isinstance(files, Unreadable) else _make_audio_cut(utterance, files)
        if isinstance(cut, Unreadable) and self._fallback:
            cut = self._fallback(utterance) or cut
        if isinstance(cut, dict) and self._stores_parts and utterance.part is not None:
            cut.setdefault("custom", {})["part"] = utterance.part
        return cut

    def make_all(
        self, utterances: Iterable[Utterance | LeftOut], excluded: Mapping[str, str]
    ) -> Iterator[tuple[Utterance | LeftOut, Cut | Unreadable]]:
        """Yield each of the `utterances` with its cut, in order, using several threads.

        The ids in `excluded` count as unreadable for the reasons given, whatever their audio is.
        """

        def make_one(utterance: Utterance | LeftOut) -> Cut | Unreadable:
            if isinstance(utterance, LeftOut):
                return Unreadable(utterance.reason, cause=utterance.cause)
            if utterance.id in excluded:
                return Unreadable(excluded[utterance.id])
            return self(utterance)

        def make_chunk(chunk: list[Utterance | LeftOut]) -> list[Cut | Unreadable]:
            return [make_one(utterance) for utterance in chunk]

        stream = iter(utterances)
        with threads.Pool(_NUM_THREADS) as pool:
            # `map` would read the whole stream at once, so it is given a block at a time.
            while block := list(islice(stream, 4 * _NUM_THREADS * _CHUNK_SIZE)):
                chunks = [block[n : n + _CHUNK_SIZE] for n in range(0, len(block), _CHUNK_SIZE)]
                cuts = chain.from_iterable(pool.map(make_chunk, chunks))
                yield from zip(block, cuts, strict=True)

    def _make_parquet_cut(self, utterance: Utterance, column: str, row: int) -> Cut | Unreadable:
        source = self._unpacked.find(utterance.audio, column, row)
        if isinstance(source, Unreadable):
            return source
        _, header = self._surveys.get(source.path, None, source.span)
        if isinstance(header, Unreadable):
            cut: Cut | Unreadable = header
        else:
            cut = _make_audio_cut(_drop_times_of_origin(utterance, header), [(source, header)])
        if isinstance(cut, Unreadable):
            where = f"{utterance.audio}, row {row + 1}"
            return replace(cut, reason=cut.reason.replace(str(source), where))
        return cut

    def _survey_files(self, utterance: Utterance) -> _Files | Unreadable:
        within = utterance._place.within
        if within:
            within = within[0], within[1]  # It is a list if it has been stored as JSON.
        surveys = [self._surveys.get(utterance.audio, utterance.command, within)]
        surveys += [self._surveys.get(Path(path)) for path in utterance._place.more_audio]
        files = []
        for source, header in surveys:
            if isinstance(header, Unreadable):
                return header
            files.append((source, header))
        if len({header.rate for _, header in files}) > 1:
            return Unreadable(f"{utterance.audio}: the files of its channels differ in their rates")
        return files


def _drop_times_of_origin(utterance: Utterance, header: Header) -> Utterance:
    """Drop the times of a row that holds its own audio, unless they lie within that audio."""
    start = utterance.start or 0
    duration = utterance.duration or 0
    is_outside = start >= header.seconds or start + duration > header.seconds + _ROUNDING_SECONDS
    if is_outside or is_precut(start, duration, header.seconds):
        return replace(utterance, start=None, duration=None)
    return utterance


def _make_audio_cut(utterance: Utterance, files: _Files) -> Cut | Unreadable:
    first_source, first_header = files[0]
    rate = first_header.rate
    frames = min(header.frames for _, header in files)
    sources = []
    channels: list[int] = []
    for source, header in files:
        file_channels = list(range(len(channels), len(channels) + header.channels))
        sources.append({"type": "file", "channels": file_channels, "source": str(source.path)})
        channels += file_channels
    chosen = _choose_channels(utterance, channels)
    missing = set(chosen) - set(channels)
    if missing:
        reason = f"{first_source}: it has no channel {min(missing)}"
        return Unreadable(reason, cause="no such channel")
    span = _find_samples(utterance, files, frames, rate)
    if isinstance(span, Unreadable):
        return span
    first, count = span
    custom: dict[str, Any] = {}
    access = [[source.span, header.find_route(first, count)] for source, header in files]
    if any(archive_span or route for archive_span, route in access):
        custom[ACCESS] = access
    if utterance._place.loudness is not None:
        custom[LOUDNESS] = utterance._place.loudness
    if first_header.downmix and len(files) == 1 and chosen == channels:
        custom[DOWNMIX] = list(first_header.downmix)
        channels = [0]
        chosen = [0]
        sources[0]["channels"] = [0]
    cut = make_bare_cut(
        utterance, first / rate, count / rate, chosen if len(chosen) > 1 else chosen[0]
    )
    cut["recording"] = {
        "id": utterance.id,
        "sources": sources,
        "sampling_rate": rate,
        "num_samples": frames,
        "duration": frames / rate,
        "channel_ids": channels,
    }
    if custom:
        cut["custom"] = custom
    return cut


def _choose_channels(utterance: Utterance, channels: list[int]) -> list[int]:
    named = utterance.channel
    if named is None and len(channels) > 1:
        named = utterance._place.side
    if named is None:
        return channels
    return [named] if isinstance(named, int) else sorted(set(named))


def _find_samples(
    utterance: Utterance, files: _Files, frames: int, rate: int
) -> tuple[int, int] | Unreadable:
    """Return the utterance's first sample in a recording of `frames`, and its number of samples."""
    source, header = files[0]
    total = frames / rate
    start = utterance.start or 0.0
    stated = utterance.duration
    may_be_from_header = not start and not header.libsndfile
    if stated and may_be_from_header and _repeats_wrong_header(source, stated, total):
        stated = None
    end = total + 1 if stated is None else start + stated
    for file, file_header in files:
        damage = file_header.damage
        if damage and end > damage.sample / rate + _ROUNDING_SECONDS:
            return Unreadable(f"{file}: {damage.reason}", cause=DAMAGED)
    sound = header.decoded_frames / rate
    if stated is None and total - start > 10 * sound + _MAX_GAP_SECONDS:
        reason = f"{source}: its timestamps spread {sound:.2f} s of sound over {total:.0f} s"
        return Unreadable(reason, cause=DAMAGED)
    if start >= total or start + (stated or 0) > total + _END_TOLERANCE_SECONDS:
        reason = f"{source}: it ends at {total:.2f} s, before {start + (stated or 0):.2f} s"
        return Unreadable(reason, cause=OUTSIDE)
    first = round(start * rate)
    last = frames
    if stated is not None and (
        utterance.start is not None or stated < total - _END_TOLERANCE_SECONDS
    ):
        last = min(last, round(end * rate))
    if last <= first:
        return Unreadable(f"{source}: the segment at {start:.2f} s has no samples", cause=OUTSIDE)
    return first, last - first


def _repeats_wrong_header(source: Source, stated: float, total: float) -> bool:
    """Return True if a tool has copied a wrong length from the file's header into the manifest."""
    if abs(stated - total) < _ROUNDING_SECONDS:
        return False
    claim = audio.read_header(source)
    return isinstance(claim, Header) and abs(claim.seconds - stated) < 0.006


def _make_features_cut(utterance: Utterance, features: dict[str, Any]) -> Cut | Unreadable:
    if not utterance.audio.is_file():
        return Unreadable(f"{utterance.audio}: No such file or directory", cause="missing audio")
    start = utterance.start or 0
    seconds = utterance.duration or features["duration"]
    stored_start = features.get("start", 0)
    stored_end = stored_start + features["duration"]
    if start < stored_start - 0.001 or start + seconds > stored_end + _END_TOLERANCE_SECONDS:
        return Unreadable(f"{utterance.audio}: its features cover only a part of it", cause=OUTSIDE)
    return make_bare_cut(utterance, start, seconds, 0) | {"features": features}


def make_bare_cut(
    utterance: Utterance, start: float, seconds: float, channel: int | list[int]
) -> Cut:
    """Return a cut with one supervision, and as yet without a recording or features.

    Args:
        utterance: Gives the id, the text and the other labels.
        start: The cut's start in its recording, in seconds.
        seconds: Its duration.
        channel: Its channel, or a list of several.
    """
    span = {"id": utterance.id, "start": start, "duration": seconds, "channel": channel}
    supervision = span | {"recording_id": utterance.id, "start": 0, "text": utterance.text}
    optional = {
        "speaker": utterance.speaker,
        "language": utterance.language,
        "custom": utterance.columns or None,
    }
    supervision |= {name: value for name, value in optional.items() if value is not None}
    kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
    return span | {"supervisions": [supervision], "type": kind}
