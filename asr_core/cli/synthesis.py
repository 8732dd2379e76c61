"""A small corpus in LibriSpeech's layout, spoken by eSpeak NG."""

import ctypes
import math
import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import resample_poly
from tqdm import tqdm

from asr_core.errors import Failed, Refused
from asr_core.storage import files

# Each part's voices, and how many utterances each speaks. No voice is in two parts.
PARTS = {
    "train-synthetic": (
        "m1 m2 m3 m4 m5 m8 f1 f2 f3 Alex Andy Annie Denis Gene Lee Mario adam belinda benjamin "
        "david edward iven john linda max michel paul quincy rob steph travis zac",
        40,
    ),
    "dev-synthetic": ("m6 f4 Michael anika", 15),
    "test-synthetic": ("m7 f5 Andrea Hugo robert victor", 20),
}
_WORDS = (
    "ZERO ONE TWO THREE FOUR FIVE SIX SEVEN EIGHT NINE OPEN CLOSE START STOP LEFT RIGHT "
    "RED GREEN BLUE YELLOW WINDOW DOOR MUSIC PLEASE AGAIN"
)
_SAMPLING_RATE = 16_000
# These constants are from eSpeak's speak_lib.h.
_SYNCHRONOUS = 2
_WORDS_PER_MINUTE = 1
_PITCH = 3
_WORD_GAP = 7
_UTF8 = 1


def synthesise_corpus(folder: Path) -> None:
    """Write the demo's corpus to `folder`, unless that exists already."""
    with files.lock_beside(folder):
        if folder.exists():
            return
        synthesiser = _Synthesiser()
        print(f"Synthesising a corpus in {folder}", flush=True)
        with files.atomic_folder(folder) as partial:
            voices = []
            for part, (names, count) in PARTS.items():
                voices += [(part, voice, count) for voice in names.split()]
            for number, (part, voice, count) in enumerate(tqdm(voices, disable=None), 1):
                _write_chapter(partial / part / str(number) / "1", synthesiser, voice, count)


def _write_chapter(folder: Path, synthesiser: "_Synthesiser", voice: str, count: int) -> None:
    folder.mkdir(parents=True)
    chapter = f"{folder.parent.name}-{folder.name}"
    lines = []
    rng = random.Random(chapter)
    noise_rng = np.random.default_rng(int(folder.parent.name))
    for number in range(count):
        text = " ".join(rng.choices(_WORDS.split(), k=rng.randint(2, 6)))
        words_per_minute = rng.randint(140, 185)
        pitch = rng.randint(35, 65)
        speech = synthesiser.say(text.lower(), voice, words_per_minute, pitch)
        audio = np.pad(speech, _SAMPLING_RATE // 10) * rng.uniform(0.4, 0.9) / np.abs(speech).max()
        audio += noise_rng.normal(0, 0.002, len(audio))  # No real room is digitally silent.
        soundfile.write(folder / f"{chapter}-{number:04d}.flac", audio, _SAMPLING_RATE)
        lines.append(f"{chapter}-{number:04d} {text}\n")
    (folder / f"{chapter}.trans.txt").write_text("".join(lines))


class _Synthesiser:
    def __init__(self) -> None:
        try:
            import espeakng_loader
        except ImportError as error:
            raise Refused(
                "The demo needs a speech synthesiser, which is an extra because it is under the "
                "GPL. Install it with `pip install espeakng-loader`."
            ) from error
        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        # eSpeak cuts long paths short, so it gets its data through an open descriptor's name.
        self._data = os.open(espeakng_loader.get_data_path(), os.O_RDONLY)
        path = f"/proc/self/fd/{self._data}".encode()
        self._rate = self._library.espeak_Initialize(_SYNCHRONOUS, 0, path, 0)
        self._chunks: list[NDArray[np.int16]] = []
        samples = ctypes.POINTER(ctypes.c_short)
        callback_type = ctypes.CFUNCTYPE(ctypes.c_int, samples, ctypes.c_int, ctypes.c_void_p)
        # Without this reference the callback would be freed while the library still uses it.
        self._callback = callback_type(self._collect_samples)
        self._library.espeak_SetSynthCallback(self._callback)

    def say(self, text: str, voice: str, words_per_minute: int, pitch: int) -> NDArray[Any]:
        """Return the speech as samples from -1 to 1, at 16 kHz."""
        library = self._library
        encoded = text.encode() + b"\0"
        if library.espeak_SetVoiceByName(f"en-us+{voice}".encode()):
            raise Failed(f"eSpeak NG has no voice {voice}. Reinstall espeakng-loader.")
        library.espeak_SetParameter(_WORDS_PER_MINUTE, words_per_minute, 0)
        library.espeak_SetParameter(_PITCH, pitch, 0)
        library.espeak_SetParameter(_WORD_GAP, 2, 0)  # in hundredths of a second
        self._chunks.clear()
        library.espeak_Synth(encoded, ctypes.c_size_t(len(encoded)), 0, 1, 0, _UTF8, None, None)
        common = math.gcd(_SAMPLING_RATE, self._rate)
        speech = np.concatenate(self._chunks) / 32768
        return np.asarray(resample_poly(speech, _SAMPLING_RATE // common, self._rate // common))

    def _collect_samples(self, samples: Any, count: int, events: Any) -> int:
        if count > 0:
            self._chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        return 0
