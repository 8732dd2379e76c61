"""Finding from a container's timestamps where its sound track parts from the player's clock.

Timestamps cannot simply be obeyed. They are rounded, they jitter, they start again where files have
been joined, and a damaged one can be days off. So samples follow each other, unless the timestamps
of a whole second agree that they should not.
"""

import math
from collections import deque
from typing import NamedTuple

from asr_core.audio.edits import Edit

# All of these are in seconds.
_TOLERANCE = 0.1  # The samples may be so far from their timestamps.
_ROUNDING = 0.003  # Timestamps that never fall back by more than this are exact.
_SHORTEST_LOSS = 0.009
_LOOKAHEAD = 1.0
_LONGEST_OVERLAP = 0.5  # After a longer step back, the sound is new and not a repeat.
_LONGEST_PICTURE_STEP = 10.0
_SHORTEST_PICTURE_GAP = 0.5  # The tracks of a whole video seldom end at quite the same time.
_MOST_SILENCE = 12 * 3600.0  # beyond the length of the sound
_MOST_DROPPED_SHARE = 0.01  # No real clock drifts further, so the timestamps would be wrong.


class Timing(NamedTuple):
    """What a container says of its timestamps, in seconds."""

    start: float | None  # of its earliest track, which players show as 0
    longest_gap: float  # A longer one is a jump of the timestamps, unless the picture goes on.
    end: float = math.inf  # A later timestamp is damaged.


class _Packet(NamedTuple):
    sample: int  # its first, among the decoded samples
    seconds: float  # of its sound
    offset: float  # its timestamp, less the seconds of sound before it
    time_by_picture: float | None  # on the player's clock


