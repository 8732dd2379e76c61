"""The limit on utterances that are set aside, beyond which something larger must be wrong."""

from collections import Counter, deque
from collections.abc import Sequence

from asr_core.batching.share import SetAside
from asr_core.errors import Refused

_WINDOW = 1000
_MIN_WINDOW = 100
_ADVICE = {
    "unreadable": "Check the audio files.",
    "too_long": "Check that the transcripts belong to the audio, that the tokenizer suits, and "
    "that long recordings are cut into segments.",
    "out_of_memory": "Allow more memory, or leave long utterances out with data.max_seconds.",
    "non_finite": "Check the audio. If it is sound, the model has diverged: lower optim.lr.",
    "crash": "Check the audio files.",
}


class SetAsideMonitor:
    """A check of the fraction that was set aside among the last thousand utterances."""

    def __init__(self, max_fraction: float) -> None:
        self._max_fraction = max_fraction
        self._recent: deque[SetAside | None] = deque(maxlen=_WINDOW)

    def add(self, used: int, set_aside: Sequence[SetAside]) -> None:
        """Count an update's `used` and `set_aside` utterances, and refuse to go on if too many."""
        # A whole update counts, even one of more utterances than the window holds.
        window = max(_WINDOW, used + len(set_aside))
        if window != self._recent.maxlen:
            self._recent = deque(self._recent, maxlen=window)
        self._recent.extend([None] * used)
        self._recent.extend(set_aside)
        if set_aside:
            recent = [each for each in self._recent if each]
            check_set_aside_fraction(recent, len(self._recent), self._max_fraction)


def check_set_aside_fraction(
    set_aside: Sequence[SetAside], total: int, max_fraction: float
) -> None:
    """Refuse if `set_aside` are more than `max_fraction` of `total`, counted as 100 at least."""
    if len(set_aside) > max_fraction * max(total, _MIN_WINDOW):
        ((cause, _),) = Counter(each.cause for each in set_aside).most_common(1)
        example = next(each for each in reversed(set_aside) if each.cause == cause)
        raise Refused(
            f"{len(set_aside)} of {total} utterances had to be set aside, more than "
            f"train.max_set_aside={max_fraction:g} allows. For example {example.utterance}: "
            f"{example.reason}. {_ADVICE[cause]}"
        )
