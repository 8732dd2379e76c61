"""Telling what a file that is not text seems to be, so that its refusal names the true cause."""

import re

SIGNATURE_BYTES = 512
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")
_KINDS = {
    rb"PAR1": "a Parquet file, where only text can be read. Save it as CSV",
    rb"ARROW1|\xff\xff\xff\xff": (
        "an Arrow file, as save_to_disk writes them. Write the data set with to_parquet"
    ),
    rb"PK\x03\x04": "a spreadsheet, a document or a ZIP archive. Save it as CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet or a document. Save it as CSV or as plain text",
    rb".{257}ustar": "a tar archive. Unpack it, and name the list of its transcripts",
    rb"7z\xbc\xaf|Rar!": "an archive. Unpack it, and name the list of its transcripts",
    rb"RIFF|RF64|fLaC|OggS|ID3|\xff[\xe3\xf3\xfb]|NIST_1A|FORM|....ftyp|\x1a\x45\xdf\xa3": (
        "a recording. Name a file of text, such as a table with the columns path and text"
    ),
    rb"SQLite format": "an SQLite database. Export its table as CSV",
    rb"\x80[\x02-\x05]|\x93NUMPY|\x89HDF": "a pickle or an array. Save its contents as CSV",
}


def describe_binary(start: bytes) -> str | None:
    """Return the kind of a file that has this `start`, and what to do; or None if it is unknown."""
    if not _CONTROL_BYTE.search(start):  # A text may begin with any of the words above.
        return None
    return next((kind for mark, kind in _KINDS.items() if re.match(mark, start, re.DOTALL)), None)
