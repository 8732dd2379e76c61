"""An index of the members of tar files, so that they can be read in place."""

import sqlite3
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Shar puts these beside a cut's data, or in its place.
_METADATA_SUFFIXES = (".json", ".nodata", ".nometa")


class Member(NamedTuple):
    """A file within a tar archive."""

    archive: Path
    name: str
    span: tuple[int, int]  # the offset and the size, in bytes


class ArchiveIndex:
    """An index that reads each archive's headers once, in whatever order members are looked up.

    Args:
        database: The scratch database that holds the index.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._errors: dict[Path, str | None] = {}  # for each indexed archive
        database.execute("CREATE TABLE members (name, stem, archive, offset, size)")
        database.execute("CREATE INDEX by_name ON members (name, archive)")
        database.execute("CREATE INDEX by_stem ON members (stem, archive)")

    def add(self, archive: Path) -> None:
        """Index `archive`, unless that has been done."""
        if archive not in self._errors:
            self._errors[archive] = None
            rows = self._read_headers(archive)
            self._database.executemany("INSERT INTO members VALUES (?,?,?,?,?)", rows)

    def find(self, archive: Path, name: str, *, any_suffix: bool = False) -> Member | None:
        """Return the member `name` of `archive`. With `any_suffix`, the name is only its stem."""
        self.add(archive)
        column = "stem" if any_suffix else "name"
        return self._select_first(f"{column} = ? AND archive = ?", name, str(archive))

    def find_in_any(self, name: str) -> Member | None:
        """Return the first member called `name` in the archives that have been indexed."""
        return self._select_first("name = ?", name)

    def explain_missing(self, archive: Path, name: str) -> str:
        """Return the reason that the member `name` was not found in `archive`."""
        reason = self._errors.get(archive) or f"it has no member {name}"
        return f"{archive}: {reason}"

    def _select_first(self, condition: str, *values: str) -> Member | None:
        query = f"SELECT archive, name, offset, size FROM members WHERE {condition} ORDER BY rowid"
        row = self._database.execute(query, values).fetchone()
        if row is None:
            return None
        archive, name, offset, size = row
        return Member(Path(archive), name, (offset, size))

    def _read_headers(self, archive: Path) -> Iterator[tuple[str, str, str, int, int]]:
        try:
            with tarfile.open(archive, "r:", encoding="utf-8", errors="replace") as members:
                for member in members:
                    if member.isfile() and not member.name.endswith(_METADATA_SUFFIXES):
                        name = member.name.removeprefix("./")
                        stem = name.rpartition(".")[0]
                        yield name, stem, str(archive), member.offset_data, member.size
        except OSError as error:
            self._errors[archive] = error.strerror
        except tarfile.TarError as error:
            self._errors[archive] = f"it is cut short, compressed, or no tar file ({error})"
