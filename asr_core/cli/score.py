"""`asr score`: error rates of one system, or a paired comparison of two."""

import json
import sqlite3
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from shutil import copyfileobj

from asr_core.errors import Refused
from asr_core.keyed_lines import load_table
from asr_core.scoring import bootstrap
from asr_core.scoring.alignment import Transcript, alignments
from asr_core.scoring.scorecard import Scorecard
from asr_core.tokenizer import TextConfig

_MISSING = "no line in the hypotheses"


def score_files(
    reference: Path,
    systems: list[Path],
    *,
    speakers: Path | None = None,
    case: str = "keep",
    as_json: bool = False,
) -> None:
    """The files are joined in a database on the disk, so their order and size do not matter."""
    if len(systems) > 2:
        raise Refused("Give one file of hypotheses, or two to compare.")
    beside = reference.with_name("utt2spk")
    speakers = speakers or (beside if beside.is_file() else None)
    cards, differences = [Scorecard() for _ in systems], Counter[tuple[int, int]]()
    with (
        closing(sqlite3.connect("")) as database,
        tempfile.TemporaryFile("w+", encoding="utf-8") as listing,
    ):
        for transcripts in _joined(database, reference, systems, speakers, TextConfig(case)):
            counts = [card.add(each) for card, each in zip(cards, transcripts, strict=True)]
            differences[counts[0][0], counts[-1][1] - counts[0][1]] += 1
            if len(systems) == 1 and not as_json:
                listing.writelines(f"\n{each}" for each in alignments(transcripts))
        if not cards[0].total.words:
            raise Refused(f"{reference} has no words. Each line must be an id and its words.")
        comparison = bootstrap.compare(differences) if len(systems) > 1 else None
        if as_json:
            _print_json(cards, comparison)
        else:
            _print_text(systems, cards, comparison)
            listing.seek(0)
            copyfileobj(listing, sys.stdout)


def _joined(
    database: sqlite3.Connection,
    reference: Path,
    systems: list[Path],
    speakers: Path | None,
    text: TextConfig,
) -> Iterator[list[Transcript]]:
    tables = [f"system{number}" for number in range(len(systems))]
    _load_unique(database, "reference", reference, text.normalize)
    _load_unique(database, "speakers", speakers, TextConfig("keep").normalize)
    for table, path in zip(tables, systems, strict=True):
        count = _load_unique(database, table, path, text.normalize)
        unknown = (
            f"SELECT count(*), min(id) FROM {table} WHERE id NOT IN (SELECT id FROM reference)"
        )
        strays, example = database.execute(unknown).fetchone()
        finding = f"{strays} ids of {path} are not in {reference}, such as {example}"
        if strays and strays == count:
            raise Refused(f"All {finding}. Each line of both must begin with the utterance's id.")
        if strays:
            print(f"Warning: {finding}. They are not scored.", file=sys.stderr)
    columns = ", ".join(f"{table}.value" for table in ("reference", "speakers", *tables))
    joins = " ".join(f"LEFT JOIN {table} USING (id)" for table in ("speakers", *tables))
    for name, said, speaker, *heard in database.execute(
        f"SELECT id, {columns} FROM reference {joins} ORDER BY id"
    ):
        if speakers:
            speaker = speaker or "(unknown)"
        elif name != (prefix := name.replace("_", "-").partition("-")[0]):
            speaker = f"{prefix}*"
        yield [
            Transcript(name, said, each or "", _MISSING if each is None else None, speaker)
            for each in heard
        ]


def _load_unique(
    database: sqlite3.Connection, table: str, path: Path | None, clean: Callable[[str], str]
) -> int:
    count = load_table(database, table, path, clean)
    first = f"SELECT min(rowid) FROM {table} WHERE id = this.id"
    query = f"SELECT id, place FROM {table} AS this WHERE rowid > ({first}) ORDER BY rowid"
    for name, where in database.execute(query):
        raise Refused(f"{where} repeats the id {name}. Each must have one line.")
    return count


def _print_text(
    systems: list[Path], cards: list[Scorecard], comparison: bootstrap.Comparison | None
) -> None:
    print("\n\n".join(f"{path}: {card}" for path, card in zip(systems, cards, strict=True)))
    if comparison:
        difference, (low, high), p_value = comparison
        is_clear = p_value < 0.05 and not cards[0].is_small
        better = f"{systems[difference < 0]} is better." if is_clear else "That may be chance."
        print(
            f"\nSecond less first: {difference:+.2f} points of WER (95 % confidence interval: "
            f"{low:+.2f} to {high:+.2f}; p = {p_value:.4f}). {better}"
        )


def _print_json(cards: list[Scorecard], comparison: bootstrap.Comparison | None) -> None:
    figures = [c.as_dict() | {"speakers": c.speakers, "confusions": c.confusions} for c in cards]
    result = {"systems": figures, **comparison._asdict()} if comparison else figures[0]
    print(json.dumps(result, indent=2, ensure_ascii=False))
