"""The frames of a whole recording, joined from its windows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from asr_core.decoding.forced import Floats, Scores
from asr_core.inference.listener import Heard


class Timeline(NamedTuple):
    """Pauses have no frames."""

    scores: Scores
    starts: Floats  # of each frame, in seconds
    ends: Floats
    bounds: Floats  # (frames, 2): the audio around each that has been heard

    @property
    def pauses(self) -> list[int]:
        """The frames that come after one."""
        return list(1 + np.flatnonzero(self.bounds[1:, 0] >= self.bounds[:-1, 1]))

    @classmethod
    def of(cls, windows: Iterable[Heard]) -> "Timeline | None":
        """None if there is no frame. Where windows overlap, each gives those of its share."""
        parts = []
        for heard in windows:
            if heard.scores:
                window, edges = heard.window, heard.edges
                middles = window.rate * (edges[:-1] + edges[1:]) / 2
                own = (window.start <= middles) & (middles < window.end)
                columns = *heard.scores, edges[:-1], edges[1:], np.tile(window.heard, (len(own), 1))
                parts += [[column[own] for column in columns]] if own.any() else []
        if not parts:
            return None
        tokens, log_probs, *times = map(np.concatenate, zip(*parts, strict=True))
        return cls(Scores(tokens, log_probs), *times)
