"""Measure where `asr align` puts lines, and which rows it keeps of a text with mistakes."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from asr_core.data import Utterance
from asr_core.inference import Alignment, Recognizer
from asr_core.inference.align import align, read_transcript
from asr_core.inference.align.cleaning import MAX_MISFIT
from asr_core.inference.align.result import MIN_CONFIDENCE
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.table import as_csv

from an4_joined import RATE, Spoken
from an4_tables import read_set
from long_recordings import CONDITIONS, mix, read_halves

_TOLERANCE_SECONDS = 0.3
_SPOILT_SHARE = 0.2
_MISTAKES = ("replaced", "added", "dropped", "unspoken")
_MISFITS = (0.03, MAX_MISFIT, 0.5, 2)
_LABELS = ("JOHN: ", "Mary Smith: ", "Speaker 3: ")
_MARKERS = ("[laughs]", "(coughs)", "<noise>", "[inaudible]")
Aligner = Callable[[list[str]], Alignment]


def aligner(recognizer: Recognizer, samples: np.ndarray) -> Aligner:
    """Do what `Recognizer.align` does, but hear the recording only once for all texts."""
    listener = recognizer._listener
    windows = listener.windows_of(samples, RATE, None, whole_if_short=False)
    timeline = Timeline.of(listener.hear(windows))
    return lambda lines: align(timeline, read_transcript(lines), recognizer._speller)


def as_an_interview(spoken: list[Spoken], random: np.random.Generator) -> list[str]:
    """Give each line a label, every other one a marker, and every third a time stamp."""
    lines = []
    for number, each in enumerate(spoken):
        words = each.text.capitalize().split()
        if number % 2:
            words.insert(random.integers(len(words) + 1), random.choice(_MARKERS))
        minutes, seconds = divmod(int(each.start), 60)
        stamp = "" if number % 3 else f"[00:{minutes:02}:{seconds:02}] "
        lines.append(f"{stamp}{random.choice(_LABELS)}{' '.join(words)}.")
    return lines


def placement(align_text: Aligner, spoken: list[Spoken], seed: int) -> None:
    lines = align_text(as_an_interview(spoken, np.random.default_rng(seed)))
    errors = [
        max(abs(line.start - truth.start), abs(line.end - truth.end))
        for line, truth in zip(lines, spoken, strict=True)
        if line.start is not None and line.end is not None
    ]
    placed = sum(error <= _TOLERANCE_SECONDS for error in errors)
    print(
        f"  with labels and markers: {len(errors)} of {len(spoken)} lines found, {placed} with "
        f"both ends within {_TOLERANCE_SECONDS} s; the largest error is {max(errors):.2f} s"
    )


def spoilt(
    texts: list[str], others: list[str], share: float, random: np.random.Generator
) -> list[tuple[str, str | None]]:
    """Return each line with its mistake, if it has one. Wrong words are as common as right ones."""
    vocabulary = " ".join(others).split()
    chosen = random.choice(len(texts), round(share * len(texts)), replace=False)
    lines: list[tuple[str, str | None]] = []
    for number, text in enumerate(texts):
        words = text.split()
        possible = [x for x in _MISTAKES if x != "dropped" or len(words) > 1]
        mistake = str(random.choice(possible)) if number in chosen else None
        place = random.integers(len(words))
        if mistake == "replaced":
            words[place] = random.choice([word for word in vocabulary if word != words[place]])
        elif mistake == "added":
            words.insert(random.integers(len(words) + 1), random.choice(vocabulary))
        elif mistake == "dropped":
            del words[place]
        elif mistake == "unspoken":
            words = random.choice(others).split()
        lines.append((" ".join(words), mistake))
    return lines


def selection(
    align_text: Aligner, spoken: list[Spoken], others: list[str], seeds: range, limits: list[float]
) -> None:
    """A row counts as bad if its line has been spoilt, whatever its cut holds."""
    kept = {limit: Counter[str | None]() for limit in limits}
    written = Counter[str | None]()
    for seed in seeds:
        lines = spoilt([x.text for x in spoken], others, _SPOILT_SHARE, np.random.default_rng(seed))
        alignment = align_text([text for text, _ in lines])
        written.update(mistake for _, mistake in lines)
        for limit in limits:
            pairs = zip(alignment.rows(limit), lines, strict=True)
            kept[limit].update(mistake for row, (_, mistake) in pairs if row.problem is None)
    for limit, counts in kept.items():
        bad = counts.total() - counts[None]
        kinds = ", ".join(f"{counts[name]} of {written[name]} {name}" for name in _MISTAKES)
        print(
            f"  confidence {limit}: {bad} of {counts.total()} kept rows are bad "
            f"({100 * bad / max(1, counts.total()):.1f} %: {kinds}); "
            f"{100 - 100 * counts[None] / written[None]:.1f} % of the good ones are lost"
        )


def audit(recognizer: Recognizer, utterances: list[Utterance], others: list[str]) -> None:
    """Audit each utterance with its own text, and with a spoilt one."""
    texts = [each.text for each in utterances]
    wrong = [text for text, _ in spoilt(texts, others, 1, np.random.default_rng(0))]
    for name, own in (("right", texts), ("spoilt", wrong)):
        rows = [{"path": str(x.audio), "text": t} for x, t in zip(utterances, own, strict=True)]
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
            print(as_csv(["path", "text"], rows), file=table, flush=True)
            misfits = np.array([finding.misfit for finding in recognizer.audit(table.name)])
        counts = ", ".join(f"{(misfits <= limit).sum()} up to {limit}" for limit in _MISFITS)
        print(f"audit of {len(own)} {name} transcripts: {counts}")


def main() -> None:
    conditions = {condition.name: condition for condition in CONDITIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="AN4, or a few minutes of LibriSpeech")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--set", choices=("dev", "test"), default="dev")
    parser.add_argument("--utterances", type=int, default=130, help="the most to use (130)")
    parser.add_argument("--conditions", nargs="*", choices=conditions, default=["level"])
    parser.add_argument("--texts", type=int, default=20, help="how often to spoil the text (20)")
    parser.add_argument("--min-confidence", type=float, nargs="+", default=[MIN_CONFIDENCE])
    parser.add_argument("--audit", action="store_true", help="measure `asr audit` as well")
    arguments = parser.parse_args()
    if (arguments.corpus / "etc").is_dir():
        halves = {name: read_set(arguments.corpus, name) for name in ("dev", "test")}
    else:
        halves = read_halves(arguments.corpus)
    seed = list(halves).index(arguments.set)
    utterances = halves.pop(arguments.set)[: arguments.utterances]
    (unspoken,) = halves.values()
    others = sorted({x.text for x in unspoken} - {x.text for x in utterances})
    recognizer = Recognizer(arguments.model)
    for name in arguments.conditions:
        recording = mix(utterances, conditions[name], unspoken, seed)
        align_text = aligner(recognizer, recording.samples)
        print(name)
        placement(align_text, recording.spoken, seed)
        seeds = range(seed * arguments.texts, (seed + 1) * arguments.texts)
        selection(align_text, recording.spoken, others, seeds, arguments.min_confidence)
    if arguments.audit:
        audit(recognizer, utterances, others)


if __name__ == "__main__":
    main()
