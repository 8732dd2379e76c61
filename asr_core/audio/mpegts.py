"""Cutting an MPEG transport stream where its sound moves to another PID, codec or program.

PyAV gives no packets of a track that appears after it has opened a file, so each part is opened by
itself. FFmpeg's `merge_pmt_versions` would not do: it pairs tracks by their place in the table, so
it mixes a new track into the one that is being read.
"""

import re
from collections.abc import Iterable, Iterator

SIGNATURE_BYTES = 1024
_PACKET = 188
# Blu-ray puts 4 bytes between the packets, and some receivers 16.
_SYNC_BYTES = re.compile(rb"G(?:(?:.{187}G){3}|(?:.{191}G){3}|(?:.{203}G){3})", re.DOTALL)
# A packet in which a table may begin: at once, or after an adaptation field.
_TABLE_PACKET = re.compile(
    rb"G(?=[\x40-\x5f].(?:[\x10-\x1f]\x00[\x00\x02]|[\x30-\x3f]))", re.DOTALL
)
# The pointer, the table's id, its length, its program, and the flags of a current first section.
_TABLE = re.compile(rb"\x00([\x00\x02])([\xb0-\xb3].)(..)[\xc1-\xff]\x00\x00", re.DOTALL)
_PAT = b"\x00"  # The PAT lists the programs, and a PMT lists the tracks of one program.
_CRC_BYTES = 4
_AUDIO_TYPES = {0x03, 0x04, 0x0F, 0x11, 0x1C, *range(0x80, 0x86), 0x87}
_PRIVATE_TYPE = 0x06
_AUDIO_DESCRIPTORS = {0x6A, 0x7A, 0x7B, 0x7C}  # AC-3, E-AC-3, DTS and AAC
_AUDIO_REGISTRATIONS = (b"Opus", b"AC-3", b"EAC3", b"BSSD", b"DTS")
_Listing = tuple[bytes, set[bytes]]  # A table's key, and its programs or its audio tracks.


def is_transport_stream(start: bytes) -> bool:
    """Return whether `start`, the first `SIGNATURE_BYTES` of a file, is of a transport stream.

    It need not begin at the start of a packet.
    """
    return _SYNC_BYTES.search(start[:SIGNATURE_BYTES]) is not None


def insert_breaks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks`, with an empty chunk wherever a new part begins."""
    first_entries: dict[bytes, set[bytes]] = {}
    rest = b""
    for chunk in chunks:
        content = rest + chunk
        start = 0
        end = max(0, len(content) - _PACKET + 1)  # A packet that begins later is incomplete.
        for match in _TABLE_PACKET.finditer(content):
            position = match.start()
            if position >= end:
                continue
            listing = _parse_table(content[position : position + _PACKET])
            if listing is None:
                continue
            table, entries = listing
            before = first_entries.setdefault(table, entries)
            if before - entries or (entries and not before):
                if start < position:
                    yield content[start:position]
                yield b""
                start = position
                first_entries = {table: entries}
        if start < end:
            yield content[start:end]
        rest = content[end:]
    if rest:
        yield rest


def _parse_table(packet: bytes) -> _Listing | None:
    """Read as much of a table as its first packet holds, which is nearly always all of it."""
    has_adaptation_field = packet[3] & 0x20
    match = _TABLE.match(packet, 5 + packet[4] if has_adaptation_field else 4)
    if match is None:
        return None
    body = packet[match.end() : match.end(2) + _parse_length(match[2]) - _CRC_BYTES]
    if match[1] == _PAT:
        return _PAT, {body[start : start + 4] for start in range(0, len(body), 4)}
    return match[3], set(_audio_tracks(body))


def _audio_tracks(table: bytes) -> Iterator[bytes]:
    """Yield the stream type and the PID of each audio track in a PMT."""
    start = 4 + _parse_length(table[2:4])
    while start + 5 <= len(table):
        end = start + 5 + _parse_length(table[start + 3 : start + 5])
        kind = table[start]
        if kind in _AUDIO_TYPES or (kind == _PRIVATE_TYPE and _is_audio(table[start + 5 : end])):
            yield table[start : start + 3]
        start = end


def _is_audio(descriptors: bytes) -> bool:
    while len(descriptors) >= 2:
        if descriptors[0] in _AUDIO_DESCRIPTORS or descriptors.startswith(_AUDIO_REGISTRATIONS, 2):
            return True
        descriptors = descriptors[2 + descriptors[1] :]
    return False


def _parse_length(field: bytes) -> int:
    return int.from_bytes(field, "big") & 0xFFF
