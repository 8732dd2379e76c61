"""Finding the reference that each hypothesis is for, by its id or by its recording's name.

Both sides are tables with the columns `id` and `recording`. `decode.py` names an utterance as its
manifest does, while `asr transcribe` knows only the file, so the whole set decides which is meant.
"""

import sqlite3
import unicodedata
from pathlib import PurePosixPath

from asr_core.errors import Refused
from asr_core.storage.suffixes import SUFFIXES

_MAX_PATH_DEPTH = 8  # Folders further up than this do not help to tell files apart.


def normalize_id(name: str) -> str:
    """Return `name` as training and `asr transcribe` write an id: composed, and without spaces."""
    return "_".join(unicodedata.normalize("NFC", name).split())


def match(database: sqlite3.Connection, system: str, *, has_flat_names: bool) -> bool:
    """Fill in each hypothesis's `partner`, which is the rowid of its reference.

    The partner of a whole recording is the `first_segment` of that recording.

    Args:
        database: Holds the table `reference`, and that of the system.
        system: The name of the hypotheses' table.
        has_flat_names: Whether the hypotheses have `_` for the slashes of a path, as ctm has.

    Returns:
        Whether the hypotheses have been matched with recordings, and not by their ids.
    """

    def count(query: str) -> int:
        return database.execute(f"SELECT count(*) FROM {query}").fetchone()[0]

    by_id = f"SELECT rowid FROM reference WHERE id = {system}.id"
    database.execute(f"UPDATE {system} SET partner = ({by_id})")
    num_by_id = count(f"{system} WHERE partner IS NOT NULL")
    has_recordings = count("reference WHERE recording IS NOT NULL") > 0
    if num_by_id == count(system) and not has_recordings:
        return False

    _pair_by_name(database, system, has_flat_names=has_flat_names)
    num_by_name = count("pairs")
    num_ambiguous = count("ambiguous")
    if num_by_id > num_by_name + num_ambiguous:
        return False
    if num_by_id and num_by_id >= num_by_name and not has_recordings:
        return False
    if num_ambiguous:
        if num_by_id == count("reference"):
            return False
        name, key = database.execute("SELECT id, key FROM ambiguous").fetchone()
        raise Refused(
            f"The hypothesis {name} cannot be told from others: several recordings are called "
            f"{key}. Transcribe them in one call, which then writes their paths."
        )
    if num_by_id == num_by_name:
        _refuse_conflicting_matches(database, system)
    by_name = f"SELECT reference FROM pairs WHERE hypothesis = {system}.rowid"
    database.execute(f"UPDATE {system} SET partner = ({by_name})")
    return True


def _pair_by_name(database: sqlite3.Connection, system: str, *, has_flat_names: bool) -> None:
    """Make the table `pairs` of those whose paths end alike, and like no other on either side.

    The table `ambiguous` gets the hypotheses that are left over although a free reference fits
    them.
    """
    database.executescript("""
        DROP TABLE IF EXISTS names;
        DROP TABLE IF EXISTS pairs;
        DROP TABLE IF EXISTS ambiguous;
        CREATE TABLE names (key TEXT, reference INTEGER, hypothesis INTEGER);
        CREATE TABLE pairs (reference INTEGER UNIQUE, hypothesis INTEGER UNIQUE);
    """)
    depth = 1
    query = f"SELECT rowid, id, recording FROM {system} WHERE coalesce(start, 0) = 0"
    for number, name, recording in database.execute(query):
        parts = _split_path(name, recording, is_flat=has_flat_names)
        depth = max(depth, name.count("_") + 1 if has_flat_names else len(parts))
        keys = _make_keys(parts, is_flat=has_flat_names)
        database.executemany("INSERT INTO names VALUES (?, NULL, ?)", ((x, number) for x in keys))
    query = "SELECT rowid, id, recording FROM reference WHERE rowid = first_segment"
    for number, name, recording in database.execute(query):
        parts = _split_path(name, recording, is_flat=False)
        keys = _make_keys(parts[-depth:], is_flat=has_flat_names)
        database.executemany("INSERT INTO names VALUES (?, ?, NULL)", ((x, number) for x in keys))
    database.executescript(f"""
        INSERT OR IGNORE INTO pairs
            SELECT max(reference), max(hypothesis) FROM names GROUP BY key
            HAVING count(reference) = 1 AND count(hypothesis) = 1 ORDER BY length(key) DESC;
        CREATE TABLE ambiguous AS
            SELECT id, min(key) AS key FROM names JOIN {system} ON {system}.rowid = hypothesis
            WHERE hypothesis NOT IN (SELECT hypothesis FROM pairs) AND key IN (
                SELECT key FROM names
                WHERE reference IS NOT NULL AND reference NOT IN (SELECT reference FROM pairs)
            )
            GROUP BY hypothesis;
    """)


def _split_path(name: str, recording: str | None, *, is_flat: bool) -> list[str]:
    """Return the folders and the file's name. An id that names no audio file stays in one piece."""
    path = normalize_id(recording or name).casefold()
    if recording is None and not path.endswith(SUFFIXES):
        return [path]
    if is_flat and recording is None:
        return path.split("_")
    return list(PurePosixPath(path.replace("\\", "/").lstrip("/")).parts[-_MAX_PATH_DEPTH:])


def _make_keys(parts: list[str], *, is_flat: bool) -> set[str]:
    """Return each tail of a path, with the file's suffix and without."""
    separator = "_" if is_flat else "/"
    keys = set()
    for first in range(len(parts)):
        tail = separator.join(parts[first:])
        keys.add(tail)
        if tail.endswith(SUFFIXES):
            keys.add(tail.rpartition(".")[0])
    return keys


def _refuse_conflicting_matches(database: sqlite3.Connection, system: str) -> None:
    """Refuse a hypothesis whose id is that of one reference, and the file name of another."""
    query = f"""
        SELECT own.id, other.recording FROM {system} AS own
        JOIN pairs ON pairs.hypothesis = own.rowid
        JOIN reference AS namesake ON namesake.rowid = own.partner
        JOIN reference AS other ON other.rowid = pairs.reference
        WHERE namesake.first_segment != other.rowid AND own.recording IS NULL
    """
    for name, recording in database.execute(query):
        raise Refused(
            f"The hypothesis {name} may be for the reference with that id, or for {recording}, "
            "which has another. Give the references ids that are not the names of other files."
        )
