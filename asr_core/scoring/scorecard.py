"""All figures of one system, added up an utterance at a time in bounded memory."""

from collections import Counter, defaultdict
from typing import Any

from asr_core.scoring import bootstrap
from asr_core.scoring.alignment import Score, Transcript, align, character_errors
from asr_core.scoring.rates import CER, WER, Rate
from asr_core.system.tables import format_table

_MAX_CONFUSIONS = 200_000  # Past this, the rarer half is forgotten.
_MAX_SPEAKERS = 20_000  # Later speakers are pooled.
_SHOWN_CONFUSIONS = 20


class Scorecard:
    """The figures of one system.

    The interval, the speakers and the confusions are by `rate`. WER and CER are always given.
    """

    def __init__(self, rate: Rate = WER) -> None:
        self.rate = rate
        self.total = Score()
        self._words = self.total if rate == WER else Score()
        self._characters = 0
        self._character_errors = 0
        self._speakers: dict[str, Score] = defaultdict(Score)
        self._confusions = Counter[tuple[str, str]]()
        self._tally: bootstrap.Tally = Counter()

    def add(self, transcript: Transcript) -> tuple[int, int]:
        """Count `transcript`, and return its numbers of reference units and of errors."""
        speaker = transcript.speaker
        alignment = transcript.align(self.rate)
        self.total.add(transcript, alignment)
        if self.rate != WER:
            self._words.add(transcript, align(transcript.reference, transcript.hypothesis))
        if speaker is not None:
            is_listed = speaker in self._speakers or len(self._speakers) < _MAX_SPEAKERS
            self._speakers[speaker if is_listed else "(others)"].add(transcript, alignment)
        errors = [pair for pair in alignment if pair[0] != pair[1]]
        self._confusions.update(errors)
        if len(self._confusions) > _MAX_CONFUSIONS:
            self._confusions = Counter(dict(self._confusions.most_common(_MAX_CONFUSIONS // 2)))
        num_units = sum(1 for ref, _ in alignment if ref)
        counts = (num_units, len(errors))
        self._tally[counts] += 1
        if self.rate == CER:
            characters, wrong = counts
        else:
            wrong, characters = character_errors(transcript, self.rate)
        self._character_errors += wrong
        self._characters += characters
        return counts

    def as_dict(self) -> dict[str, Any]:
        """Return the figures of the whole set, with rates in per cent."""
        return self._words.as_dict() | {
            "correct": self._words.correct,
            "rate": self.rate.name,
            "interval": bootstrap.confidence_interval(self._tally),
            "cer": 100 * self._character_errors / max(1, self._characters),
            "character_errors": self._character_errors,
            "characters": self._characters,
            self.rate.name: self.total.wer,
        }

    @property
    def is_small(self) -> bool:
        """True if there are too few utterances to trust the confidence interval."""
        return self._tally.total() < bootstrap.MIN_UTTERANCES

    @property
    def speakers(self) -> dict[str, dict[str, float]]:
        """The counts and the error rate of each speaker, by name."""
        return {name: score.as_dict(self.rate) for name, score in sorted(self._speakers.items())}

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """The commonest errors as (reference, hypothesis, count), with "" for no word."""
        return [(*pair, count) for pair, count in self._confusions.most_common(_SHOWN_CONFUSIONS)]

    def __str__(self) -> str:
        figures = self.as_dict()
        rate = self.rate
        low, high = figures["interval"]
        caveat = " (too few utterances to trust it)" if self.is_small else ""
        lines = [self.total.describe(rate)]
        lines.append(f"95 % confidence interval: {low:.2f} to {high:.2f} %{caveat}")
        if rate.name != "cer":
            lines.append(
                f"CER {figures['cer']:.2f} % ({self._character_errors} errors in "
                f"{self._characters} characters, {'with' if rate == WER else 'without'} spaces)"
            )
        if rate != WER:
            lines.append(f"WER {figures['wer']:.2f} %, of whatever stands between spaces")
        sections = ["\n".join(lines)]
        if self._speakers:
            rows = [
                (name, each.utterances, each.words, each.errors, f"{each.wer:.2f}")
                for name, each in sorted(self._speakers.items())
            ]
            units = "words" if rate == WER else "units"
            sections.append(
                format_table(("speaker", "utterances", units, "errors", rate.label), rows)
            )
        if self._confusions:
            pairs = [(ref or "***", hyp or "***", n) for ref, hyp, n in self.confusions]
            sections.append(format_table(("said", "heard", "times"), pairs))
        return "\n\n".join(sections)