class Clock:
    """Collects the `edits` of a recording from the timestamps of its packets, as they come."""

    def __init__(self) -> None:
        self.edits = deque[Edit]()
        self.jumps = 0  # of the timestamps, across which the sound simply goes on
        self._rate = 0
        self._samples = 0
        self._added = 0  # the sum of the edits' sizes
        self._dropped = 0
        self._dropped_until = 0
        self._waiting = deque[_Packet]()
        self._timing = Timing(None, 0.0)
        self._origin: float | None = None  # the timestamp that stands for the time 0
        self._former_origin = math.inf  # before the last jump
        self._last_offset: float | None = None  # of the last packet that has come
        self._settled_offset: float | None = None  # of the last packet that has been placed
        self._steady_offset = math.inf  # of the last that has been checked, if it was on time
        self._is_exact = True
        self._picture_stamp: float | None = None
        self._picture_time = 0.0
        self._picture_end = 0.0

    @property
    def settled(self) -> int:
        """The number of decoded samples before which no edit is still to come."""
        return self._waiting[0].sample if self._waiting else self._samples

    def start_part(self, timing: Timing, *, continues: bool) -> None:
        """Begin with a container. Unless it `continues` the last one, it is played after that."""
        if continues and self._origin is not None:
            return
        self.finish()
        now = self._time(self._samples) if self._rate else 0.0
        self._timing = timing
        self._origin = None if timing.start is None else timing.start - now
        self._former_origin = math.inf
        self._last_offset = None
        self._settled_offset = None
        self._steady_offset = math.inf
        self._is_exact = True
        self._picture_stamp = timing.start
        self._picture_time = now

    def add_picture(self, stamp: float, seconds: float) -> None:
        """Note a packet of the video track, which shows that time passes without sound."""
        if self._origin is None:
            self._origin = stamp - self._picture_time
        step = 0.0 if self._picture_stamp is None else stamp - self._picture_stamp
        if abs(step) <= _LONGEST_PICTURE_STEP:
            self._picture_time += step
        self._picture_stamp = stamp
        self._picture_end = self._picture_time + min(seconds, _LONGEST_PICTURE_STEP)

    def add_sound(self, stamp: float | None, samples: int, rate: int) -> None:
        """Note the `samples` that a packet has given. Without a `stamp` they follow the last."""
        self._rate = rate
        if stamp is not None and samples:
            offset = stamp - self._samples / rate
            if self._last_offset is not None and offset < self._last_offset - _ROUNDING:
                self._is_exact = False
            self._last_offset = offset
            if not self._waiting and abs(offset - self._steady_offset) <= _ROUNDING:
                self._settled_offset = offset  # Nearly all packets take this short way.
            else:
                by_picture = self._time_by_picture(stamp)
                self._waiting.append(_Packet(self._samples, samples / rate, offset, by_picture))
        self._samples += samples
        while self._waiting and self._is_ready(self._waiting[0]):
            self._place_next()

    def finish(self) -> None:
        """Place the packets that wait, and add silence up to the end of the picture."""
        while self._waiting:
            self._place_next()
        if self._rate and self._dropped_until <= self._samples:
            rest = self._picture_end - self._time(self._samples)
            if rest > _SHORTEST_PICTURE_GAP and self._has_room_for(rest):
                self._edit(self._samples, rest)

    def _time(self, sample: int) -> float:
        return (sample + self._added) / self._rate

    def _time_by_picture(self, stamp: float) -> float | None:
        if self._picture_end and self._picture_stamp is not None:
            ahead = stamp - self._picture_stamp
            if abs(ahead) <= _LONGEST_PICTURE_STEP:
                return self._picture_time + ahead
        return None

    def _lag(self, packet: _Packet) -> float:
        """Return by how much the packet is due later than it would be played."""
        if self._origin is None:
            return 0.0
        return packet.offset - self._origin - self._added / self._rate

    def _follows_a_loss(self, packet: _Packet) -> bool:
        """Whether exact timestamps have skipped whole packets, however few, before this one."""
        if not self._is_exact or self._settled_offset is None:
            return False
        step = packet.offset - self._settled_offset
        return step > _SHORTEST_LOSS and abs(math.remainder(step, packet.seconds)) <= _ROUNDING

    def _is_doubtful(self, packet: _Packet) -> bool:
        return abs(self._lag(packet)) > _TOLERANCE or self._follows_a_loss(packet)

    def _is_ready(self, packet: _Packet) -> bool:
        has_waited = self._samples - packet.sample >= _LOOKAHEAD * self._rate
        return (has_waited and len(self._waiting) > 1) or not self._is_doubtful(packet)

    def _place_next(self) -> None:
        packet = self._waiting[0]
        if self._is_doubtful(packet) and packet.sample >= self._dropped_until:
            lags = [self._lag(each) for each in self._waiting]
            least = min(lags)
            most = max(lags)
            if least > _TOLERANCE or (least > _SHORTEST_LOSS and self._follows_a_loss(packet)):
                self._step_forward(packet, least)
            elif most < -_TOLERANCE:
                self._step_back(packet, most)
        if self._settled_offset is None and abs(self._lag(packet)) <= _TOLERANCE:
            # An encoder's delay puts most tracks a little off, which is not worth an edit.
            self._origin = packet.offset - self._added / self._rate
        self._settled_offset = packet.offset
        self._steady_offset = packet.offset if abs(self._lag(packet)) <= _TOLERANCE else math.inf
        self._waiting.popleft()

    def _step_forward(self, packet: _Packet, lag: float) -> None:
        if self._returns_from_a_jump(lag):
            return
        stamp = packet.offset + packet.sample / self._rate
        is_credible = lag <= self._timing.longest_gap and stamp <= self._timing.end
        if is_credible and self._has_room_for(lag):
            self._edit(packet.sample, lag)
        else:
            self._jump(packet, lag)

    def _step_back(self, packet: _Packet, lag: float) -> None:
        if self._returns_from_a_jump(lag):
            return
        is_drift = self._dropped <= _MOST_DROPPED_SHARE * self._samples
        if self.edits and abs(self.edits[-1].size / self._rate + lag) <= _TOLERANCE:
            self._added -= self.edits.pop().size  # The timestamps after that gap were damaged.
        elif is_drift and -lag <= _LONGEST_OVERLAP and self._settled_offset is not None:
            waiting = (self._samples - packet.sample) / self._rate
            self._edit(packet.sample, max(lag, -waiting))
        else:
            self._jump(packet, lag)

    def _returns_from_a_jump(self, lag: float) -> bool:
        assert self._origin is not None
        if abs(lag) <= _TOLERANCE or abs(self._origin + lag - self._former_origin) > _TOLERANCE:
            return False
        self._origin = self._former_origin
        self._former_origin = math.inf
        return True

    def _jump(self, packet: _Packet, lag: float) -> None:
        """Go on without a gap, or with the one that the picture shows."""
        assert self._origin is not None
        gap = (packet.time_by_picture or 0.0) - self._time(packet.sample)
        if gap > _SHORTEST_PICTURE_GAP and self._has_room_for(gap):
            self._edit(packet.sample, gap)
            lag -= gap
        if abs(lag) > _TOLERANCE:
            self.jumps += 1
            self._former_origin = self._origin
            self._origin += lag

    def _has_room_for(self, seconds: float) -> bool:
        return (self._added - self._samples) / self._rate + seconds <= _MOST_SILENCE

    def _edit(self, sample: int, seconds: float) -> None:
        size = round(seconds * self._rate)
        self.edits.append(Edit(sample, size, sample + self._added))
        self._added += size
        if size < 0:
            self._dropped -= size
            self._dropped_until = sample - size
