"""All figures of one system, added up an utterance at a time in bounded memory."""

from collections import Counter, defaultdict
from typing import Any

from asr_core.scoring import bootstrap
from asr_core.scoring.alignment import Score, Transcript, align, character_errors
from asr_core.scoring.rates import CER, WER, Rate
from asr_core.system.tables import format_table

_MOST_CONFUSIONS = 200_000  # past this the rarer half is forgotten
_MOST_SPEAKERS = 20_000  # later ones are pooled
_SHOWN_CONFUSIONS = 20


class Scorecard:
    """The interval, the speakers and the confusions are by `rate`. WER and CER are always given."""

    def __init__(self, rate: Rate = WER) -> None:
        self.rate, self.total = rate, Score()
        self._words = self.total if rate == WER else Score()
        self._characters = self._character_errors = 0
        self._speakers: dict[str, Score] = defaultdict(Score)
        self._confusions = Counter[tuple[str, str]]()
        self._tally: bootstrap.Tally = Counter()

    def add(self, transcript: Transcript) -> tuple[int, int]:
        """Return the utterance's units and errors."""
        speaker = transcript.speaker
        alignment = transcript.align(self.rate)
        self.total.add(transcript, alignment)
        if self.rate != WER:
            self._words.add(transcript, align(transcript.reference, transcript.hypothesis))
        if speaker is not None:
            has_room = speaker in self._speakers or len(self._speakers) < _MOST_SPEAKERS
            self._speakers[speaker if has_room else "(others)"].add(transcript, alignment)
        errors = [pair for pair in alignment if pair[0] != pair[1]]
        self._confusions.update(errors)
        if len(self._confusions) > _MOST_CONFUSIONS:
            self._confusions = Counter(dict(self._confusions.most_common(_MOST_CONFUSIONS // 2)))
        counts = sum(bool(said) for said, _ in alignment), len(errors)
        self._tally[counts] += 1
        if self.rate == CER:
            characters, wrong = counts
        else:
            wrong, characters = character_errors(transcript, self.rate)
        self._character_errors += wrong
        self._characters += characters
        return counts

    def as_dict(self) -> dict[str, Any]:
        return self._words.as_dict() | {
            "correct": self._words.correct,
            "rate": self.rate.name,
            "interval": bootstrap.interval(self._tally),
            "cer": 100 * self._character_errors / max(1, self._characters),
            "character_errors": self._character_errors,
            "characters": self._characters,
            self.rate.name: self.total.wer,
        }

    @property
    def is_small(self) -> bool:
        return self._tally.total() < bootstrap.FEWEST_UTTERANCES

    @property
    def speakers(self) -> dict[str, dict[str, float]]:
        return {name: score.as_dict(self.rate) for name, score in sorted(self._speakers.items())}

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """The commonest (said, heard, count); "" stands for no word."""
        return [(*pair, count) for pair, count in self._confusions.most_common(_SHOWN_CONFUSIONS)]

    def __str__(self) -> str:
        figures, rate = self.as_dict(), self.rate
        low, high = figures["interval"]
        doubt = " (too few utterances to trust it)" if self.is_small else ""
        lines = [self.total.describe(rate)]
        lines.append(f"95 % confidence interval: {low:.2f} to {high:.2f} %{doubt}")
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
            pairs = [(said or "***", heard or "***", n) for said, heard, n in self.confusions]
            sections.append(format_table(("said", "heard", "times"), pairs))
        return "\n\n".join(sections)
