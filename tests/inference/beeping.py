"""Long recordings in the language of the `trained` model, which says two words a second."""

import numpy as np
import soundfile

RATE, NOTES = 16_000, ["DO", "RE", "MI", "FA"]


def sentences(count, seed=0, words=(5, 9)):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(NOTES, random.integers(*words))) for _ in range(count)]


def say(text):
    notes = np.array([NOTES.index(word) for word in text.split()])
    times = np.arange(len(notes) * RATE // 2) / RATE
    tones = np.sin(2 * np.pi * 300 * (1 + notes[(2 * times).astype(int)]) * times)
    noise = np.random.default_rng(len(text)).normal(0, 0.02, len(times))
    return 0.3 * (abs(2 * times % 1 - 0.5) < 0.08) * tones + noise


def record(path, texts):
    """With a second of silence after each; return when each begins and ends."""
    sounds = [say(text) for text in texts]
    soundfile.write(path, np.concatenate([np.pad(each, (0, RATE)) for each in sounds]), RATE)
    starts = np.cumsum([0, *(len(each) / RATE + 1 for each in sounds)])
    return np.column_stack([starts[:-1], starts[1:] - 1])
