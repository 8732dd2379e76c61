"""Transcription and alignment of long recordings, which are mixed in hard conditions."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from asr_core.data import Utterance
from asr_core.inference import Alignment, Recognizer
from asr_core.inference.align import align as align_lines
from asr_core.inference.align import read_transcript
from asr_core.inference.align.cleaning import MAX_MISFIT
from asr_core.inference.align.result import MIN_CONFIDENCE
from asr_core.inference.table import as_csv
from benchmarks.mixing import CONDITIONS, Segment, mix
from benchmarks.shared import Commands, read_halves, wer
from benchmarks.synthetic import RATE

_CONDITIONS = {condition.name: condition for condition in CONDITIONS}
# A whole recording's WER may exceed that of its utterances by so many points, or by this share.
_MAX_EXTRA_POINTS = 1.5
_MAX_EXTRA_SHARE = 0.1
_MAX_STRAYS_PER_MINUTE = 1.0
_TOLERANCE_SECONDS = 0.3
_MISTAKE_SHARE = 0.2
_MISTAKES = ("replaced", "added", "dropped", "unspoken")
_MISFITS = (0.03, MAX_MISFIT, 0.5, 2)
_LABELS = ("JOHN: ", "Mary Smith: ", "Speaker 3: ")
_MARKERS = ("[laughs]", "(coughs)", "<noise>", "[inaudible]")
Aligner = Callable[[list[str]], Alignment]


def transcribe(args: argparse.Namespace) -> None:
    """Compare the WER of a whole recording with that of its utterances, one by one."""
    utterances, babblers, seed = _read_sets(args)
    if args.seed is not None:
        seed = args.seed
    recognizer = Recognizer(args.model)
    print(f"{len(utterances)} utterances, {sum(len(x.text.split()) for x in utterances)} words")
    print("condition     WER whole  one by one  stray words  goals")
    for name in args.conditions:
        recording = mix(utterances, _CONDITIONS[name], babblers, seed)
        segments = recording.segments
        texts = [segment.text for segment in segments]
        clips = [recognizer.transcribe(recording.clip(segment), RATE) for segment in segments]
        transcript = recognizer.recognize(recording.samples, RATE)
        clip_wer = wer(texts, clips)
        whole_wer = wer([" ".join(texts)], [transcript.text])
        strays = 0
        for word in transcript.words:
            if not any(x.start < word.end and word.start < x.end for x in segments):
                strays += 1
        silent_minutes = (transcript.duration - sum(x.end - x.start for x in segments)) / 60
        is_close = whole_wer <= clip_wer + max(_MAX_EXTRA_POINTS, _MAX_EXTRA_SHARE * clip_wer)
        meets_goals = is_close and strays <= _MAX_STRAYS_PER_MINUTE * silent_minutes
        print(
            f"{name:12} {whole_wer:8.2f} % {clip_wer:9.2f} % "
            f"{strays:2} in {silent_minutes:.1f} min  {'met' if meets_goals else 'MISSED'}",
            flush=True,
        )


def align(args: argparse.Namespace) -> None:
    """Measure where `asr align` puts lines, and which rows it keeps of a text with mistakes."""
    utterances, unspoken, seed = _read_sets(args)
    others = sorted({x.text for x in unspoken} - {x.text for x in utterances})
    recognizer = Recognizer(args.model)
    for name in args.conditions:
        recording = mix(utterances, _CONDITIONS[name], unspoken, seed)
        align_text = _make_aligner(recognizer, recording.samples)
        print(name)
        _measure_placement(align_text, recording.segments, seed)
        seeds = range(seed * args.texts, (seed + 1) * args.texts)
        _measure_selection(align_text, recording.segments, others, seeds, args.min_confidence)
    if args.audit:
        _measure_audit(recognizer, utterances, others)


def _read_sets(args: argparse.Namespace) -> tuple[list[Utterance], list[Utterance], int]:
    """Return the chosen set, the other set, and the chosen set's seed."""
    halves = read_halves(args.corpus)
    seed = list(halves).index(args.set)
    utterances = halves.pop(args.set)[: args.utterances]
    (others,) = halves.values()
    return utterances, others, seed


def _make_aligner(recognizer: Recognizer, samples: np.ndarray) -> Aligner:
    """Do what `Recognizer.align` does, but run the model only once for all texts."""
    scorer = recognizer._scorer
    timeline = scorer.score_recording(samples, RATE, None)
    return lambda lines: align_lines(timeline, read_transcript(lines), scorer.text_encoder)


