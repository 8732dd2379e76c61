"""Small micro-batches of real utterances, on which the accelerated path is proved."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from asr_core.accelerate.static_shape import StaticShape
from asr_core.batching.share import Loader
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, Update
from asr_core.models.base import SpeechModel

_SIZES = (2, 4, 3, 4)  # the first is only recorded, and the others must differ from it
_MOST_UPDATES = 40


class Trial(NamedTuple):
    items: list[Item]
    examples: Examples


def draw_trials(
    updates: Iterable[Update], loader: Loader, model: SpeechModel, room: StaticShape
) -> Iterator[Trial]:
    """Each is read when it is asked for. Utterances that training would set aside are left out."""
    # One of each update in turn, since an update's utterances are of much the same length.
    columns = [update.items[: sum(_SIZES)] for update in islice(updates, _MOST_UPDATES)]
    planned = (items[n] for n in range(sum(_SIZES)) for items in columns if n < len(items))
    sizes = iter(_SIZES)
    size = next(sizes)
    for first in planned:
        loaded = loader.read(list(dict.fromkeys(chain([first], islice(planned, size - 1)))))
        if not (examples := loaded.examples):
            continue
        unusable = examples.unalignable(model)
        usable = [n for n in range(len(examples.ids)) if n not in unusable]
        if usable and (pieces := room.cut(examples.select(usable))):
            places, items = [usable[n] for n in max(pieces, key=len)], list(loaded.places)
            yield Trial([items[n] for n in places], examples.select(places))
            if not (size := next(sizes, 0)):
                return
