"""Samples of any type give the right words, or an error that names the cause."""

import numpy as np
import pytest
import torch

from asr_core.errors import Refused
from asr_core.inference.arrays import as_channels
from tests.inference.beeping import RATE, say
from tests.inference.scripted import scripted_recognizer

TEXT = "DO RE MI"
FLOATS = say(TEXT).astype(np.float32)
SHORTS = (FLOATS * 2**15).astype(np.int16)
BYTES = (FLOATS * 2**7 + 2**7).round().astype(np.uint8)
READABLE = {
    "uint8": BYTES,
    "uint16": (SHORTS.astype(np.int32) + 2**15).astype(np.uint16),
    "big-endian": SHORTS.astype(">i2"),
    "int32": SHORTS.astype(np.int32) << 16,
    "int64": SHORTS.astype(np.int64),
    "list of ints": SHORTS.tolist(),
    "list of floats": FLOATS.tolist(),
    "float16": FLOATS.astype(np.float16),
    "two channels": np.stack([SHORTS, SHORTS], axis=1),
    "tensor of int16": torch.from_numpy(SHORTS),
    "tensor with a gradient": torch.tensor(FLOATS, requires_grad=True),
    "tensor of bfloat16": torch.tensor(FLOATS, dtype=torch.bfloat16),
}
# Their scale shows only in their values, which a stream has piece by piece.
READABLE_IF_WHOLE = {"32768": SHORTS.astype(np.float32), "int16": SHORTS.astype(np.int32)}
UNREADABLE = [
    ("32768", FLOATS * 30_000),
    ("full scale", (SHORTS.astype(np.int64) << 16).tolist()),
    ("uint8", BYTES.tolist()),
    ("frombuffer", SHORTS.tobytes()),
    ("frombuffer", bytearray(SHORTS.tobytes())),
    ("Transpose", torch.from_numpy(FLOATS)[None]),
    ("complex64", FLOATS.astype(np.complex64)),
    ("bool", FLOATS > 0),
    ("NoneType", None),
    ("dict", {"array": FLOATS}),
    ("array", [[0.0], [0.0, 0.1]]),
    ("not finite", [0.0, np.inf]),
]


@pytest.fixture(scope="module")
def recognizer(transducer):
    return scripted_recognizer(transducer)


@pytest.mark.parametrize("kind", READABLE)
def test_each_type_gives_the_words_whole_and_in_pieces(recognizer, kind):
    samples = READABLE[kind]
    np.testing.assert_allclose(as_channels(samples)[0], FLOATS, atol=0.005)
    assert recognizer.transcribe(samples, RATE) == TEXT
    stream = recognizer.stream(RATE)
    partials = [stream.feed(samples[start : start + 999]) for start in range(0, len(samples), 999)]
    words = [word.text for each in (*partials, stream.finish()) for word in each.settled]
    assert words == TEXT.split()


@pytest.mark.parametrize("remedy", READABLE_IF_WHOLE)
def test_16_bit_values_in_a_wider_type_are_scaled_but_refused_by_a_stream(recognizer, remedy):
    samples = READABLE_IF_WHOLE[remedy]
    np.testing.assert_allclose(as_channels(samples)[0], FLOATS, atol=1e-4)
    assert recognizer.transcribe(samples, RATE) == TEXT
    with pytest.raises(Refused, match=remedy):
        recognizer.stream(RATE).feed(samples)


@pytest.mark.parametrize(("cause", "samples"), UNREADABLE, ids=[x for x, _ in UNREADABLE])
def test_anything_else_is_refused_with_its_cause(recognizer, cause, samples):
    with pytest.raises(Refused, match=cause):
        recognizer.transcribe(samples, RATE)
    with pytest.raises(Refused, match=cause):
        recognizer.stream(RATE).feed(samples)


def test_a_rate_must_be_a_whole_number(recognizer):
    assert recognizer.transcribe(FLOATS, float(RATE)) == TEXT
    for rate in (None, 0, 44.1, "16000", np.nan):
        with pytest.raises(Refused, match="sampling_rate"):
            recognizer.transcribe(FLOATS, rate)
