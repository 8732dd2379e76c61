"""The scores for each frame that a text is aligned with.

CTC gives them itself. A transducer's scores depend on the tokens before them, so its transcript is
spelt out over the frames instead. That goes by letters, since "The" and "the" share no token.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from asr_core.decoding.band import Integers
from asr_core.decoding.forced import Floats, Scores
from asr_core.inference.align.spelling import TextEncoder
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.offline.batched_runner import BatchedRunner, Progress, WindowOutput
from asr_core.inference.offline.transcription import Transcriber
from asr_core.inference.recordings import Audio
from asr_core.inference.windows import Window
from asr_core.inference.words import Word
from asr_core.text import TextConfig
from asr_core.tokenizer import BLANK, WORD_START, Tokenizer

_LETTER_SECONDS = 0.02  # This leaves a blank frame or two between most letters.
_SPACE_COST = 0.02  # A space more or less is no fault, but it must cost more than waiting does.
_MIN_CONFIDENCE = 1e-4
_Marker = TypeVar("_Marker")


class FrameScorer:
    """A model's CTC output, and the way from a text to its tokens.

    Args:
        runner: The model.
        tokenizer: The tokens that are scored.
        rules: How a text is normalised before it is encoded.
    """

    def __init__(self, runner: BatchedRunner, tokenizer: Tokenizer, rules: TextConfig) -> None:
        self.runner = runner
        self.tokenizer = tokenizer
        self.text_encoder = TextEncoder(tokenizer, rules)

    def run(self, items: Iterable[Window | _Marker]) -> Iterator[WindowOutput | _Marker]:
        """Yield the scores of each window among `items`, and pass the other items through."""
        return self.runner.run(items)

    def score_recording(
        self, audio: Audio, rate: int | None, progress: Progress | None
    ) -> Timeline:
        """Return all frames of `audio`. The arguments are those of `BatchedRunner.read_windows`."""
        windows = self.runner.read_windows(audio, rate, progress, whole_if_short=False)
        return Timeline.of(self.run(windows))


class LetterScorer(FrameScorer):
    """Frames that allow only the letters which `transcriber` has recognised, at their times.

    Case and punctuation do not count. The other arguments are the model's, as for `FrameScorer`.
    """

    def __init__(
        self,
        runner: BatchedRunner,
        tokenizer: Tokenizer,
        rules: TextConfig,
        transcriber: Transcriber,
    ) -> None:
        case = "lower" if rules.case == "keep" else rules.case
        rules = replace(rules, case=case, punctuation="remove")
        letters = {WORD_START, *rules.apply_case("".join(tokenizer.surfaces))}
        super().__init__(runner, Tokenizer.from_symbols(sorted(letters)), rules)
        self._transcriber = transcriber
        self._space = self.tokenizer.pieces.index(WORD_START)

    def run(self, items: Iterable[Window | _Marker]) -> Iterator[WindowOutput | _Marker]:
        for item in self.runner.run(items, self._transcriber.decode_best):
            if isinstance(item, WindowOutput) and item.decoded is not None:
                words, strays = self._transcriber.find_words(item)
                words = sorted(words + strays, key=lambda word: word.start)
                yield WindowOutput(item.window, self.spell_out(words, item.window))
            else:
                yield item

    def spell_out(self, words: Sequence[Word], window: Window) -> Scores:
        """Return the frames of `window`, with the letters of each of `words` spread over its time.

        A frame's tokens are its letter, the space and the blank, as `Scores` has them.
        """
        letters: list[int] = []
        times: list[float] = []
        confidences: list[float] = []
        for word in words:
            spelling = self.text_encoder(word.text).tokens
            if spelling and word.spaced:
                letters.append(self._space)
                times.append(word.start - _LETTER_SECONDS)
                confidences.append(1.0)
            letters += spelling
            last = word.end - 2 * _LETTER_SECONDS  # The next word's space takes the last frame.
            times += np.linspace(word.start, last, len(spelling)).tolist()
            confidences += [max(word.confidence, _MIN_CONFIDENCE)] * len(spelling)
        frames, count = _choose_frames(np.array(letters, np.int64), np.array(times), window)
        tokens = np.tile(np.array([BLANK, self._space, BLANK], np.int32), (count, 1))
        tokens[frames, 0] = letters
        best = tokens[:, :1]
        is_silent = (best == BLANK) | (best == self._space)
        costs = np.where(tokens == best, 0.0, np.where(is_silent, _SPACE_COST, np.inf))
        log_probs = -costs.astype(np.float32)
        log_probs[frames] += np.log(confidences)[:, None]
        return Scores(tokens, log_probs)


def _choose_frames(letters: Integers, times: Floats, window: Window) -> tuple[Integers, int]:
    """Return a frame near each of `times` for its letter, and the number of frames in `window`.

    Letters that crowd move on, so that each has a frame, and a blank parts two that are equal.
    """
    is_repeat = np.diff(letters, prepend=BLANK) == 0
    earliest = np.arange(len(letters)) + is_repeat.cumsum()
    needed = 1 + int(earliest.max(initial=0))
    count = max(needed, round(window.seconds / _LETTER_SECONDS))
    wanted = np.round((times - window.span[0]) * count / window.seconds).astype(np.int64)
    delays = np.maximum.accumulate(wanted - earliest).clip(0, count - needed)
    return earliest + delays, count
