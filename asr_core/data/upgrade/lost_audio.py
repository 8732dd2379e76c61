"""Upgrading a run's intact set although some of its audio has gone since it was prepared.

Such a run goes on, and sets those utterances aside as they come up. Its set has to be made again
in today's version, so the earlier set's cuts stand in for the audio that cannot be surveyed.
"""

import copy
from collections.abc import Mapping
from pathlib import Path

from asr_core.corpora.utterance import Utterance
from asr_core.data.cuts import ACCESS, DOWNMIX, Cut
from asr_core.data.prepare.cut_maker import make_bare_cut


def reuse_audio(old_cuts: Mapping[str, Cut], utterance: Utterance) -> Cut | None:
    """Return the cut of `utterance` with the audio of its id in `old_cuts`, under today's paths."""
    old = old_cuts.get(utterance.id)
    if old is None:
        return None
    cut = make_bare_cut(utterance, old["start"], old["duration"], old["channel"])
    cut["recording"] = copy.deepcopy(old["recording"])
    if not utterance.command:
        paths = [utterance.audio, *map(Path, utterance._place.more_audio)]
        for source, path in zip(cut["recording"]["sources"], paths, strict=False):
            source["source"] = str(path.absolute())
    custom = {key: old["custom"][key] for key in old.get("custom", ()) if key in (ACCESS, DOWNMIX)}
    if custom:
        cut["custom"] = custom
    return cut
