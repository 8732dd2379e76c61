"""All figures of one system, added up an utterance at a time in bounded memory."""

from collections import Counter, defaultdict
from typing import Any

from rapidfuzz.distance import Levenshtein

from asr_core.scoring import bootstrap
from asr_core.scoring.alignment import Score, Transcript, align
from asr_core.tables import format_table

_MOST_CONFUSIONS = 200_000  # past this the rarer half is forgotten
_MOST_SPEAKERS = 20_000  # later ones are pooled
_SHOWN_CONFUSIONS = 20


class Scorecard:
    def __init__(self) -> None:
        self.total = Score()
        self._characters = self._character_errors = 0
        self._speakers: dict[str, Score] = defaultdict(Score)
        self._confusions = Counter[tuple[str, str]]()
        self._tally: bootstrap.Tally = Counter()

    def add(self, transcript: Transcript) -> tuple[int, int]:
        """Return the utterance's words and errors."""
        _, reference, hypothesis, _, speaker = transcript
        alignment = align(reference, hypothesis)
        self.total.add(transcript, alignment)
        if speaker is not None:
            has_room = speaker in self._speakers or len(self._speakers) < _MOST_SPEAKERS
            self._speakers[speaker if has_room else "(others)"].add(transcript, alignment)
        self._characters += len(reference)
        self._character_errors += Levenshtein.distance(reference, hypothesis)
        errors = [pair for pair in alignment if pair[0] != pair[1]]
        self._confusions.update(errors)
        if len(self._confusions) > _MOST_CONFUSIONS:
            self._confusions = Counter(dict(self._confusions.most_common(_MOST_CONFUSIONS // 2)))
        counts = len(reference.split()), len(errors)
        self._tally[counts] += 1
        return counts

    def as_dict(self) -> dict[str, Any]:
        return self.total.as_dict() | {
            "interval": bootstrap.interval(self._tally),
            "cer": 100 * self._character_errors / max(1, self._characters),
            "character_errors": self._character_errors,
            "characters": self._characters,
        }

    @property
    def is_small(self) -> bool:
        return self._tally.total() < bootstrap.FEWEST_UTTERANCES

    @property
    def speakers(self) -> dict[str, dict[str, float]]:
        return {name: score.as_dict() for name, score in sorted(self._speakers.items())}

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """The commonest (said, heard, count); "" stands for no word."""
        return [(*pair, count) for pair, count in self._confusions.most_common(_SHOWN_CONFUSIONS)]

    def __str__(self) -> str:
        figures = self.as_dict()
        low, high = figures["interval"]
        doubt = " (too few utterances to trust it)" if self.is_small else ""
        sections = [
            f"{self.total}\n95 % confidence interval: {low:.2f} to {high:.2f} %{doubt}\n"
            f"CER {figures['cer']:.2f} % ({self._character_errors} errors in {self._characters} "
            "characters, with spaces)"
        ]
        if self._speakers:
            rows = [
                (name, each["utterances"], each["words"], each["errors"], f"{each['wer']:.2f}")
                for name, each in self.speakers.items()
            ]
            sections.append(format_table(("speaker", "utterances", "words", "errors", "WER"), rows))
        if self._confusions:
            pairs = [(said or "***", heard or "***", n) for said, heard, n in self.confusions]
            sections.append(format_table(("said", "heard", "times"), pairs))
        return "\n\n".join(sections)
