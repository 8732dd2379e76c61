"""From audio to text, with nothing but a model's folder or name."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asr_core.corpora import ReadOptions
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.hotword_list import read_hotwords
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.language import LanguageResources
from asr_core.distributed.group import select_device
from asr_core.errors import Refused, require, require_choice
from asr_core.inference.align import Alignment, align, read_transcript
from asr_core.inference.align.audit import Auditor, Finding, worst_first
from asr_core.inference.align.cleaning import MAX_MISFIT, cleaning
from asr_core.inference.align.spelling import Speller
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.arrays import whole_rate
from asr_core.inference.offline.batched_runner import (
    SHORTEST_WINDOW_SECONDS,
    BatchedRunner,
    Progress,
)
from asr_core.inference.offline.transcription import Transcriber
from asr_core.inference.recordings import Audio
from asr_core.inference.stream import Stream
from asr_core.inference.transcript import Segment, Transcript
from asr_core.lattices.install import require_k2
from asr_core.models.interfaces import SearchContext
from asr_core.models.loading import find_model
from asr_core.run.memory import set_library_defaults

_BATCH_SECONDS = {"cpu": 30.0, "cuda": 600.0}
Lines = str | Path | Iterable[str]  # a file, or the lines themselves


class Recognizer:
    """`model` is a checkpoint, an average, or a run, which stands for its newest checkpoint.

    It may also be a CTC model of the wav2vec 2.0 family for transformers: a folder, or a name on
    the Hugging Face hub.

    `decode` takes the settings of that name, such as method="prefix_beam", lm="words.arpa".

    >>> Recognizer("exp/an4/default").transcribe("recording.wav")
    """

    def __init__(
        self,
        model: str | Path,
        *,
        device: str = "auto",
        trust_code: bool = False,
        window_seconds: float = 20.0,
        hotwords: Lines | None = None,
        hotword_weight: float = 0.5,
        **decode: Any,
    ) -> None:
        require_choice("device", device, ("auto", "cpu", "cuda"))
        usable = SHORTEST_WINDOW_SECONDS <= window_seconds <= 3600
        require(usable, "window_seconds", window_seconds, "from 1 to 3600")
        require(0 <= hotword_weight <= 100, "hotword_weight", hotword_weight, "from 0 to 100")
        if {"checkpoint", "average", "stop_after", "name"} & decode.keys():
            raise Refused("A Recognizer decodes with the model it is given. See `asr average`.")
        phrases = [] if hotwords is None else read_hotwords(hotwords)
        config = DecodeConfig(**decode)
        if config.method == "hlg":
            require_k2("The method hlg", device)
        set_library_defaults()
        source = find_model(model)
        chosen = select_device(device, 0, 1)
        loaded = source.load(trust_code=trust_code, weights=config.weights)
        self._model = loaded.model.to(chosen)
        tokenizer = loaded.tokenizer
        if tokenizer is None:
            raise Refused(f"{source.name} was trained without a tokenizer, so it gives no text.")
        if not self._model.can_search:
            raise Refused("This model has no CTC output or search, and a Recognizer needs one.")
        self._model.set_chunk_ms(config.chunk_ms)
        if "method" not in decode and (config.lm or config.lexicon or phrases):
            config.method = self._model.beam_method
        self._speller = Speller(tokenizer, loaded.text)
        language = LanguageResources(config, tokenizer, loaded.text)
        sounded = [(self._speller.sounded(text), score) for text, score in phrases]
        scores = {text: score for text, score in sounded if score is not None}
        favoured = Hotwords((text for text, _ in sounded), tokenizer, hotword_weight, scores)
        self._context = SearchContext(config, tokenizer, language, favoured)
        if favoured and (config.is_greedy or config.method == "hlg"):
            remedy = f"Use {self._model.beam_method}."
            raise Refused(f"The method {config.method} takes no hotwords. {remedy}")
        search = self._model.search(self._context)
        sizes = window_seconds, _BATCH_SECONDS[chosen.type]
        self._listener = BatchedRunner(self._model, loaded.extractor, chosen, *sizes)
        self._transcriber = Transcriber(self._listener, tokenizer, search, config.search_weights)
        self._auditor = Auditor(self._listener, tokenizer, self._speller)
        self._open_stream = self._model.stream(self._context, loaded.extractor)

    def transcribe(self, audio: Audio, sampling_rate: int | None = None) -> str:
        """`audio` is a file, or samples as (time,) or (time, channels) with their rate."""
        return " ".join(each.text for each in self.segments(audio, sampling_rate) if each.text)

    def segments(self, audio: Audio, sampling_rate: int | None = None) -> Iterator[Segment]:
        """The text of each window as it is ready. Only that and the next are in memory."""
        return self._transcriber.segments(audio, sampling_rate)

    def recognize(self, audio: Audio, sampling_rate: int | None = None) -> Transcript:
        """The words, each with its times and a confidence."""
        (result,) = self.recognize_all([audio], sampling_rate)
        if isinstance(result, Refused):
            raise result
        return result

    def recognize_all(
        self,
        recordings: Iterable[Audio],
        sampling_rate: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> Iterator[Transcript | Refused]:
        """One result for each, in order, from batches across them. A bad one gives its refusal."""
        if isinstance(recordings, str | Path):
            raise Refused("recognize_all takes a list of recordings. For one, call recognize.")
        return self._transcriber.transcripts(recordings, sampling_rate, progress)

    @property
    def can_stream(self) -> bool:
        """Whether the model was trained with model.streaming."""
        return self._model.can_stream

    def stream(self, sampling_rate: int) -> Stream:
        """For audio that comes piece by piece. Without a `chunk_ms` it has the model's smallest."""
        rate = whole_rate(sampling_rate)
        return Stream(rate, self._open_stream(rate), self._context.tokenizer)

    def align(
        self,
        audio: Audio,
        text: Lines,
        sampling_rate: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> Alignment:
        """Find where each line of a transcript is spoken.

        Args:
            audio: A file, or samples with their `sampling_rate`.
            text: The lines, or a file of text or subtitles, whose blank lines do not count.
        """
        self._model.require_ctc("alignment")
        transcript = read_transcript(text)
        if not any(self._speller(line.speech).is_spelt for line in transcript.lines):
            where = text if isinstance(text, str | Path) else "The text"
            raise Refused(f"{where} has no word that the model can spell. Check its language.")
        windows = self._listener.windows_of(audio, sampling_rate, progress, whole_if_short=False)
        return align(Timeline.of(self._listener.hear(windows)), transcript, self._speller)

    def audit(
        self,
        manifest: str | Path,
        options: ReadOptions | None = None,
        *,
        cleaned: str | Path | None = None,
        max_misfit: float | None = None,
        progress: Progress | None = None,
    ) -> list[Finding]:
        """All utterances, the worst first. `cleaned` is a new table of those to `max_misfit`."""
        self._model.require_ctc("the audit")
        if cleaned is None and max_misfit is not None:
            raise Refused(
                "--max-misfit chooses the rows of a cleaned table. Name it with --cleaned."
            )
        limit = MAX_MISFIT if max_misfit is None else max_misfit
        require(limit >= 0, "max_misfit", limit, "0 or more")
        with tempfile.TemporaryDirectory() as scratch:
            path, reading = Path(manifest).expanduser(), options or ReadOptions()
            checked = self._auditor.check(path, reading, Path(scratch), progress)
            if cleaned is not None:
                checked = cleaning(checked, Path(cleaned).expanduser(), limit, Path(scratch))
            return sorted((each.finding for each in checked), key=worst_first)
