"""Judging how well each transcript of a corpus fits its audio."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asr_core import audio
from asr_core.audio import Unreadable
from asr_core.corpora import ReadOptions, read_corpus
from asr_core.corpora.entry import NOTE
from asr_core.corpora.utterance import LeftOut, Utterance
from asr_core.data.cuts import Cut
from asr_core.data.prepare.cut_maker import CutMaker
from asr_core.data.sources import decoded, to_lhotse
from asr_core.decoding import forced
from asr_core.errors import Refused
from asr_core.inference.align.spelling import Speller
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.offline.batched_runner import BatchedRunner, Progress, WindowOutput
from asr_core.inference.recordings import Recording, of_samples
from asr_core.inference.windows import Window
from asr_core.inference.words import rounded
from asr_core.text import TextConfig
from asr_core.tokenizer import Tokenizer

_AS_WRITTEN = TextConfig(case="keep", markers="keep")


class Finding(NamedTuple):
    id: str
    misfit: float | None  # from 0, if just that text is heard, to 12; None with a `problem`
    text: str  # as the manifest has it
    heard: str
    worst: tuple[float, float] | None = None  # the stretch that fits least, in seconds
    problem: str | None = None


class Checked(NamedTuple):
    finding: Finding
    utterance: Utterance | None = None  # these two unless there is a problem
    cut: Cut | None = None


def worst_first(finding: Finding) -> float:
    return -np.inf if finding.misfit is None else -finding.misfit


class Auditor:
    def __init__(self, listener: BatchedRunner, tokenizer: Tokenizer, speller: Speller) -> None:
        self._listener, self._tokenizer, self._speller = listener, tokenizer, speller

    def check(
        self, path: Path, options: ReadOptions, scratch: Path, progress: Progress | None
    ) -> Iterator[Checked]:
        """In the manifest's order. The output of its commands is kept in `scratch`."""
        if not path.exists():
            raise Refused(f"{path} does not exist. Name a manifest, such as train.csv.")
        heard, judged, why = list[WindowOutput](), 0, "it lists none"
        for item in self._listener.hear(self._items(path, options, scratch)):
            if isinstance(item, WindowOutput):
                heard.append(item)
                continue
            if item.utterance:
                item = item._replace(finding=self._judge(item.utterance, Timeline.of(heard)))
                heard, judged = [], judged + 1
            else:
                why = f"{item.finding.id}, for one: {item.finding.problem}"
            yield item
            if progress:
                progress(1)
        if not judged:
            raise Refused(f"{path} has no utterance that can be checked ({why}).")

    def _items(self, path: Path, options: ReadOptions, scratch: Path) -> Iterator[Window | Checked]:
        make_cut = CutMaker(scratch)
        for each in read_corpus([path], _AS_WRITTEN, options).read():
            finding = Finding(each.id, None, each.text or "", "")
            if isinstance(each, LeftOut):
                if each.cause != NOTE:
                    yield Checked(finding._replace(problem=each.reason))
            elif (script := self._speller(each.text, each.language)).words and not script.is_spelt:
                yield Checked(finding._replace(problem="the model can spell none of its words"))
            elif isinstance(cut := make_cut(each), Unreadable):
                yield Checked(finding._replace(problem=cut.reason))
            elif isinstance(recording := load(cut), Unreadable):
                yield Checked(finding._replace(problem=recording.reason))
            else:
                yield from self._listener.cut(recording)
                yield Checked(finding, each, cut)

    def _judge(self, utterance: Utterance, timeline: Timeline) -> Finding:
        tokens = self._speller(utterance.text, utterance.language).tokens
        if not len(timeline.starts):
            return Finding(utterance.id, forced.MOST_COST if tokens else 0.0, utterance.text, "")
        greedy = forced.greedy(timeline.scores)[0].tolist()
        heard = self._tokenizer.decode(greedy)
        finding = Finding(utterance.id, forced.MOST_COST, utterance.text, heard)
        # Some models give a space before the first word or after the last, which is no misfit.
        silent = self._speller.silent_tokens
        if tokens and greedy and greedy[0] in silent and greedy[0] != tokens[0]:
            tokens = [greedy[0], *tokens]
        if tokens and greedy and greedy[-1] in silent and greedy[-1] != tokens[-1]:
            tokens = [*tokens, greedy[-1]]
        if (path := forced.force(timeline.scores, [tokens] if tokens else [])) is None:
            return finding
        if path.costs.any():
            stretch, _ = timeline.worst_stretch(path.costs, 0, len(path.costs))
            times = rounded(timeline.starts[stretch.start], timeline.ends[stretch.stop - 1])
            finding = finding._replace(worst=times)
        misfit = float(path.costs.sum()) / max(1, len(tokens), len(greedy))
        return finding._replace(misfit=round(min(misfit, forced.MOST_COST), 4))


def load(cut: Cut) -> Recording | Unreadable:
    if "recording" not in cut:
        return Unreadable("it has stored features, and no audio")
    own = to_lhotse(copy.deepcopy(cut))
    if isinstance(samples := decoded(own.load_audio), Unreadable):
        return samples
    try:
        return of_samples(audio.mono(samples), own.sampling_rate)
    except Refused as refusal:
        return Unreadable(str(refusal))
