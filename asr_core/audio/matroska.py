"""Seeking in WebM and Matroska files, which have no index if a browser has recorded them.

FFmpeg would read all that comes before. So it is shown the header, and then the right cluster.
"""

import re

from asr_core.audio.source import EBML, SourceFile, Span

_CLUSTER = re.compile(rb"\x1f\x43\xb6\x75.{1,8}?(?:\xe7|\xbf\x84)", re.DOTALL)
_SEARCH_BYTES = (1 << 16, 1 << 20, 1 << 24)


def find_skippable_clusters(file: SourceFile, position: int) -> Span | None:
    """Return the bytes of the clusters that end before the byte `position` of `file`.

    The result is None for a file of another format, or if no cluster is found.
    """
    if file.read_at(0, len(EBML)) != EBML:
        return None
    for size in _SEARCH_BYTES:
        first = _CLUSTER.search(file.read_at(0, size))
        if first:
            break
    else:
        return None
    for size in _SEARCH_BYTES:
        start = max(0, position - size)
        clusters = list(_CLUSTER.finditer(file.read_at(start, position - start)))
        if clusters:
            return first.start(), start + clusters[-1].start() - first.start()
    return None
