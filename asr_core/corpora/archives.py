"""Finding the members of tar files, so that they can be read in place."""

import sqlite3
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_NOT_DATA = (".json", ".nodata", ".nometa")  # what Shar puts beside, or in place of, a cut's data


class Member(NamedTuple):
    archive: Path
    name: str
    span: tuple[int, int]  # the offset and the size


class Archives:
    """Each file's headers are read once, in whatever order its members are asked for."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._problems = database, dict[Path, str | None]()
        database.execute("CREATE TABLE members (name, stem, archive, offset, size)")
        database.execute("CREATE INDEX by_name ON members (name, archive)")
        database.execute("CREATE INDEX by_stem ON members (stem, archive)")

    def find(self, archive: Path, name: str, *, any_suffix: bool = False) -> Member | None:
        self.index(archive)
        return self._first(f"{'stem' if any_suffix else 'name'} = ? AND archive = ?", name, archive)

    def find_in_any(self, name: str) -> Member | None:
        """Of those that have been indexed."""
        return self._first("name = ?", name)

    def why_not(self, archive: Path, name: str) -> str:
        return f"{archive}: {self._problems.get(archive) or f'it has no member {name}'}"

    def index(self, archive: Path) -> None:
        if archive not in self._problems:
            self._problems[archive] = None
            self._database.executemany(
                "INSERT INTO members VALUES (?,?,?,?,?)", self._rows(archive)
            )

    def _first(self, condition: str, *values: object) -> Member | None:
        query = f"SELECT archive, name, offset, size FROM members WHERE {condition} ORDER BY rowid"
        for archive, name, *span in self._database.execute(query, list(map(str, values))):
            return Member(Path(archive), name, tuple(span))
        return None

    def _rows(self, archive: Path) -> Iterator[tuple[str, str, str, int, int]]:
        try:
            with tarfile.open(archive, "r:", encoding="utf-8", errors="replace") as members:
                for each in members:
                    if each.isfile() and not each.name.endswith(_NOT_DATA):
                        name, place = each.name.removeprefix("./"), (each.offset_data, each.size)
                        yield name, name.rpartition(".")[0], str(archive), *place
        except OSError as error:
            self._problems[archive] = error.strerror
        except tarfile.TarError as error:
            self._problems[archive] = f"it is cut short, compressed, or no tar file ({error})"
