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
    """The refusal to go on when most of a set's files cannot be read."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Most of the audio cannot be read any more ({reason}). Restore the storage, or "
            "correct data.corpus_dir."
        )


@dataclass
class Loaded:
    """The result of reading some items. Each is either in `places` or in `unusable`."""

    examples: Examples | None = None  # None if all are unusable
    places: dict[Item, int] = field(default_factory=dict)  # the index in `examples`
    unusable: dict[Item, tuple[str, str]] = field(default_factory=dict)  # the cause and the reason
    recovered: dict[Item, str] = field(default_factory=dict)  # an I/O error that went away


def load(
    reader: Reader, items: Iterable[Item], heartbeat: Callable[[], None], *, pinned: bool = False
) -> Loaded:
    """Read and collate some utterances, and note those that are unreadable or not finite.

    Args:
        reader: The reader of their set.
        items: The utterances.
        heartbeat: Is called for each of them, and while waiting for a file.
        pinned: Collate into pinned memory.

    Raises:
        StorageGone: If most of the set's files cannot be read.
    """
    loaded = Loaded()
    examples: list[Example] = []
    for item in items:
        heartbeat()
        result = reader.read(item, heartbeat)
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
    num_deferred = sum(1 for example in examples if example.deferred)
    if 0 < num_deferred < len(examples):  # Samples cannot be collated with stored features.
        all_items = [*loaded.places, *loaded.unusable]
        return load(replace(reader, defers_features=False), all_items, heartbeat, pinned=pinned)
    if examples:
        loaded.examples = pack(examples, pinned=pinned)
    return loaded
