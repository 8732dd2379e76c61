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
    """The scores of a recording's frames, with times in seconds. Digital silence has no frames."""

    scores: Spool[Scores]  # a part for each window
    starts: Floats  # of each frame
    ends: Floats
    window_frames: list[int]  # the first frame of each window
    window_times: list[tuple[float, float]]  # the span of each one's audio
    pauses: list[int]  # the frames at which speech goes on after a cut without an overlap
    duration: float

    @classmethod
    def of(cls, windows: Iterable[WindowOutput]) -> "Timeline":
        """Join the outputs of `windows`. Where they overlap, each gives the frames that it owns."""
        scores = Spool[Scores]()
        starts: list[Floats] = [np.zeros(0)]
        ends: list[Floats] = [np.zeros(0)]
        window_frames = []
        window_times = []
        pauses = []
        frame_count = 0
        duration = 0.0
        for output in windows:
            window = output.window
            duration = window.end / window.rate
            edges = output.frame_edges
            middles = window.rate * (edges[:-1] + edges[1:]) / 2
            is_owned = (window.start <= middles) & (middles < window.end)
            if not output.scores or not is_owned.any():
                continue
            scores.append(Scores(output.scores.tokens[is_owned], output.scores.log_probs[is_owned]))
            starts.append(edges[:-1][is_owned])
            ends.append(edges[1:][is_owned])
            window_frames.append(frame_count)
            window_times.append(window.span)
            if window.first >= window.start and not window.is_pause:
                pauses.append(frame_count)
            frame_count += len(starts[-1])
        times = np.concatenate(starts), np.concatenate(ends)
        return cls(scores, *times, window_frames, window_times, pauses, duration)

    def window_span_at(self, frame: int) -> tuple[float, float]:
        """Return the start and the end of the window that `frame` is from."""
        return self.window_times[bisect_right(self.window_frames, frame) - 1]

    def worst_stretch(self, costs: Floats, first: int, end: int) -> tuple[slice, float]:
        """Return the costliest 1.2 s of the frames from `first` to `end`, and its summed `costs`.

        One wrong word then shows, however long its line is.
        """
        step = self.ends[first] - self.starts[first]
        width = min(end - first, max(1, round(_STRETCH_SECONDS / step)))
        sums: Floats = np.convolve(costs[first:end], np.ones(width), "valid")
        worst = np.flatnonzero(sums >= sums.max() - 1e-9)
        start = first + int(worst[len(worst) // 2])
        return slice(start, start + width), float(sums.max())
