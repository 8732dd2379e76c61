"""Finding the gaps and overlaps of an audio track from its container's timestamps.

The player's clock is the time that a media player shows. It counts the gaps between packets, which
the decoded samples lack.

Timestamps cannot simply be obeyed. They are rounded, they jitter, they start again where files have
been joined, and a damaged one can be days off. So samples follow each other, unless the timestamps
of a whole second agree that they should not.
"""

import math
from collections import deque
from typing import NamedTuple

from asr_core.audio.edits import Edit

# All of these are in seconds.
_TOLERANCE = 0.1  # The samples may be this far from their timestamps.
_ROUNDING = 0.003  # Timestamps that never fall back by more than this are exact.
_MIN_LOSS = 0.009
_LOOKAHEAD = 1.0
_MAX_OVERLAP = 0.5  # After a longer step back, the sound is new and not a repeat.
_MAX_VIDEO_STEP = 10.0
_MIN_VIDEO_GAP = 0.5  # The tracks of a whole video seldom end at quite the same time.
_MAX_SILENCE = 12 * 3600.0  # The added silence may exceed the sound by this much.
_MAX_DROPPED_SHARE = 0.01  # No real clock drifts further, so the timestamps would be wrong.


class Timing(NamedTuple):
    """A container's statements about its timestamps, in seconds."""

    start: float | None  # The start of the earliest track, which players show as 0.
    max_gap: float  # A longer gap is a jump of the timestamps, unless the video goes on.
    end: float = math.inf  # A later timestamp is damaged.


class _Packet(NamedTuple):
    sample: int  # The index of its first sample among the decoded samples.
    seconds: float
    offset: float  # Its timestamp, less the seconds of sound before it.
    video_time: float | None  # Its time on the player's clock, judged by the video track.


