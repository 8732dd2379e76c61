"""Cutting chained Ogg into its links, which may differ in their codec, rate and channels."""

import re
from collections.abc import Iterable, Iterator

SIGNATURE = b"OggS\x00"
_PAGE = re.compile(SIGNATURE + rb"[\x00-\x07]")
_FIRST_PAGE = SIGNATURE + b"\x02"


def insert_breaks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks`, with an empty chunk wherever a new link begins."""
    follows_a_first_page = True  # A link begins with one first page for each of its streams.
    rest = b""
    for chunk in chunks:
        content = rest + chunk
        start = 0
        for page in _PAGE.finditer(content):
            is_first_page = page[0] == _FIRST_PAGE
            if is_first_page and not follows_a_first_page:
                if start < page.start():
                    yield content[start : page.start()]
                yield b""
                start = page.start()
            follows_a_first_page = is_first_page
        # Only what may begin a page is held back, so that a live page is decoded without delay.
        sizes = range(len(SIGNATURE) + 1)
        end = len(content) - max(size for size in sizes if content.endswith(SIGNATURE[:size]))
        if start < end:
            yield content[start:end]
        rest = content[end:]
    if rest:
        yield rest
