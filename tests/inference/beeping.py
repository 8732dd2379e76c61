"""Long recordings in the language of the `trained` model, which says two words a second."""

import numpy as np
import soundfile

RATE = 16_000
NOTES = ["DO", "RE", "MI", "FA"]


def sentences(count, seed=0, words=(5, 9)):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(NOTES, random.integers(*words))) for _ in range(count)]


def melodies(count, seed=0, words=(5, 9)):
    """No word follows itself, since a tiny transducer takes long to learn to count."""
    random = np.random.default_rng(seed)
    steps = (random.integers(1, 4, random.integers(*words)) for _ in range(count))
    return [" ".join(np.take(NOTES, x.cumsum() + random.integers(4), mode="wrap")) for x in steps]


def write_melodies(folder, utterances=40):
    for speaker, (part, count) in enumerate((("train", utterances), ("dev", 4)), 1):
        (chapter := folder / part / str(speaker) / "1").mkdir(parents=True, exist_ok=True)
        texts = {f"{speaker}-1-{n}": x for n, x in enumerate(melodies(count, 10 + speaker, (2, 7)))}
        for number, (name, text) in enumerate(texts.items()):
            soundfile.write(chapter / f"{name}.flac", say(text)[37 * (number % 40) :], RATE)
        lines = "".join(f"{name} {text}\n" for name, text in texts.items())
        (chapter / f"{speaker}-1.trans.txt").write_text(lines)
    return folder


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
