"""Small micro-batches of real utterances, on which the accelerated path is checked."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from asr_core.accelerate.static_shape import StaticShape
from asr_core.batching.share import Loader
from asr_core.data.load.batch import Examples
from asr_core.data.load.plan import Item, Update
from asr_core.models.base import SpeechModel

_SIZES = (2, 4, 3, 4)  # The first is only captured, and the others must differ from it.
_MAX_UPDATES = 40


class Trial(NamedTuple):
    """A micro-batch for the check."""

    items: list[Item]
    examples: Examples


def draw_trials(
    updates: Iterable[Update], loader: Loader, model: SpeechModel, shape: StaticShape
) -> Iterator[Trial]:
    """Yield a few small micro-batches, each of which is read when it is asked for.

    Args:
        updates: The updates to take utterances from.
        loader: The loader that reads those.
        model: The model. Utterances whose transcripts do not fit its frames are left out.
        shape: The shape that each must fit.
    """
    # The updates take turns, since the utterances within one are of much the same length.
    columns = [update.items[: sum(_SIZES)] for update in islice(updates, _MAX_UPDATES)]
    planned = (items[n] for n in range(sum(_SIZES)) for items in columns if n < len(items))
    sizes = iter(_SIZES)
    size = next(sizes)
    for first in planned:
        loaded = loader.read(list(dict.fromkeys(chain([first], islice(planned, size - 1)))))
        examples = loaded.examples
        if not examples:
            continue
        unusable = examples.find_unalignable(model)
        usable = [n for n in range(len(examples.ids)) if n not in unusable]
        pieces = shape.cut(examples.select(usable)) if usable else None
        if pieces:
            indices = [usable[n] for n in max(pieces, key=len)]
            items = list(loaded.places)
            yield Trial([items[n] for n in indices], examples.select(indices))
            size = next(sizes, 0)
            if not size:
                return
