"""`asr score`: error rates of one system, or a paired comparison of two."""

import json
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from shutil import copyfileobj

from asr_core.errors import Refused, require
from asr_core.scoring import bootstrap
from asr_core.scoring.alignment import alignments
from asr_core.scoring.joining import Joined
from asr_core.scoring.rates import RATES, rate_for
from asr_core.scoring.scorecard import Scorecard
from asr_core.text import TextConfig
from asr_core.text.languages import code_of


def score_files(
    reference: Path,
    systems: list[Path],
    *,
    speakers: Path | None = None,
    case: str = "keep",
    language: str | None = None,
    punctuation: str = "keep",
    normalizer: str | None = None,
    optional_words: bool = False,
    audio_column: str | None = None,
    text_column: str | None = None,
    rate: str | None = None,
    as_json: bool = False,
) -> None:
    if len(systems) > 2:
        raise Refused("Give one file of hypotheses, or two to compare.")
    require(not language or bool(code_of(language)), "--language", language, "a BCP 47 tag")
    beside = reference.with_name("utt2spk")
    speakers = speakers or (beside if beside.is_file() else None)
    differences = Counter[tuple[int, int]]()
    with (
        closing(sqlite3.connect("")) as database,
        tempfile.TemporaryFile("w+", encoding="utf-8") as listing,
    ):
        # A hypothesis's <unk> is an error, and sclite's (optional) words are no markers.
        text = TextConfig(case, punctuation=punctuation, language=language, markers="keep")
        joined = Joined(database, reference, systems, speakers, text)
        by = RATES[rate] if rate else rate_for(joined.references())
        cards = [Scorecard(by) for _ in systems]
        for transcripts in joined.transcripts(by):
            counts = [card.add(each) for card, each in zip(cards, transcripts, strict=True)]
            differences[counts[0][0], counts[-1][1] - counts[0][1]] += 1
            if len(systems) == 1 and not as_json:
                listing.writelines(f"\n{each}" for each in alignments(transcripts, by))
        if not cards[0].total.words:
            raise Refused(f"{reference} has no words. Each line must be an id and its words.")
        comparison = bootstrap.compare(differences) if len(systems) > 1 else None
        if as_json:
            _print_json(cards, comparison)
        else:
            _print_text(systems, cards, comparison)
            listing.seek(0)
            copyfileobj(listing, sys.stdout)


def _print_text(
    systems: list[Path], cards: list[Scorecard], comparison: bootstrap.Comparison | None
) -> None:
    print("\n\n".join(f"{path}: {card}" for path, card in zip(systems, cards, strict=True)))
    if comparison:
        difference, (low, high), p_value = comparison
        is_clear = p_value < 0.05 and not cards[0].is_small
        better = f"{systems[difference < 0]} is better." if is_clear else "That may be chance."
        print(
            f"\nSecond less first: {difference:+.2f} points of {cards[0].rate.label} "
            f"(95 % confidence interval: {low:+.2f} to {high:+.2f}; p = {p_value:.4f}). {better}"
        )


def _print_json(cards: list[Scorecard], comparison: bootstrap.Comparison | None) -> None:
    figures = [c.as_dict() | {"speakers": c.speakers, "confusions": c.confusions} for c in cards]
    result = figures[0]
    if comparison:
        result = {"systems": figures, "rate": cards[0].rate.name, **comparison._asdict()}
    print(json.dumps(result, indent=2, ensure_ascii=False))
