"""From audio to text, with nothing but a checkpoint's folder."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from asr_core import audio as audio_files
from asr_core.audio import Samples
from asr_core.checkpoint.source import load_model
from asr_core.config import text_rules_of
from asr_core.data.features import FeatureConfig, FeatureExtractor
from asr_core.decoding.candidates import best_text
from asr_core.decoding.config import DecodeConfig
from asr_core.decoding.language import Language
from asr_core.decoding.search import build_search
from asr_core.distributed.group import select_device
from asr_core.errors import Refused, require, require_choice
from asr_core.inference.windows import windows
from asr_core.lattices.install import require_k2
from asr_core.oom import is_out_of_memory
from asr_core.run.memory import set_library_defaults
from asr_core.stored.store import open_model
from asr_core.tokenizer import TextConfig

log = logging.getLogger(__name__)
_SHORTEST_WINDOW_SECONDS = 1.0
Audio = str | Path | ArrayLike


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


class Recognizer:
    """`model` is a checkpoint, an average, or a run, which stands for its newest checkpoint.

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
        **decode: Any,
    ) -> None:
        require_choice("device", device, ("auto", "cpu", "cuda"))
        usable = _SHORTEST_WINDOW_SECONDS <= window_seconds <= 3600
        require(usable, "window_seconds", window_seconds, "from 1 to 3600")
        if {"checkpoint", "average", "stop_after", "name"} & decode.keys():
            raise Refused("A Recognizer decodes with the model it is given. See `asr average`.")
        if decode.get("lm") or decode.get("lexicon"):
            decode.setdefault("method", "prefix_beam")
        config = DecodeConfig(**decode)
        if config.method == "hlg":
            require_k2("The method hlg", device)
        set_library_defaults()
        checkpoint = open_model(model)
        self._device, self._window_seconds = select_device(device, 0, 1), window_seconds
        loaded = load_model(checkpoint, trust_code=trust_code, weights=config.weights)
        self._model = loaded.to(self._device).eval()
        self._extractor = FeatureExtractor(FeatureConfig(**checkpoint.config["features"]))
        text = TextConfig(**checkpoint.config["text"])
        text.rules = text_rules_of(checkpoint.config)
        language = Language(config, checkpoint.tokenizer, text)
        self._search, self._weights = build_search(self._model, language), config.search_weights

    def transcribe(self, audio: Audio, sampling_rate: int | None = None) -> str:
        """`audio` is a file, or samples as (time,) or (time, channels) with their rate."""
        return " ".join(each.text for each in self.segments(audio, sampling_rate) if each.text)

    def segments(self, audio: Audio, sampling_rate: int | None = None) -> Iterator[Segment]:
        """The text of each window as it is ready. Only that window is in memory."""
        with _opened(audio, sampling_rate) as (blocks, rate):
            done = 0
            for samples, text in self._recognise(blocks, rate, self._window_seconds):
                yield Segment(done / rate, (done + samples) / rate, text)
                done += samples

    def _recognise(
        self, blocks: Iterable[Samples], rate: int, seconds: float
    ) -> Iterator[tuple[int, str]]:
        for window in windows(blocks, rate, seconds):
            try:
                text = self._text(window, rate)
            except Exception as error:
                if not is_out_of_memory(error) or len(window) < rate * _SHORTEST_WINDOW_SECONDS:
                    raise
                text = None  # the traceback holds the activations until this block is left
            if text is None:
                log.warning(f"Out of memory on {len(window) / rate:.1f} s, so that is cut again.")
                yield from self._recognise([window], rate, len(window) / rate / 2)
            else:
                yield len(window), text

    @torch.no_grad()
    def _text(self, samples: Samples, rate: int) -> str:
        if not np.isfinite(samples).all():
            raise Refused("The audio has samples that are not finite. Restore or convert it.")
        if not np.ptp(samples):  # digital silence, which no model has been trained on
            return ""
        wanted = self._extractor.config.sampling_rate
        features = self._extractor(audio_files.resample(samples, rate, wanted))
        encoding = self._model(features[None].to(self._device), torch.tensor([len(features)]))
        return best_text(self._search(encoding, [self._weights])[0], self._weights)


@contextmanager
def _opened(audio: Audio, rate: int | None) -> Iterator[tuple[Iterable[Samples], int]]:
    if not isinstance(audio, str | Path):
        samples = np.asarray(audio)
        if np.issubdtype(samples.dtype, np.signedinteger):
            samples = samples / -float(np.iinfo(samples.dtype).min)
        is_shaped = samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= 64)
        if not rate or rate < 0 or not is_shaped:
            raise Refused("Samples must be (time,) or (time, channels), with a sampling_rate.")
        yield [audio_files.mono(samples.T)], rate
        return
    with _seekable(Path(audio).expanduser()) as path:
        source = audio_files.Source(path)
        if isinstance(header := audio_files.survey(source), audio_files.Unreadable):
            raise Refused(f"Cannot read {header.reason.replace(str(path), str(audio))}")
        if header.damage:
            log.warning(f"{audio}: {header.damage.reason}. The rest is transcribed.")
        try:
            yield map(audio_files.mono, audio_files.blocks(source, header)), header.rate
        except audio_files.ERRORS as error:
            raise Refused(f"Cannot read {audio}: {error}") from error


@contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """What comes through a pipe is put in a file first."""
    if not path.is_fifo():
        yield path
        return
    with path.open("rb") as pipe, tempfile.NamedTemporaryFile(suffix=path.suffix) as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)
