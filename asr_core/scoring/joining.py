"""References and hypotheses side by side. They meet on the disk, whatever their order and size."""

import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asr_core.errors import Refused
from asr_core.keyed_lines import Row, keyed_rows, load_table
from asr_core.scoring import alternatives, formats
from asr_core.scoring.alignment import Transcript
from asr_core.scoring.rates import Rate
from asr_core.text import TextConfig

_MISSING = "no line in the hypotheses"


class Joined:
    def __init__(
        self,
        database: sqlite3.Connection,
        reference: Path,
        systems: list[Path],
        speakers: Path | None,
        text: TextConfig,
    ) -> None:
        self._database, self._format = database, formats.format_of(reference)
        self._tables = [f"system{number}" for number in range(len(systems))]
        self._load("reference", formats.read_transcripts(reference, database), text.normalize)
        is_timed = self._format == "stm"
        who = (
            formats.read_speakers(reference) if is_timed and not speakers else keyed_rows(speakers)
        )
        self._load("speakers", who, TextConfig("keep", markers="keep").normalize)
        self._has_speakers = is_timed or bool(speakers)
        for table, path in zip(self._tables, systems, strict=True):
            rows = formats.read_transcripts(path, database)
            if is_timed and formats.format_of(path) == "ctm":
                rows = formats.read_by_time(path, reference, database)
            self._check_ids(table, self._load(table, rows, text.normalize), path, reference)

    def references(self) -> Iterator[str]:
        return (said for (said,) in self._database.execute("SELECT value FROM reference"))

    def transcripts(self, rate: Rate) -> Iterator[list[Transcript]]:
        """For each utterance, that of each system."""
        joined = ("speakers", *self._tables)
        columns = ", ".join(f"{table}.value" for table in ("reference", *joined))
        joins = " ".join(f"LEFT JOIN {table} USING (id)" for table in joined)
        query = f"SELECT id, {columns} FROM reference {joins} ORDER BY id"
        for name, said, speaker, *heard in self._database.execute(query):
            if self._has_speakers:
                speaker = speaker or "(unknown)"
            elif name != (prefix := name.replace("_", "-").partition("-")[0]):
                speaker = f"{prefix}*"
            found = []
            for each in heard:
                words, problem = each or "", _MISSING if each is None else None
                meant = said if self._format == "text" else alternatives.closest(said, words, rate)
                found.append(Transcript(name, meant, words, problem, speaker))
            yield found

    def _load(self, table: str, rows: Iterable[Row], clean: Callable[[str], str]) -> int:
        count = load_table(self._database, table, rows, clean)
        first = f"SELECT min(rowid) FROM {table} WHERE id = this.id"
        query = f"SELECT id, place FROM {table} AS this WHERE rowid > ({first}) ORDER BY rowid"
        for name, where in self._database.execute(query):
            raise Refused(f"{where} repeats the id {name}. Each must have one line.")
        return count

    def _check_ids(self, table: str, count: int, path: Path, reference: Path) -> None:
        query = f"SELECT count(*), min(id) FROM {table} WHERE id NOT IN (SELECT id FROM reference)"
        strays, example = self._database.execute(query).fetchone()
        finding = f"{strays} ids of {path} are not in {reference}, such as {example}"
        if strays and strays == count:
            raise Refused(
                f"All {finding}. Each line of both must begin with the utterance's id, or end with "
                "it in brackets."
            )
        if strays:
            print(f"Warning: {finding}. They are not scored.", file=sys.stderr)
