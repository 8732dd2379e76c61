"""The frames of a whole recording, joined from its windows."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from asr_core.decoding.forced import Floats, Scores
from asr_core.decoding.spool import Spool
from asr_core.inference.offline.batched_runner import WindowOutput

_STRETCH_SECONDS = 1.2


class Timeline(NamedTuple):
    """Times are in seconds. Digital silence has no frames."""

    scores: Spool[Scores]  # a part for each window
    starts: Floats  # of each frame
    ends: Floats
    window_frames: list[int]  # the first frame of each window
    window_times: list[tuple[float, float]]  # the audio that each has heard
    pauses: list[int]  # the frames at which speech goes on after a cut without an overlap
    duration: float

    @classmethod
    def of(cls, windows: Iterable[WindowOutput]) -> "Timeline":
        """Join the windows. Where they overlap, each gives the frames of its share."""
        scores = Spool[Scores]()
        starts: list[Floats] = [np.zeros(0)]
        ends: list[Floats] = [np.zeros(0)]
        window_frames = []
        window_times = []
        pauses = []
        frame_count = 0
        duration = 0.0
        for heard in windows:
            window = heard.window
            duration = window.end / window.rate
            edges = heard.edges
            middles = window.rate * (edges[:-1] + edges[1:]) / 2
            own = (window.start <= middles) & (middles < window.end)
            if not heard.scores or not own.any():
                continue
            scores.append(Scores(heard.scores.tokens[own], heard.scores.log_probs[own]))
            starts.append(edges[:-1][own])
            ends.append(edges[1:][own])
            window_frames.append(frame_count)
            window_times.append(window.heard)
            if window.first >= window.start and not window.is_pause:
                pauses.append(frame_count)
            frame_count += len(starts[-1])
        times = np.concatenate(starts), np.concatenate(ends)
        return cls(scores, *times, window_frames, window_times, pauses, duration)

    def heard_around(self, frame: int) -> tuple[float, float]:
        """Return the start and the end of the window that a frame is from."""
        return self.window_times[bisect_right(self.window_frames, frame) - 1]

    def worst_stretch(self, costs: Floats, first: int, end: int) -> tuple[slice, float]:
        """Return the 1.2 s of those frames that cost most, and the sum of their costs.

        One wrong word then shows, however long its line is.
        """
        step = self.ends[first] - self.starts[first]
        width = min(end - first, max(1, round(_STRETCH_SECONDS / step)))
        sums: Floats = np.convolve(costs[first:end], np.ones(width), "valid")
        worst = np.flatnonzero(sums >= sums.max() - 1e-9)
        start = first + int(worst[len(worst) // 2])
        return slice(start, start + width), float(sums.max())
