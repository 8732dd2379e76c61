"""Reading several items into collated examples, in a loader worker or in the rank itself."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from asr_core.audio import Unreadable
from asr_core.data.load.batch import Example, Examples, pack
from asr_core.data.load.plan import Item
from asr_core.data.load.reader import Reader
from asr_core.errors import Refused


class StorageGone(Refused):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Most of the audio cannot be read any more ({reason}). Restore the storage, or "
            "correct data.corpus_dir."
        )


@dataclass
class Loaded:
    """Each item is either in `places` or in `unusable`."""

    examples: Examples | None = None  # None if all are unusable
    places: dict[Item, int] = field(default_factory=dict)  # in `examples`
    unusable: dict[Item, tuple[str, str]] = field(default_factory=dict)  # the cause and the reason
    recovered: dict[Item, str] = field(default_factory=dict)  # from an I/O error that went away


def load(
    reader: Reader, items: Iterable[Item], tick: Callable[[], None], *, pinned: bool = False
) -> Loaded:
    loaded, examples = Loaded(), list[Example]()
    for item in items:
        tick()
        result = reader.read(item, tick)
        if isinstance(result, Unreadable):
            if result.storage_gone:
                raise StorageGone(result.reason)
            loaded.unusable[item] = "unreadable", result.reason
        elif not np.isfinite(result.features).all():
            loaded.unusable[item] = "non_finite", "its audio gives features that are not finite"
        else:
            loaded.places[item] = len(examples)
            examples.append(result)
            if result.recovered_from:
                loaded.recovered[item] = result.recovered_from
    if len({each.left_to_do is None for each in examples}) > 1:  # some have stored features
        again = [*loaded.places, *loaded.unusable]
        return load(replace(reader, only_decodes=False), again, tick, pinned=pinned)
    if examples:
        loaded.examples = pack(examples, pinned=pinned)
    return loaded