class Clock:
    """A collector of a recording's edits, which takes the timestamps of packets as they arrive.

    Attributes:
        edits: The silence to add and the overlaps to drop, in the order of time.
        jumps: The number of jumps in the timestamps, across which the sound simply goes on.
    """

    def __init__(self) -> None:
        self.edits = deque[Edit]()
        self.jumps = 0
        self._rate = 0
        self._num_samples = 0
        self._added = 0  # The sum of the edits' sizes.
        self._dropped = 0
        self._dropped_until = 0
        self._pending = deque[_Packet]()
        self._timing = Timing(None, 0.0)
        self._origin: float | None = None  # The timestamp that stands for the time 0.
        self._previous_origin = math.inf  # The origin before the last jump.
        # These are the offsets of the last packet that has arrived, of the last that has been
        # placed, and of the last that has been checked. The third counts only if it was on time.
        self._last_offset: float | None = None
        self._placed_offset: float | None = None
        self._steady_offset = math.inf
        self._is_exact = True
        self._video_timestamp: float | None = None
        self._video_time = 0.0
        self._video_end = 0.0

    @property
    def num_final_samples(self) -> int:
        """The number of decoded samples before which no edit is still to come."""
        return self._pending[0].sample if self._pending else self._num_samples

    def start_part(self, timing: Timing, *, continues: bool) -> None:
        """Begin with the next container of the recording.

        Args:
            timing: What the container says of its timestamps.
            continues: Whether its timestamps continue those of the last container. If not, it is
                played after that one.
        """
        if continues and self._origin is not None:
            return
        self.finish()
        now = self._to_player_seconds(self._num_samples) if self._rate else 0.0
        self._timing = timing
        self._origin = None if timing.start is None else timing.start - now
        self._previous_origin = math.inf
        self._last_offset = None
        self._placed_offset = None
        self._steady_offset = math.inf
        self._is_exact = True
        self._video_timestamp = timing.start
        self._video_time = now

    def add_video(self, timestamp: float, seconds: float) -> None:
        """Note a video packet, which shows that time passes even where there is no sound.

        The packet is due at `timestamp`, in seconds, and is shown for `seconds`.
        """
        if self._origin is None:
            self._origin = timestamp - self._video_time
        step = 0.0 if self._video_timestamp is None else timestamp - self._video_timestamp
        if abs(step) <= _MAX_VIDEO_STEP:
            self._video_time += step
        self._video_timestamp = timestamp
        self._video_end = self._video_time + min(seconds, _MAX_VIDEO_STEP)

    def add_audio(self, timestamp: float | None, samples: int, rate: int) -> None:
        """Note an audio packet that has been decoded.

        Args:
            timestamp: When it is due, in seconds. With None, it follows the last packet.
            samples: The number of samples that it has given.
            rate: Their sampling rate in Hz.
        """
        self._rate = rate
        if timestamp is not None and samples:
            offset = timestamp - self._num_samples / rate
            if self._last_offset is not None and offset < self._last_offset - _ROUNDING:
                self._is_exact = False
            self._last_offset = offset
            if not self._pending and abs(offset - self._steady_offset) <= _ROUNDING:
                self._placed_offset = offset  # Nearly all packets take this fast path.
            else:
                video_time = self._to_video_time(timestamp)
                self._pending.append(_Packet(self._num_samples, samples / rate, offset, video_time))
        self._num_samples += samples
        while self._pending and self._is_ready(self._pending[0]):
            self._place_next()

    def finish(self) -> None:
        """Place the pending packets, and add silence up to the end of the video."""
        while self._pending:
            self._place_next()
        if self._rate and self._dropped_until <= self._num_samples:
            rest = self._video_end - self._to_player_seconds(self._num_samples)
            if rest > _MIN_VIDEO_GAP and self._can_add_silence(rest):
                self._add_edit(self._num_samples, rest)

    def _to_player_seconds(self, sample: int) -> float:
        return (sample + self._added) / self._rate

    def _to_video_time(self, timestamp: float) -> float | None:
        if self._video_end and self._video_timestamp is not None:
            ahead = timestamp - self._video_timestamp
            if abs(ahead) <= _MAX_VIDEO_STEP:
                return self._video_time + ahead
        return None

    def _lag(self, packet: _Packet) -> float:
        """Return by how much the packet is due later than it would be played."""
        if self._origin is None:
            return 0.0
        return packet.offset - self._origin - self._added / self._rate

    def _follows_a_loss(self, packet: _Packet) -> bool:
        """Return whether exact timestamps have skipped any whole packets before this one."""
        if not self._is_exact or self._placed_offset is None:
            return False
        step = packet.offset - self._placed_offset
        return step > _MIN_LOSS and abs(math.remainder(step, packet.seconds)) <= _ROUNDING

    def _needs_lookahead(self, packet: _Packet) -> bool:
        return abs(self._lag(packet)) > _TOLERANCE or self._follows_a_loss(packet)

    def _is_ready(self, packet: _Packet) -> bool:
        has_waited = self._num_samples - packet.sample >= _LOOKAHEAD * self._rate
        return (has_waited and len(self._pending) > 1) or not self._needs_lookahead(packet)

    def _place_next(self) -> None:
        packet = self._pending[0]
        if self._needs_lookahead(packet) and packet.sample >= self._dropped_until:
            lags = [self._lag(each) for each in self._pending]
            min_lag = min(lags)
            max_lag = max(lags)
            if min_lag > _TOLERANCE or (min_lag > _MIN_LOSS and self._follows_a_loss(packet)):
                self._step_forward(packet, min_lag)
            elif max_lag < -_TOLERANCE:
                self._step_back(packet, max_lag)
        if self._placed_offset is None and abs(self._lag(packet)) <= _TOLERANCE:
            # An encoder's delay puts most tracks a little off, which is not worth an edit.
            self._origin = packet.offset - self._added / self._rate
        self._placed_offset = packet.offset
        self._steady_offset = packet.offset if abs(self._lag(packet)) <= _TOLERANCE else math.inf
        self._pending.popleft()

    def _step_forward(self, packet: _Packet, lag: float) -> None:
        if self._returns_from_a_jump(lag):
            return
        timestamp = packet.offset + packet.sample / self._rate
        is_credible = lag <= self._timing.max_gap and timestamp <= self._timing.end
        if is_credible and self._can_add_silence(lag):
            self._add_edit(packet.sample, lag)
        else:
            self._jump(packet, lag)

    def _step_back(self, packet: _Packet, lag: float) -> None:
        if self._returns_from_a_jump(lag):
            return
        is_drift = self._dropped <= _MAX_DROPPED_SHARE * self._num_samples
        if self.edits and abs(self.edits[-1].size / self._rate + lag) <= _TOLERANCE:
            self._added -= self.edits.pop().size  # The timestamps after that gap were damaged.
        elif is_drift and -lag <= _MAX_OVERLAP and self._placed_offset is not None:
            pending_seconds = (self._num_samples - packet.sample) / self._rate
            self._add_edit(packet.sample, max(lag, -pending_seconds))
        else:
            self._jump(packet, lag)

    def _returns_from_a_jump(self, lag: float) -> bool:
        assert self._origin is not None
        if abs(lag) <= _TOLERANCE or abs(self._origin + lag - self._previous_origin) > _TOLERANCE:
            return False
        self._origin = self._previous_origin
        self._previous_origin = math.inf
        return True

    def _jump(self, packet: _Packet, lag: float) -> None:
        """Go on without a gap, or with the gap that the video shows."""
        assert self._origin is not None
        gap = (packet.video_time or 0.0) - self._to_player_seconds(packet.sample)
        if gap > _MIN_VIDEO_GAP and self._can_add_silence(gap):
            self._add_edit(packet.sample, gap)
            lag -= gap
        if abs(lag) > _TOLERANCE:
            self.jumps += 1
            self._previous_origin = self._origin
            self._origin += lag

    def _can_add_silence(self, seconds: float) -> bool:
        return (self._added - self._num_samples) / self._rate + seconds <= _MAX_SILENCE

    def _add_edit(self, sample: int, seconds: float) -> None:
        size = round(seconds * self._rate)
        self.edits.append(Edit(sample, size, sample + self._added))
        self._added += size
        if size < 0:
            self._dropped -= size
            self._dropped_until = sample - size
