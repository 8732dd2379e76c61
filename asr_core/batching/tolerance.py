"""How many utterances may be set aside before something larger must be wrong."""

from collections import Counter, deque
from collections.abc import Sequence

from asr_core.batching.share import SetAside
from asr_core.errors import Refused

_WINDOW, _LEAST_WINDOW = 1000, 100
_ADVICE = {
    "unreadable": "Check the audio files.",
    "too_long": "Check that the transcripts belong to the audio, and that the tokenizer suits.",
    "out_of_memory": "Allow more memory, or leave long utterances out with data.max_seconds.",
    "non_finite": "Check the audio. If it is sound, the model has diverged: lower optim.lr.",
    "crash": "Check the audio files.",
}


class Tolerance:
    """Watches the share set aside among the last thousand utterances."""

    def __init__(self, most: float) -> None:
        self._most = most
        self._recent: deque[SetAside | None] = deque(maxlen=_WINDOW)

    def add(self, used: int, set_aside: Sequence[SetAside]) -> None:
        # A whole update counts, even one of more utterances than the window holds.
        room = max(_WINDOW, used + len(set_aside))
        if room != self._recent.maxlen:
            self._recent = deque(self._recent, maxlen=room)
        self._recent.extend([None] * used)
        self._recent.extend(set_aside)
        if set_aside:
            check_share([each for each in self._recent if each], len(self._recent), self._most)


def check_share(set_aside: Sequence[SetAside], total: int, most: float) -> None:
    if len(set_aside) > most * max(total, _LEAST_WINDOW):
        ((cause, _),) = Counter(each.cause for each in set_aside).most_common(1)
        example = next(each for each in reversed(set_aside) if each.cause == cause)
        raise Refused(
            f"{len(set_aside)} of {total} utterances had to be set aside, more than "
            f"train.max_set_aside={most:g} allows. For example {example.utterance}: "
            f"{example.reason}. {_ADVICE[cause]}"
        )
