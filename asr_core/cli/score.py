"""`asr score`: error rates of one system, or a paired comparison of two."""

import json
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from shutil import copyfileobj

from asr_core.corpora import ReadOptions
from asr_core.errors import Refused
from asr_core.scoring import bootstrap
from asr_core.scoring.alignment import format_alignments
from asr_core.scoring.choosing import TranscriptBuilder
from asr_core.scoring.formats import Source
from asr_core.scoring.joining import JoinedUtterances
from asr_core.scoring.mismatch import StyleMismatch
from asr_core.scoring.normalizing import Normalizer
from asr_core.scoring.rates import RATES, choose_rate
from asr_core.scoring.scorecard import Scorecard


def score_files(
    reference: Path,
    systems: list[Path],
    *,
    speakers: Path | None = None,
    case: str = "keep",
    language: str | None = None,
    punctuation: str = "keep",
    normalizer: str | None = None,
    markers: str | None = None,
    optional_words: bool = False,
    audio_column: str | None = None,
    text_column: str | None = None,
    rate: str | None = None,
    as_json: bool = False,
) -> None:
    """Print the error rates of one system, or compare two. Memory does not grow with the files.

    Args:
        reference: The references, in any format that `asr score` reads.
        systems: One or two files or folders of hypotheses.
        speakers: A file with an id and its speaker on each line. The default is `utt2spk` beside
            the references.
        case: "keep", or "upper" or "lower" to put all words in that case.
        language: A BCP 47 tag, for the rules of case and punctuation.
        punctuation: "keep" or "remove".
        normalizer: "whisper" or "whisper-basic", to apply that normaliser to both sides.
        markers: "keep" or "remove". By default they are removed if the reference is a manifest.
        optional_words: Whether a reference's word in parentheses may be left out, as in sclite -D.
        audio_column: A manifest's column of audio, as `data.audio_column`.
        text_column: A manifest's column of text, as `data.text_column`.
        rate: "wer", "cer" or "mer". The default suits the script of the references.
        as_json: Whether to print the figures as JSON, without the alignments.
    """
    if len(systems) > 2:
        raise Refused("Give one file of hypotheses, or two to compare.")
    rules = Normalizer(case, punctuation, language, normalizer)
    columns = ReadOptions(audio_column=audio_column, text_column=text_column)
    sources = [Source(path, is_hypothesis=True) for path in systems]
    references = Source(reference, options=columns)
    if markers is None:  # A manifest is read as training reads it.
        markers = "remove" if references.format == "manifest" and not optional_words else "keep"
    differences = Counter[tuple[int, int]]()
    with (
        closing(sqlite3.connect("")) as database,
        tempfile.TemporaryFile("w+", encoding="utf-8") as alignment_text,
    ):
        joined = JoinedUtterances(database, references, sources, speakers)
        scored_rate = RATES[rate] if rate else choose_rate(joined.references())
        chooser = TranscriptBuilder(
            scored_rate, rules, optional_words, removes_markers=markers == "remove"
        )
        cards = [Scorecard(scored_rate) for _ in systems]
        mismatches = [StyleMismatch() for _ in systems]
        for utterance in joined:
            transcripts = [
                transcript._replace(alignment=transcript.align(scored_rate))
                for transcript in chooser.transcripts(utterance)
            ]
            counts = [card.add(each) for card, each in zip(cards, transcripts, strict=True)]
            num_units, first_errors = counts[0]
            _, last_errors = counts[-1]
            differences[num_units, last_errors - first_errors] += 1
            for mismatch, transcript in zip(mismatches, transcripts, strict=True):
                mismatch.add(transcript)
            if len(systems) == 1 and not as_json:
                for alignment in format_alignments(transcripts, scored_rate):
                    alignment_text.write(f"\n{alignment}")
        if not cards[0].total.words:
            raise Refused(f"{reference} has no words. Each line must be an id and its words.")
        comparison = bootstrap.compare(differences) if len(systems) > 1 else None
        if as_json:
            _print_json(cards, comparison)
        else:
            _warn_of_mismatches(systems, mismatches)
            _print_text(systems, cards, comparison)
            alignment_text.seek(0)
            copyfileobj(alignment_text, sys.stdout)


def _warn_of_mismatches(systems: list[Path], mismatches: list[StyleMismatch]) -> None:
    for path, mismatch in zip(systems, mismatches, strict=True):
        if mismatch.remedies:
            print(
                f"Warning: {path} is not written as the reference is, and that counts as errors. "
                f"To score the words alone, add {' '.join(mismatch.remedies)}.",
                file=sys.stderr,
            )


def _print_text(
    systems: list[Path], cards: list[Scorecard], comparison: bootstrap.Comparison | None
) -> None:
    print("\n\n".join(f"{path}: {card}" for path, card in zip(systems, cards, strict=True)))
    if comparison:
        difference, (low, high), p_value = comparison
        is_clear = p_value < 0.05 and not cards[0].is_small
        better = systems[1] if difference < 0 else systems[0]
        verdict = f"{better} is better." if is_clear else "That may be chance."
        print(
            f"\nSecond less first: {difference:+.2f} points of {cards[0].rate.label} "
            f"(95 % confidence interval: {low:+.2f} to {high:+.2f}; p = {p_value:.4f}). {verdict}"
        )


def _print_json(cards: list[Scorecard], comparison: bootstrap.Comparison | None) -> None:
    figures = [
        card.as_dict() | {"speakers": card.speakers, "confusions": card.confusions}
        for card in cards
    ]
    result = figures[0]
    if comparison:
        result = {"systems": figures, "rate": cards[0].rate.name, **comparison._asdict()}
    print(json.dumps(result, indent=2, ensure_ascii=False))