def _format_as_interview(segments: list[Segment], random: np.random.Generator) -> list[str]:
    """Give each line a label, every other one a marker, and every third a time stamp."""
    lines = []
    for number, each in enumerate(segments):
        words = each.text.capitalize().split()
        if number % 2:
            words.insert(random.integers(len(words) + 1), random.choice(_MARKERS))
        minutes, seconds = divmod(int(each.start), 60)
        stamp = "" if number % 3 else f"[00:{minutes:02}:{seconds:02}] "
        lines.append(f"{stamp}{random.choice(_LABELS)}{' '.join(words)}.")
    return lines


def _measure_placement(align_text: Aligner, segments: list[Segment], seed: int) -> None:
    lines = align_text(_format_as_interview(segments, np.random.default_rng(seed)))
    errors = [
        max(abs(line.start - truth.start), abs(line.end - truth.end))
        for line, truth in zip(lines, segments, strict=True)
        if line.start is not None and line.end is not None
    ]
    placed = sum(error <= _TOLERANCE_SECONDS for error in errors)
    print(
        f"  with labels and markers: {len(errors)} of {len(segments)} lines found, {placed} with "
        f"both ends within {_TOLERANCE_SECONDS} s; the largest error is {max(errors):.2f} s"
    )


def _add_mistakes(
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


def _measure_selection(
    align_text: Aligner,
    segments: list[Segment],
    others: list[str],
    seeds: range,
    limits: list[float],
) -> None:
    """Count the rows that are kept. One is bad if its line has a mistake, whatever its audio."""
    accepted = {limit: Counter[str | None]() for limit in limits}
    written = Counter[str | None]()
    for seed in seeds:
        lines = _add_mistakes(
            [x.text for x in segments], others, _MISTAKE_SHARE, np.random.default_rng(seed)
        )
        alignment = align_text([text for text, _ in lines])
        written.update(mistake for _, mistake in lines)
        for limit in limits:
            pairs = zip(alignment.rows(limit), lines, strict=True)
            accepted[limit].update(mistake for row, (_, mistake) in pairs if row.problem is None)
    for limit, counts in accepted.items():
        bad = counts.total() - counts[None]
        kinds = ", ".join(f"{counts[name]} of {written[name]} {name}" for name in _MISTAKES)
        print(
            f"  confidence {limit}: {bad} of {counts.total()} kept rows are bad "
            f"({100 * bad / max(1, counts.total()):.1f} %: {kinds}); "
            f"{100 - 100 * counts[None] / written[None]:.1f} % of the good ones are lost"
        )


def _measure_audit(recognizer: Recognizer, utterances: list[Utterance], others: list[str]) -> None:
    """Audit each utterance with its own text, and with a spoilt one."""
    texts = [each.text for each in utterances]
    wrong = [text for text, _ in _add_mistakes(texts, others, 1, np.random.default_rng(0))]
    for name, transcripts in (("right", texts), ("spoilt", wrong)):
        rows = [
            {"path": str(x.audio), "text": t} for x, t in zip(utterances, transcripts, strict=True)
        ]
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
            print(as_csv(["path", "text"], rows), file=table, flush=True)
            misfits = np.array([finding.misfit for finding in recognizer.audit(table.name)])
        counts = ", ".join(f"{(misfits <= limit).sum()} up to {limit}" for limit in _MISFITS)
        print(f"audit of {len(transcripts)} {name} transcripts: {counts}")


def main() -> None:
    """Run the subcommand that the command line names."""
    commands = Commands("benchmarks.long_audio", __doc__)
    transcribing = commands.add(transcribe)
    aligning = commands.add(align)
    for parser in (transcribing, aligning):
        parser.add_argument("corpus", type=Path, help="AN4, or a few minutes of LibriSpeech")
        parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
        parser.add_argument("--set", choices=("dev", "test"), default="dev")
        parser.add_argument("--utterances", type=int, help="the most to use")
        parser.add_argument("--conditions", nargs="*", choices=_CONDITIONS)
    transcribing.set_defaults(utterances=32, conditions=list(_CONDITIONS))
    transcribing.add_argument("--seed", type=int, help="of the mix (0 for dev, and 1 for test)")
    aligning.set_defaults(utterances=130, conditions=["level"])
    aligning.add_argument("--texts", type=int, default=20, help="how often to spoil the text (20)")
    aligning.add_argument("--min-confidence", type=float, nargs="+", default=[MIN_CONFIDENCE])
    aligning.add_argument("--audit", action="store_true", help="measure `asr audit` as well")
    commands.run()


if __name__ == "__main__":
    main()
