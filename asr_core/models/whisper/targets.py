"""The decoder's inputs and labels for a window, in the format that Whisper was trained on."""

from collections.abc import Sequence
from typing import NamedTuple

from asr_core.data.load.batch import TimedTokens, Timeline
from asr_core.models.whisper.codec import WhisperCodec
from asr_core.models.whisper.features import FRAME_SECONDS
from asr_core.tokenizer import FIRST_PIECE

IGNORED = -1  # the label of an input that has no loss


class Target(NamedTuple):
    """The ids of the model that the decoder is given, and the one that should follow each."""

    inputs: list[int]
    labels: list[int]


class TargetFormat(NamedTuple):
    """The tokens of a model, with the sizes of its window and its decoder."""

    codec: WhisperCodec
    window_frames: int
    positions: int

    def build(self, timeline: Timeline, language: int | None, *, timestamps: bool) -> Target:
        """Return the target for `timeline` in the `language`, with or without `timestamps`."""
        codec = self.codec
        # Only a timestamp can say that the last utterance is left to the next window.
        timestamps = timestamps or timeline.cut_off is not None
        body = self._spell(timeline.segments, timestamps)
        is_silent = not body and timeline.cut_off is None
        if timestamps and (is_silent or timeline.cut_off is not None):
            body.append(self._time(timeline.cut_off or 0.0))
        prefix = codec.prefix(language, timestamps=timestamps)
        # The caller chooses the task and the timestamps. The model only tells what it hears.
        labels = [IGNORED] * (len(prefix) - 1) + [*body, codec.end]
        inputs = [*prefix, *body]
        if is_silent:
            labels[0] = codec.no_speech
        elif language is not None:
            labels[0] = language
        room = min(self.positions // 2, self.positions - len(inputs)) - 1
        earlier = self._spell(self._in_windows(timeline.earlier), timestamps)
        prompt = [codec.earlier, *earlier[-room:]] if earlier and room > 0 else []
        return Target([*prompt, *inputs], [IGNORED] * len(prompt) + labels)

    def _spell(self, segments: Sequence[TimedTokens], timestamps: bool) -> list[int]:
        tokens = []
        for start, end, own in segments:
            text = [max(0, token - FIRST_PIECE) for token in own]  # A probe has any tokens.
            tokens += [self._time(start), *text, self._time(end)] if timestamps else text
        return tokens

    def _in_windows(self, segments: Sequence[TimedTokens]) -> list[TimedTokens]:
        """Count the times of `segments` from the start of each window, as decoding would."""
        moved = []
        offset = 0.0
        for start, end, tokens in segments:
            if end - offset > self.window_frames * FRAME_SECONDS:
                offset = start
            moved.append(TimedTokens(start - offset, end - offset, tokens))
        return moved

    def _time(self, seconds: float) -> int:
        return self.codec.first_time + min(round(seconds / FRAME_SECONDS), self.window_frames)
