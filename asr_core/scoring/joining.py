"""Joining references and hypotheses in a database on the disk, whatever their order and size."""

import json
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from asr_core.errors import Refused
from asr_core.scoring import matching, sclite_formats, text_formats
from asr_core.scoring.formats import Source
from asr_core.scoring.item import Item
from asr_core.scoring.wording import Wording, iter_texts, merge_texts


class Utterance(NamedTuple):
    """A reference with each system's hypothesis, which is None if it is missing."""

    id: str
    speaker: str | None
    language: str | None
    reference: Wording
    hypotheses: list[Wording | None]


class JoinedUtterances:
    """The utterances of a reference, each with what the systems have recognised.

    If a system has one text for a recording that the reference has in segments, the segments are
    joined, and the recording is one utterance for all systems. A system's own segments count as one
    such text.

    Args:
        database: An empty database, which must stay open while this is used.
        reference: The references.
        systems: The hypotheses of each system.
        speakers: A file like Kaldi's `utt2spk`. With None, the speakers are those of the reference,
            or of an `utt2spk` beside it.
    """

    def __init__(
        self,
        database: sqlite3.Connection,
        reference: Source,
        systems: list[Source],
        speakers: Path | None,
    ) -> None:
        self._database = database
        self._reference = reference
        self._tables = [f"system{number}" for number in range(len(systems))]
        self._joins_segments = False
        self._load("reference", reference.read())
        self._link_segments()
        self._load_speakers(speakers)
        for table, system in zip(self._tables, systems, strict=True):
            self._load_system(table, system)

    def references(self) -> Iterator[str]:
        """Yield the references' texts, with those of all alternatives."""
        for (wording,) in self._database.execute("SELECT wording FROM reference"):
            yield " ".join(iter_texts(json.loads(wording)))

    def __iter__(self) -> Iterator[Utterance]:
        columns = ", ".join(f"{table}.wording" for table in ("reference", *self._tables))
        joins = " ".join(f"LEFT JOIN {x} ON {x}.partner = reference.rowid" for x in self._tables)
        name = "reference.id"
        if self._joins_segments:
            name = "coalesce(reference.recording, reference.id)"
        query = f"""
            SELECT {name}, reference.speaker, reference.language, {columns} FROM reference {joins}
            ORDER BY 1, reference.start, reference.rowid
        """
        has_speakers = self._exists("reference WHERE speaker IS NOT NULL")
        for _, segments in groupby(self._database.execute(query), lambda row: row[0]):
            names, speakers, languages, references, *systems = zip(*segments, strict=True)
            speaker = _common_speaker(speakers) if has_speakers else _guess_speaker(names[0])
            hypotheses = [_concatenate(each) if any(each) else None for each in systems]
            yield Utterance(names[0], speaker, languages[0], _concatenate(references), hypotheses)

    def _load(self, table: str, items: Iterable[Item]) -> None:
        columns = "id TEXT, wording, place, recording TEXT, start, speaker, language"
        link = "first_segment" if table == "reference" else "partner"
        self._database.execute(f"CREATE TABLE {table} ({columns}, {link} INTEGER)")
        self._database.execute(f"CREATE UNIQUE INDEX {table}_by_id ON {table} (id)")
        insert = f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, NULL)"
        for item in items:
            row = (matching.normalize_id(item.id), json.dumps(item.wording), *item[2:])
            try:
                self._database.execute(insert, row)
            except sqlite3.IntegrityError:
                message = f"{item.where} repeats the id {item.id}. Each must have one line."
                raise Refused(message) from None
            except UnicodeEncodeError:
                raise Refused(f"{item.where!a} has a name that is not valid Unicode.") from None

    def _link_segments(self) -> None:
        """Let each reference point to the first one of its recording, which stands for them all."""
        self._database.executescript("""
            CREATE INDEX by_recording ON reference (recording);
            UPDATE reference SET first_segment = coalesce(
                (SELECT min(rowid) FROM reference AS other WHERE recording = reference.recording),
                rowid
            );
        """)

    def _load_speakers(self, path: Path | None) -> None:
        """Take the speakers from a file, unless none is given and the reference has its own."""
        if path is None and not self._exists("reference WHERE speaker IS NOT NULL"):
            reference = self._reference.path
            beside = (reference if reference.is_dir() else reference.parent) / "utt2spk"
            path = beside if beside.is_file() else None
        if path is not None:
            items = text_formats.read_text(path)
            named = (
                item._replace(speaker=" ".join(iter_texts(item.wording)).strip()) for item in items
            )
            self._load("speakers", named)
            listed = "SELECT speaker FROM speakers WHERE id = reference.id"
            self._database.execute(f"UPDATE reference SET speaker = ({listed})")

    def _load_system(self, table: str, system: Source) -> None:
        reference = self._reference
        if reference.format == "stm" and system.format == "ctm":
            self._load(table, sclite_formats.read_ctm_by_segment(system.path, reference.path))
        else:
            self._load(table, system.read())
        if system.format == "manifest" and self._has_own_segments(table):
            self._join_hypotheses(table)
        is_by_recording = matching.match(
            self._database, table, has_flat_names=system.format == "ctm"
        )
        if "subtitles" in (reference.format, system.format):
            # Their name says little where each side has just one recording.
            are_single = not self._exists(f"{table} WHERE rowid > 1")
            if are_single and not self._exists("reference WHERE first_segment > 1"):
                self._database.execute(f"UPDATE {table} SET partner = 1")
                is_by_recording = True
        self._database.execute(f"CREATE INDEX {table}_by_partner ON {table} (partner)")
        self._report_unmatched(table, system.path)
        has_whole_recordings = self._exists(f"{table} WHERE partner IS NOT NULL AND start IS NULL")
        is_in_segments = self._exists("reference WHERE start > 0 OR rowid != first_segment")
        if is_by_recording and has_whole_recordings and is_in_segments:
            self._join_segments(system.path)

    def _has_own_segments(self, table: str) -> bool:
        """Return whether a system has segments that are not the reference's, as pseudo-labels do.

        A recording's first segment proves nothing, since it is named like the whole.
        """
        firsts = f"SELECT min(rowid) FROM {table} GROUP BY recording"
        later = f"{table} WHERE (start > 0 OR rowid NOT IN ({firsts}))"
        has_segments = self._exists(f"{table} WHERE start IS NOT NULL")
        return has_segments and not self._exists(f"{later} AND id IN (SELECT id FROM reference)")

    def _join_hypotheses(self, table: str) -> None:
        """Replace the segments of each recording in `table` by one hypothesis for all of it."""
        segments = f"{table}_segments"
        self._database.execute(f"DROP INDEX {table}_by_id")
        self._database.execute(f"ALTER TABLE {table} RENAME TO {segments}")
        query = f"""
            SELECT coalesce(recording, id), id, wording, place, recording FROM {segments}
            ORDER BY 1, start
        """

        def read_joined() -> Iterator[Item]:
            for _, rows in groupby(self._database.execute(query), lambda row: row[0]):
                _, names, wordings, places, recordings = zip(*rows, strict=True)
                yield Item(names[0], _concatenate(wordings), places[0], recordings[0])

        self._load(table, read_joined())

    def _join_segments(self, system: Path) -> None:
        reference = self._reference.path
        if self._reference.format == "stm" and sclite_formats.has_ignored_segments(reference):
            raise Refused(
                f"{reference} has times that are not to be scored, so the hypotheses must be one "
                f"ctm file, which {system} is not. Make it with `asr transcribe --format ctm`."
            )
        self._joins_segments = True
        print(
            f"Warning: {system} has whole recordings, so the segments of {reference} are joined. "
            "Speech outside them counts as inserted.",
            file=sys.stderr,
        )

    def _report_unmatched(self, table: str, system: Path) -> None:
        query = f"SELECT count(*), min(id) FROM {table} WHERE partner IS NULL"
        num_unmatched, example = self._database.execute(query).fetchone()
        if not num_unmatched:
            return
        reference = self._reference.path
        finding = f"{num_unmatched} ids of {system} are not in {reference}, such as {example}"
        if self._exists(f"{table} WHERE partner IS NOT NULL"):
            print(f"Warning: {finding}. They are not scored.", file=sys.stderr)
            return
        reference_id = self._database.execute("SELECT min(id) FROM reference").fetchone()[0]
        raise Refused(
            f"All {finding}; it has {reference_id or 'none'}. Each line of both must begin with "
            "the utterance's id or its recording's name, or end with the id in brackets."
        )

    def _exists(self, rows: str) -> bool:
        return self._database.execute(f"SELECT 1 FROM {rows} LIMIT 1").fetchone() is not None


def _concatenate(stored: Iterable[str | None]) -> Wording:
    """Join the wordings of segments, which the database holds as JSON."""
    parts: Wording = []
    for each in stored:
        if each:
            parts += json.loads(each)
    return merge_texts(parts)


def _common_speaker(speakers: Iterable[str | None]) -> str:
    distinct = {each or "(unknown)" for each in speakers}
    return distinct.pop() if len(distinct) == 1 else "(several)"


def _guess_speaker(name: str) -> str | None:
    """Return what stands for a speaker where none is given: the id up to a `-` or a `_`."""
    start = name.replace("_", "-").partition("-")[0]
    return None if start == name or os.sep in name else f"{start}*"
