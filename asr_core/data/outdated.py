"""Telling a run from before 0.6 what today's readers would make of its manifests."""

import logging
import time
from collections.abc import Iterator
from itertools import islice

from asr_core.audio import Unreadable
from asr_core.corpora.utterance import Utterance
from asr_core.data.cuts import Cut, place_of
from asr_core.data.manifest import Manifest
from asr_core.data.sets import Sets
from asr_core.errors import Refused

log = logging.getLogger(__name__)
_MOST_UTTERANCES, _MOST_SECONDS, _EXAMPLES = 30_000, 5.0, 3  # a resume must not wait for this


class _Unfinished(Exception):
    """The comparison has been given up."""


def warn_of_differences(old: Manifest, today: Sets) -> None:
    examples: list[str] = []
    finding = "would read more, or otherwise"
    try:
        examples.extend(islice(_differences(old, today), _EXAMPLES))
    except Refused as refusal:
        examples.append(str(refusal))
    except _Unfinished:
        if not examples:
            finding, examples = "may read more", ["the set is too large to compare here"]
    if examples:
        log.warning(
            f"{today.name}: this run keeps the set as a release before 0.6 has read it. A new run "
            f"{finding} ({'; '.join(examples)}). checkpoint.{today.flag}=true moves it over."
        )


def _differences(old: Manifest, today: Sets) -> Iterator[str]:
    if len(old) > _MOST_UTTERANCES:
        raise _Unfinished
    cuts = {cut["id"]: cut for cut in map(old.entry, range(len(old)))}
    make_cut, deadline = today.cut_maker(), time.monotonic() + _MOST_SECONDS
    for each in today.utterances:
        if not isinstance(each, Utterance) or _is_as_before(each, then := cuts.get(each.id)):
            continue
        if time.monotonic() > deadline:
            raise _Unfinished
        if isinstance(now := make_cut(each), Unreadable) or not today.keeps(now["duration"]):
            continue
        if then is None:
            yield f"{each.id}: {now['duration']:.2f} s, not left out"
        elif abs(now["duration"] - then["duration"]) > 0.05:
            yield f"{each.id}: {now['duration']:.2f} s, not {then['duration']:.2f} s"
        elif place_of(now)[:-1] != place_of(then)[:-1]:
            yield f"{each.id}: another channel or start"


def _is_as_before(each: Utterance, then: Cut | None) -> bool:
    """Known without decoding, for the corpora that most runs have."""
    is_whole = each.start is each.channel is each._place.side is None
    return bool(then) and is_whole and each.audio.suffix == ".flac"
