"""`Recognizer`, which turns audio into text given only a model's folder or name."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from asr_core.checkpoint.format import no_tokenizer_error
from asr_core.corpora import ReadOptions
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.hotword_list import read_hotwords
from asr_core.decoding.hotwords import Hotwords
from asr_core.decoding.language import LanguageResources
from asr_core.distributed.devices import select_device
from asr_core.errors import Refused, require, require_choice
from asr_core.inference.align import Alignment, align, read_transcript
from asr_core.inference.align.audit import Auditor, Finding, rank_worst_first
from asr_core.inference.align.cleaning import MAX_MISFIT, write_cleaned_table
from asr_core.inference.align.scorers import FrameScorer, LetterScorer
from asr_core.inference.align.spelling import TextEncoder
from asr_core.inference.arrays import validate_rate
from asr_core.inference.offline.batched_runner import (
    MIN_WINDOW_SECONDS,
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
from asr_core.text.languages import language_code

_WINDOW_SECONDS = 20.0
_BATCH_SECONDS = {"cpu": 30.0, "cuda": 600.0}
Lines = str | Path | Iterable[str]  # a file, or the lines themselves


class Recognizer:
    """A trained model that transcribes, streams, aligns and audits.

    Args:
        model: A checkpoint, an average, or a run, which stands for its newest checkpoint. It may
            also be a model for transformers, as a folder or a name on the Hugging Face hub, or
            icefall's Zipformer.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
        trust_code: Whether to run the `model.py` in a checkpoint although no release has it.
        window_seconds: The most audio that the model is given at once, from 1 to 3600 seconds. By
            default it is 20, and 30 for Whisper.
        language: The language that is spoken, as a BCP 47 tag or an English name. By default it is
            the model's `text.language`. Without that, or with "auto", Whisper detects it for each
            window. For MMS it chooses the adapter and the vocabulary.
        hotwords: Words and phrases to boost, as a list or a file. They need a beam search, which is
            chosen unless `method` names another.
        hotword_weight: The bonus for each letter of a hotword, from 0 to 100.
        **decode: The `decode.*` settings, such as `method="prefix_beam", lm="words.arpa"`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        device: str = "auto",
        trust_code: bool = False,
        window_seconds: float | None = None,
        language: str | None = None,
        hotwords: Lines | None = None,
        hotword_weight: float = 0.5,
        **decode: Any,
    ) -> None:
        require_choice("device", device, ("auto", "cpu", "cuda"))
        is_usable = window_seconds is None or MIN_WINDOW_SECONDS <= window_seconds <= 3600
        require(is_usable, "window_seconds", window_seconds, "from 1 to 3600")
        require(0 <= hotword_weight <= 100, "hotword_weight", hotword_weight, "from 0 to 100")
        is_known = language in (None, "auto") or language_code(str(language)) is not None
        require(is_known, "language", language, "a BCP 47 tag such as ru, or an English name")
        if {"checkpoint", "average", "stop_after", "name"} & decode.keys():
            raise Refused("A Recognizer decodes with the model it is given. See `asr average`.")
        phrases = [] if hotwords is None else read_hotwords(hotwords)
        config = DecodeConfig(**decode)
        if config.method == "hlg":
            require_k2("The method hlg", device)
        set_library_defaults()
        source = find_model(model)
        torch_device = select_device(device, 0, 1)
        spoken = None if language == "auto" else language
        loaded = source.load(trust_code=trust_code, weights=config.weights, language=spoken)
        self._model = loaded.model.to(torch_device)
        tokenizer = loaded.tokenizer
        if tokenizer is None:
            raise no_tokenizer_error(source.name)
        if not self._model.can_search:
            raise Refused("This model has no CTC output or search, and a Recognizer needs one.")
        self._model.set_chunk_ms(config.chunk_ms)
        if "method" not in decode and (config.lm or config.lexicon or phrases):
            config.method = self._model.beam_method
        if "beam" not in decode:
            config.beam = self._model.default_beam
        rules = loaded.text
        if language:
            rules = replace(rules, language=spoken)
        text_encoder = TextEncoder(tokenizer, rules)
        resources = LanguageResources(config, tokenizer, rules)
        normalized = [(text_encoder.normalize(text), score) for text, score in phrases]
        scores = {text: score for text, score in normalized if score is not None}
        boosted = Hotwords((text for text, _ in normalized), tokenizer, hotword_weight, scores)
        self._context = SearchContext(resources, boosted, needs_times=True)
        if boosted and (config.is_greedy or config.method == "hlg"):
            remedy = f"Use {self._model.beam_method}."
            raise Refused(f"The method {config.method} takes no hotwords. {remedy}")
        search = self._model.search(self._context)
        runner = BatchedRunner(
            self._model,
            loaded.extractor,
            torch_device,
            window_seconds or self._model.max_seconds or _WINDOW_SECONDS,
            _BATCH_SECONDS[torch_device.type],
        )
        self._transcriber = Transcriber(runner, tokenizer, search, config.search_weights)
        self._scorer = FrameScorer(runner, tokenizer, rules)
        if self._model.aligns_by_transcript:
            self._scorer = LetterScorer(runner, tokenizer, rules, self._transcriber)
        self._open_stream = self._model.stream(self._context, loaded.extractor)

    def transcribe(self, audio: Audio, sampling_rate: int | None = None) -> str:
        """Return the text of a recording.

        Args:
            audio: A file, or samples as (time,) or (time, channels).
            sampling_rate: The rate of the samples in Hz. A file has its own.
        """
        return " ".join(each.text for each in self.segments(audio, sampling_rate) if each.text)

    def segments(self, audio: Audio, sampling_rate: int | None = None) -> Iterator[Segment]:
        """Yield the text of each window as soon as it is ready.

        The segments cover the recording. Only one window and the next are held in memory.

        Args:
            audio: A file, or samples as (time,) or (time, channels).
            sampling_rate: The rate of the samples in Hz. A file has its own.
        """
        return self._transcriber.segments(audio, sampling_rate)

    def recognize(self, audio: Audio, sampling_rate: int | None = None) -> Transcript:
        """Return the words of a recording, each with its times and a confidence.

        Args:
            audio: A file, or samples as (time,) or (time, channels).
            sampling_rate: The rate of the samples in Hz. A file has its own.
        """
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
        """Yield the transcript of each recording, in order, from batches that they share.

        A recording that cannot be read yields the `Refused` that `recognize` would raise.

        Args:
            recordings: Files or arrays of samples, each as `recognize` takes it.
            sampling_rate: The rate in Hz of those that are arrays.
            progress: Called with each fraction of a recording that has been read.
        """
        if isinstance(recordings, str | Path):
            raise Refused("recognize_all takes a list of recordings. For one, call recognize.")
        return self._transcriber.transcripts(recordings, sampling_rate, progress)

    @property
    def can_stream(self) -> bool:
        """True if `stream` works, as it does for a model trained with `model.streaming`."""
        return self._model.can_stream

    def stream(self, sampling_rate: int) -> Stream:
        """Open a stream, for audio that comes piece by piece.

        It uses the recognizer's `chunk_ms`, or else the smallest that the model was trained with.

        Args:
            sampling_rate: The rate of the pieces in Hz.
        """
        rate = validate_rate(sampling_rate)
        return Stream(rate, self._open_stream(rate), self._context.tokenizer)

    def align(
        self,
        audio: Audio,
        text: Lines,
        sampling_rate: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> Alignment:
        """Find where each line of a transcript is spoken, by forced alignment.

        Args:
            audio: A file, or samples as (time,) or (time, channels).
            text: The lines, or a file of text or subtitles, whose blank lines do not count.
            sampling_rate: The rate of the samples in Hz. A file has its own.
            progress: Called with each fraction of the recording that has been read.
        """
        self._require_scores("alignment")
        transcript = read_transcript(text)
        text_encoder = self._scorer.text_encoder
        if not any(text_encoder(line.speech).has_known_word for line in transcript.lines):
            where = text if isinstance(text, str | Path) else "The text"
            raise Refused(f"{where} has no word that the model can spell. Check its language.")
        timeline = self._scorer.score_recording(audio, sampling_rate, progress)
        return align(timeline, transcript, text_encoder)

    def audit(
        self,
        manifest: str | Path,
        options: ReadOptions | None = None,
        *,
        cleaned: str | Path | None = None,
        max_misfit: float | None = None,
        progress: Progress | None = None,
    ) -> list[Finding]:
        """Score how well each transcript of a corpus fits its audio, and list the worst first.

        Args:
            manifest: The corpus, in any format that `data.train` takes.
            options: How to read the manifest.
            cleaned: A new CSV file for the utterances whose misfit is at most `max_misfit`.
            max_misfit: That limit, by default 0.1. It is refused without `cleaned`.
            progress: Called with 1 after each utterance.
        """
        self._require_scores("the audit")
        if cleaned is None and max_misfit is not None:
            raise Refused(
                "--max-misfit chooses the rows of a cleaned table. Name it with --cleaned."
            )
        limit = MAX_MISFIT if max_misfit is None else max_misfit
        require(limit >= 0, "max_misfit", limit, "0 or more")
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(manifest).expanduser()
            read_options = options or ReadOptions()
            checked = Auditor(self._scorer).check(path, read_options, Path(scratch), progress)
            if cleaned is not None:
                checked = write_cleaned_table(
                    checked, Path(cleaned).expanduser(), limit, Path(scratch)
                )
            return sorted((each.finding for each in checked), key=rank_worst_first)

    def _require_scores(self, purpose: str) -> None:
        if not self._model.aligns_by_transcript:
            self._model.require_ctc(purpose)
