"""From a planned item to an example: audio, augmentation, features and tokens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from lhotse.audio import AudioLoadingError, DurationMismatchError
from lhotse.augmentation import Speed
from lhotse.cut.data import DataCut
from torch import Tensor
from torch.nn import functional as F

from asr_core import audio
from asr_core.audio import Samples, Unreadable
from asr_core.data.load.batch import Example
from asr_core.data.load.deferred import MARGIN, left_to_do
from asr_core.data.load.plan import Item
from asr_core.data.manifest import About, Manifest
from asr_core.data.sources import decoded, to_lhotse
from asr_core.features.augment import Augmentation
from asr_core.features.extractor import FeatureExtractor
from asr_core.seeds import derive_seed
from asr_core.system.randomness import seed_all
from asr_core.tokenizer import Tokenizer

_SAMPLED_FILES, _SAMPLED_RATES = 9, 100
_MOST_TRIED_BYTES = 1 << 30  # an archive may be far larger
_FILE_ERRORS = (OSError, AudioLoadingError, DurationMismatchError)


@dataclass
class Reader:
    manifest: Manifest
    extractor: FeatureExtractor
    tokenizer: Tokenizer | None
    augmentation: Augmentation
    seed: int
    retry_seconds: float
    only_decodes: bool = False  # and leaves the rest to a `FrontEnd`, but for stored features

    def __post_init__(self) -> None:
        if self.manifest.info.get("ffmpeg"):
            audio.load_ffmpeg()
        self._given_up: set[int] = set()

    def load_resampler(self) -> None:
        """If a sample of the files needs it. Under a cap, importing SciPy can hang."""
        rate = self.extractor.config.sampling_rate
        recordings = (
            self.manifest.entry(row).get("recording") for row in self._some_rows(_SAMPLED_RATES)
        )
        if other := next((x for x in recordings if x and x["sampling_rate"] != rate), None):
            audio.resample(np.zeros(100, np.float32), other["sampling_rate"], rate)

    def read(self, item: Item, tick: Callable[[], None]) -> Example | Unreadable:
        """The same result in any process at any time. `tick` is a sign of life while waiting."""
        cut = to_lhotse(self.manifest.entry(item.row))
        deadline = time.monotonic() + (0 if item.row in self._given_up else self.retry_seconds)
        problem, pause, decoded_twice = None, 0.1, False
        repeat = [item.repeat] if item.repeat else []  # so the first has its unweighted seed
        while True:
            with _repeatable(derive_seed(self.seed, str(item.epoch), cut.id, *repeat)):
                features = self._load(cut, item) if cut.has_recording else self._stored(cut, item)
                if not isinstance(features, Unreadable):
                    self._given_up.discard(item.row)
                    return self._example(cut, item, features, problem)
            io_error = _io_error(path := self.manifest.audio_path(item.row))
            problem = f"{path}: {io_error or features.reason}"
            if io_error is None:  # the bytes are there: the error has passed, or they are damaged
                if decoded_twice:
                    return Unreadable(problem)
                decoded_twice = True
            elif (left := deadline - time.monotonic()) > 0:
                time.sleep(min(pause, left))
                pause = min(2 * pause, 1.0)
                tick()
            # The file is looked at once more, as the storage may have come back meanwhile.
            elif (is_gone := self._storage_is_gone()) or _io_error(path):
                self._given_up.add(item.row)
                return Unreadable(problem, is_gone)

    def _example(self, cut: DataCut, item: Item, features: Tensor, problem: str | None) -> Example:
        said = cut.supervisions[0]
        tokens = self.tokenizer.encode(said.text) if self.tokenizer else []
        about = About(said.text, said.speaker, said.language, said.custom or {})
        example = Example(cut.id, features.numpy(), tokens, problem, item.seconds, about)
        if self.only_decodes and cut.has_recording:
            numbers = left_to_do(len(features), item, self.extractor, self.augmentation)
            return replace(example, features=np.pad(example.features, MARGIN), left_to_do=numbers)
        return replace(example, features=self._features(features, item))

    def _load(self, cut: DataCut, item: Item) -> Tensor | Unreadable:
        """The features of the augmented waveform, or the decoder's complaint."""
        rate = self.extractor.config.sampling_rate
        if isinstance(loaded := decoded(cut.load_audio), Unreadable):
            return loaded
        samples = audio.resample(audio.mono(loaded), cut.sampling_rate, rate)
        if crop := self.manifest.crop_seconds:
            samples = _cropped(samples, round(crop * rate), at_random=item.epoch is not None)
        if self.only_decodes:
            return torch.from_numpy(samples)
        if item.speed != 1:
            samples = Speed(item.speed)(samples[None], rate)[0]
        if item.epoch is not None and self.augmentation.waveform:
            try:
                samples = self.augmentation.waveform(samples, rate)
            except _FILE_ERRORS as error:
                if not audio.is_fault_of_the_file(error):
                    raise
                return Unreadable("its noise cannot be read: " + str(error).partition("\n")[0])
        return self.extractor(samples)

    def _stored(self, cut: DataCut, item: Item) -> Tensor | Unreadable:
        """Without the audio, a speed can only stretch the features in time."""
        if difference := self.extractor.stored_mismatch(cut.features):
            return Unreadable(difference)
        if isinstance(loaded := decoded(cut.load_features), Unreadable):
            return loaded
        features = torch.tensor(loaded, dtype=torch.float32)
        if item.speed != 1:
            frames = max(1, round(len(features) / item.speed))
            features = F.interpolate(features.T[None], frames, mode="linear")[0].T
        return self.extractor.normalize(features)

    def _features(self, features: Tensor, item: Item) -> Samples:
        if item.epoch is not None and self.augmentation.features and self.extractor.is_spectral:
            features = self.augmentation.features(features)
        return features.contiguous().numpy()

    def _some_rows(self, most: int) -> set[int]:
        return set(np.linspace(0, len(self.manifest) - 1, most, dtype=int).tolist())

    def _storage_is_gone(self) -> bool:
        rows = self._some_rows(_SAMPLED_FILES)
        return 2 * sum(bool(_io_error(self.manifest.audio_path(row))) for row in rows) > len(rows)


def _cropped(samples: Samples, count: int, *, at_random: bool) -> Samples:
    spare = max(0, len(samples) - count)
    start = int(torch.randint(spare + 1, ())) if at_random else spare // 2
    return samples[start : start + count]


def _io_error(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            while file.read(1 << 18) and file.tell() < _MOST_TRIED_BYTES:
                pass
    except OSError as error:
        return error.strerror or str(error)
    return None


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """Seeded, and on one thread as in a loader worker, so that even the rounding is the same."""
    seed_all(seed, torch.device("cpu"))
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
