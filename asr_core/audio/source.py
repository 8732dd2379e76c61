"""Where the bytes of a recording are: a file, a member of an archive, or one of joined files."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from asr_core.audio import mpegts, ogg

EBML = b"\x1a\x45\xdf\xa3"  # how WebM and Matroska begin
# How the formats begin whose decoders stop, or stumble, where a second file has been appended.
_BEGINNINGS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE(?:fmt |JUNK|bext)",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        EBML + rb".{1,8}\x42\x86\x81",
        rb"\x00\x00\x00.ftyp[ -~]{4}",
        rb"#!AMR(?:-WB)?\n",
    )
]
_CHUNK, _OVERLAP = 1 << 18, 32
_AFTER_A_WAV = (b"ID3", b"id3 ", b"TAG", b"APETAGEX", b"LIST")
Span = tuple[int, int]  # the offset and the size, in bytes


class Source(NamedTuple):
    path: Path
    span: Span | None = None  # None: the whole file

    def __str__(self) -> str:
        return f"{self.path}:{self.span[0]}" if self.span else str(self.path)

    def open(self) -> "Window":
        return Window(self)


class Window(io.RawIOBase):
    """The bytes of a source, as a file of their own."""

    def __init__(self, source: Source) -> None:
        self._file = None
        self._file = source.path.open("rb", buffering=0)
        whole = os.fstat(self._file.fileno()).st_size
        self.offset, size = source.span or (0, whole)
        self.size, self._position = max(0, min(size, whole - self.offset)), 0
        self._gap = 0, 0

    def leave_out(self, gap: Span) -> None:
        self._gap, self.size = gap, self.size - gap[1]

    def at(self, position: int, count: int) -> bytes:
        assert self._file is not None
        count = max(0, min(count, self.size - position))
        before = min(count, max(0, self._gap[0] - position))
        start, file = self.offset + position, self._file.fileno()
        head = os.pread(file, before, start) if before else b""
        return head + os.pread(file, count - before, start + before + self._gap[1])

    def readinto(self, buffer: Any) -> int:
        content = self.at(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max(0, (0, self._position, self.size)[whence] + offset), 1 << 62)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


def joined_parts(window: Window) -> list[Span]:
    """Return the stretches of bytes that must each be opened by themselves. Most files have one.

    They are files that have been joined, as with `cat`, or the parts of a broadcast.
    """
    start = window.at(0, mpegts.SIGNATURE_BYTES)
    pattern = next((each for each in _BEGINNINGS if each.match(start)), None)
    splitter = splitter_for(start)
    starts = [0]
    if pattern:
        starts = list(_matches(window, pattern))
    elif splitter:
        chunks = (window.at(position, _CHUNK) for position in range(0, window.size, _CHUNK))
        position = 0
        for chunk in splitter(chunks):
            position += len(chunk)
            if not chunk:
                starts.append(position)
    return [(window.offset + a, b - a) for a, b in pairwise([*starts, window.size])]


def splitter_for(start: bytes) -> Callable[[Iterable[bytes]], Iterator[bytes]] | None:
    """Return what finds the parts of a broadcast that begins with `start`, if it is one."""
    if start.startswith(ogg.SIGNATURE):
        return ogg.with_breaks
    return mpegts.with_breaks if mpegts.is_transport_stream(start) else None


def _matches(window: Window, pattern: re.Pattern[bytes]) -> Iterator[int]:
    for position in range(0, window.size, _CHUNK):
        for match in pattern.finditer(window.at(position, _CHUNK + _OVERLAP)):
            if match.start() < _CHUNK:
                yield position + match.start()


def outruns_its_header(window: Window) -> bool:
    """Whether this is a WAV file that goes on, as one does whose recorder has been stopped."""
    start = window.at(0, 8)
    if not start.startswith(b"RIFF"):
        return False
    size = int.from_bytes(start[4:], "little")
    rest = window.at(8 + size, _CHUNK).lstrip(b"\0")
    return len(rest) > 256 and not rest.startswith(_AFTER_A_WAV)
