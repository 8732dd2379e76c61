"""Auditing a corpus: scoring how well each transcript fits its audio."""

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
from asr_core.data.sources import to_lhotse, try_decode
from asr_core.decoding import forced
from asr_core.errors import Refused
from asr_core.inference.align.scorers import FrameScorer
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.offline.batched_runner import Progress, WindowOutput
from asr_core.inference.recordings import Recording, wrap_samples
from asr_core.inference.windows import Window
from asr_core.inference.words import round_inwards
from asr_core.text import TextConfig

_AS_WRITTEN = TextConfig(case="keep", markers="keep")


class Finding(NamedTuple):
    """The audit's result for one utterance.

    Attributes:
        id: The utterance's id.
        misfit: The cost of forcing the transcript on the audio, for each token. It is 0 if the
            model recognises just that text, 12 at most, and None with a `problem`.
        text: The transcript, as the manifest has it.
        heard: The model's greedy hypothesis.
        worst: The start and the end in seconds of the stretch that fits least.
        problem: The reason why the utterance could not be checked.
    """

    id: str
    misfit: float | None
    text: str
    heard: str
    worst: tuple[float, float] | None = None
    problem: str | None = None


class Checked(NamedTuple):
    """A finding with its utterance and its cut, which are None if it has a problem."""

    finding: Finding
    utterance: Utterance | None = None
    cut: Cut | None = None


def rank_worst_first(finding: Finding) -> float:
    """Return the sort key of a `finding`: problems come first, and then the highest misfit."""
    return -np.inf if finding.misfit is None else -finding.misfit


class Auditor:
    """The audit of a corpus, by a model's scores for its frames."""

    def __init__(self, scorer: FrameScorer) -> None:
        self._scorer = scorer
        self._text_encoder = scorer.text_encoder

    def check(
        self, path: Path, options: ReadOptions, scratch: Path, progress: Progress | None
    ) -> Iterator[Checked]:
        """Yield the finding for each utterance, in the order of the manifest.

        Args:
            path: The manifest.
            options: How to read it.
            scratch: A folder for the audio that its commands write.
            progress: Called with 1 after each utterance.
        """
        if not path.exists():
            raise Refused(f"{path} does not exist. Name a manifest, such as train.csv.")
        outputs: list[WindowOutput] = []
        num_scored = 0
        reason = "it lists none"
        for item in self._scorer.run(self._read_items(path, options, scratch)):
            if isinstance(item, WindowOutput):
                outputs.append(item)
                continue
            if item.utterance:
                item = item._replace(finding=self._score(item.utterance, Timeline.of(outputs)))
                outputs = []
                num_scored += 1
            else:
                reason = f"{item.finding.id}, for one: {item.finding.problem}"
            yield item
            if progress:
                progress(1)
        if not num_scored:
            raise Refused(f"{path} has no utterance that can be checked ({reason}).")

    def _read_items(
        self, path: Path, options: ReadOptions, scratch: Path
    ) -> Iterator[Window | Checked]:
        """Yield the windows of each utterance, and then a `Checked` that marks its end."""
        make_cut = CutMaker(scratch)
        for utterance in read_corpus([path], _AS_WRITTEN, options).read():
            finding = Finding(utterance.id, None, utterance.text or "", "")
            if isinstance(utterance, LeftOut):
                if utterance.cause != NOTE:
                    yield Checked(finding._replace(problem=utterance.reason))
                continue
            line = self._text_encoder(utterance.text, utterance.language)
            if line.words and not line.has_known_word:
                yield Checked(finding._replace(problem="the model can spell none of its words"))
            elif isinstance(cut := make_cut(utterance), Unreadable):
                yield Checked(finding._replace(problem=cut.reason))
            elif isinstance(recording := load_recording(cut), Unreadable):
                yield Checked(finding._replace(problem=recording.reason))
            else:
                yield from self._scorer.runner.cut_windows(recording)
                yield Checked(finding, utterance, cut)

    def _score(self, utterance: Utterance, timeline: Timeline) -> Finding:
        tokens = self._text_encoder(utterance.text, utterance.language).tokens
        if not len(timeline.starts):
            return Finding(
                utterance.id, forced.MAX_FRAME_COST if tokens else 0.0, utterance.text, ""
            )
        greedy = forced.greedy_tokens(timeline.scores)[0].tolist()
        hypothesis = self._scorer.tokenizer.decode(greedy)
        finding = Finding(utterance.id, forced.MAX_FRAME_COST, utterance.text, hypothesis)
        # Some models give a space before the first word or after the last, which is no misfit.
        silent = self._text_encoder.silent_tokens
        if tokens and greedy and greedy[0] in silent and greedy[0] != tokens[0]:
            tokens = [greedy[0], *tokens]
        if tokens and greedy and greedy[-1] in silent and greedy[-1] != tokens[-1]:
            tokens = [*tokens, greedy[-1]]
        path = forced.force_align(timeline.scores, [tokens] if tokens else [])
        if path is None:
            return finding
        if path.costs.any():
            stretch, _ = timeline.worst_stretch(path.costs, 0, len(path.costs))
            times = round_inwards(timeline.starts[stretch.start], timeline.ends[stretch.stop - 1])
            finding = finding._replace(worst=times)
        misfit = float(path.costs.sum()) / max(1, len(tokens), len(greedy))
        return finding._replace(misfit=round(min(misfit, forced.MAX_FRAME_COST), 4))


def load_recording(cut: Cut) -> Recording | Unreadable:
    """Read the audio of `cut` in one channel, or return the reason why that fails."""
    if "recording" not in cut:
        return Unreadable("it has stored features, and no audio")
    lhotse_cut = to_lhotse(copy.deepcopy(cut))
    samples = try_decode(lhotse_cut.load_audio)
    if isinstance(samples, Unreadable):
        return samples
    try:
        return wrap_samples(audio.to_mono(samples), lhotse_cut.sampling_rate)
    except Refused as refusal:
        return Unreadable(str(refusal))
