"""Where the bytes of a recording are: a file, a member of an archive, or one of joined files."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from asr_core.audio import mpegts, ogg

EBML = b"\x1a\x45\xdf\xa3"  # The signature of WebM and Matroska.
# The signatures of formats whose decoders stop or fail where a second file has been appended.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE(?:fmt |JUNK|bext)",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        EBML + rb".{1,8}\x42\x86\x81",
        rb"\x00\x00\x00.ftyp[ -~]{4}",
        rb"#!AMR(?:-WB)?\n",
    )
]
_CHUNK = 1 << 18
_OVERLAP = 32
_WAV_TRAILERS = (b"ID3", b"id3 ", b"TAG", b"APETAGEX", b"LIST")
Span = tuple[int, int]  # An offset and a size, in bytes.


class Source(NamedTuple):
    """The bytes of a recording: a whole file, or a span of one."""

    path: Path
    span: Span | None = None  # None stands for the whole file.

    def __str__(self) -> str:
        return f"{self.path}:{self.span[0]}" if self.span else str(self.path)

    def open(self) -> "SourceFile":
        """Open the bytes for reading."""
        return SourceFile(self)


class SourceFile(io.RawIOBase):
    """The bytes of a source, as a seekable file of their own."""

    def __init__(self, source: Source) -> None:
        self._file = None  # `close` is also called if the next line fails.
        self._file = source.path.open("rb", buffering=0)
        file_size = os.fstat(self._file.fileno()).st_size
        self.offset, size = source.span or (0, file_size)
        self.size = max(0, min(size, file_size - self.offset))
        self._position = 0
        self._skipped: Span = (0, 0)

    def leave_out(self, span: Span) -> None:
        """Hide the bytes of `span`, so that those after it follow those before it."""
        self._skipped = span
        self.size -= span[1]

    def read_at(self, position: int, count: int) -> bytes:
        """Return up to `count` bytes from `position`, without moving the file's position."""
        assert self._file is not None
        count = max(0, min(count, self.size - position))
        before = min(count, max(0, self._skipped[0] - position))
        start = self.offset + position
        descriptor = self._file.fileno()
        head = os.pread(descriptor, before, start) if before else b""
        return head + os.pread(descriptor, count - before, start + before + self._skipped[1])

    def readinto(self, buffer: Any) -> int:
        content = self.read_at(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (0, self._position, self.size)[whence]  # SEEK_SET, SEEK_CUR and SEEK_END
        self._position = min(max(0, origin + offset), 1 << 62)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


def find_parts(file: SourceFile) -> list[Span]:
    """Return the spans of `file` that must each be opened by themselves. Most files have one.

    They are files that have been joined, as with `cat`, or the parts of a broadcast.
    """
    start = file.read_at(0, mpegts.SIGNATURE_BYTES)
    pattern = next((each for each in _SIGNATURES if each.match(start)), None)
    splitter = choose_splitter(start)
    starts = [0]
    if pattern:
        starts = list(_find_all(file, pattern))
    elif splitter:
        chunks = (file.read_at(position, _CHUNK) for position in range(0, file.size, _CHUNK))
        position = 0
        for chunk in splitter(chunks):
            position += len(chunk)
            if not chunk:
                starts.append(position)
    return [(file.offset + begin, end - begin) for begin, end in pairwise([*starts, file.size])]


def choose_splitter(start: bytes) -> Callable[[Iterable[bytes]], Iterator[bytes]] | None:
    """Return the function that finds the parts of a stream that begins with `start`, if any."""
    if start.startswith(ogg.SIGNATURE):
        return ogg.insert_breaks
    return mpegts.insert_breaks if mpegts.is_transport_stream(start) else None


def _find_all(file: SourceFile, pattern: re.Pattern[bytes]) -> Iterator[int]:
    for position in range(0, file.size, _CHUNK):
        for match in pattern.finditer(file.read_at(position, _CHUNK + _OVERLAP)):
            if match.start() < _CHUNK:
                yield position + match.start()


def is_unfinished_wav(file: SourceFile) -> bool:
    """Return whether `file` is a WAV file with more audio than its header says.

    A recorder that has been stopped before it could close the file leaves such a header.
    """
    start = file.read_at(0, 8)
    if not start.startswith(b"RIFF"):
        return False
    size = int.from_bytes(start[4:], "little")
    rest = file.read_at(8 + size, _CHUNK).lstrip(b"\0")
    return len(rest) > 256 and not rest.startswith(_WAV_TRAILERS)
