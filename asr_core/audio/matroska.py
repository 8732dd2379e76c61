"""Seeking in WebM and Matroska files, which have no index if a browser has recorded them.

FFmpeg would read all that comes before. So it is shown the header, and then the right cluster.
"""

import re

from asr_core.audio.source import EBML, Span, Window

_CLUSTER = re.compile(rb"\x1f\x43\xb6\x75.{1,8}?(?:\xe7|\xbf\x84)", re.DOTALL)
_REACHES = (1 << 16, 1 << 20, 1 << 24)  # bytes


def clusters_before(window: Window, position: int) -> Span | None:
    """Those that end before `position`; None for a file of another format."""
    if window.at(0, len(EBML)) != EBML:
        return None
    first = next(filter(None, (_CLUSTER.search(window.at(0, x)) for x in _REACHES)), None)
    for start in (max(0, position - reach) for reach in _REACHES):
        if first and (found := list(_CLUSTER.finditer(window.at(start, position - start)))):
            return first.start(), start + found[-1].start() - first.start()
    return None
