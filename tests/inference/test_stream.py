"""Audio piece by piece, against the masked pass over the whole."""

import gc
import io
import json
import os
import re
import select
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import soundfile
import torch

from asr_core import audio
from asr_core.errors import Refused
from asr_core.features.config import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.features.streaming import FeatureStream
from asr_core.inference import Recognizer
from asr_core.inference.words import join_words
from asr_core.layers import Chunks
from asr_core.layers.streaming import choose_chunks
from asr_core.models.heads.streaming import EncoderStream, require_streaming_matches
from tests.inference.beeping import RATE, melodies, say
from tests.inference.scripted import scripted_recognizer
from tests.support import ENVIRONMENT, Run, asr, load_recipe


def streaming_model(**options):
    torch.manual_seed(0)
    recipe = load_recipe("librispeech")
    sizes = {"dim": 16, "heads": 2, "hidden_dim": 24, "layers": 2}
    options |= {"subsampling_channels": 3, "decoder_layers": 0, "chunk_ms": [40, 200, 320]}
    config = recipe.ModelConfig(**sizes, streaming=True, left_context_ms=[120, 480], **options)
    return recipe.build_model(config, 80, 9).eval()


def cut(sound, seed):
    """Into pieces from none of its samples to most."""
    random = np.random.default_rng(seed)
    ends = np.cumsum((len(sound) ** random.random(40)).astype(int) - 1)
    return np.split(sound, ends[ends < len(sound)])


@pytest.mark.parametrize(
    ("chunk_ms", "rate", "seconds", "kernel"),
    [
        (320, 16_000, 6.013, 31),
        (40, 16_000, 0.9, 5),
        (200, 44_100, 2.3, 7),
        (320, 8000, 1.31, 1),
        (200, 48_000, 0.073, 5),
    ],
)
@torch.no_grad()
def test_the_encoder_gives_the_masked_pass_however_the_audio_is_cut(
    chunk_ms, rate, seconds, kernel
):
    model = streaming_model(kernel_size=kernel, attention_locality=0.5, conv_norm=True)
    sound = np.random.default_rng(0).normal(0, 0.1, round(rate * seconds)).astype(np.float32)
    extractor = build_extractor(FeatureConfig())
    whole = extractor(audio.resample(sound, rate, 16_000))[None]
    offline = model(whole, torch.tensor([whole.size(1)]))
    choose_chunks(model, chunk_ms)
    masked = model(whole, torch.tensor([whole.size(1)]))
    assert seconds < 0.1 or (masked.hidden - offline.hidden).abs().max() > 0.01
    for pieces in ([sound], *(cut(sound, seed) for seed in range(3))):
        features = FeatureStream(extractor, rate)
        encoder = EncoderStream(model, model.chunking.decode_chunks)
        found = [x for piece in pieces for x in encoder(features(piece, False), False)]
        found += encoder(features(sound[:0], True), True)
        for name in ("hidden", "log_probs"):
            joined = torch.cat([getattr(x, name) for x in found], 1)
            torch.testing.assert_close(joined, getattr(masked, name), rtol=0, atol=1e-4)


def test_a_frame_sees_its_chunk_and_the_left_context():
    rows = [
        "".join(" x"[not x] for x in row) for row in Chunks(2, 3).attention_mask(7, "cpu").tolist()
    ]
    assert rows == ["xx     "] * 2 + ["xxxx   "] * 2 + [" xxxxx "] * 2 + ["   xxxx"]


def test_training_draws_every_size_by_the_seed_and_the_step():
    first, second = (streaming_model().chunking for _ in range(2))
    drawn = [first.chunks(step, True) for step in range(100)]
    assert set(drawn) == {None, *(Chunks(x, y) for x in (1, 5, 8) for y in (3, 12))}
    assert drawn == [second.chunks(step, True) for step in range(100)]
    torch.manual_seed(1)
    other = type(first)([40, 200, 320], [120, 480])
    assert drawn != [other.chunks(step, True) for step in range(100)]


def test_an_edited_model_that_looks_ahead_is_refused():
    model = streaming_model()
    require_streaming_matches(model, build_extractor(FeatureConfig()), Chunks(8, 12))
    model.norm.register_forward_pre_hook(lambda _, x: x[0] - x[0].mean(1, keepdim=True))
    with pytest.raises(Refused, match="other results than on the whole"):
        require_streaming_matches(model, build_extractor(FeatureConfig()), Chunks(8, 12))


def feed_all(recognizer, pieces):
    stream = recognizer.stream(RATE)
    return [*map(stream.feed, pieces), stream.finish()]


@pytest.mark.parametrize("method", ["greedy", "modified_beam", "ctc_greedy", "prefix_beam"])
def test_words_settle_once_soon_and_at_the_same_times_however_it_is_cut(transducer, method):
    recognizer = scripted_recognizer(transducer, method=method, beam=4)
    (text,) = melodies(1, 3, (14, 15))
    partials = feed_all(recognizer, np.split(say(text), 70))
    words = [word for each in partials for word in each.settled]
    assert join_words(words) == text
    assert [word.start for word in words] == pytest.approx(0.17 + np.arange(14) / 2, abs=0.06)
    count = 0
    for tenths, each in enumerate(partials, 1):
        count += len(each.settled)
        assert count + len(each.pending) >= (tenths - 4) // 5 and len(each.pending) <= 6
    again = [word for each in feed_all(recognizer, cut(say(text), 0)) for word in each.settled]
    assert [x[:3] for x in again] == [x[:3] for x in words]


def test_a_stream_holds_no_more_after_a_minute_than_after_a_few_seconds(transducer):
    def reachable(root):
        seen = set()
        waiting = [root]
        size = 0
        while waiting:
            if id(x := waiting.pop()) not in seen and not callable(x) | isinstance(x, type(os)):
                seen.add(id(x))
                size += x.untyped_storage().nbytes() if torch.is_tensor(x) else sys.getsizeof(x)
                waiting += [x.base] if isinstance(x, np.ndarray) else gc.get_referents(x)
        return size

    stream = Recognizer(transducer.exp_dir, method="modified_beam", beam=4).stream(RATE)
    sound = say("DO RE MI FA DO MI RE FA")
    sizes = []
    for _ in range(15):
        stream.feed(sound)
        search = stream._search
        held = search.features._resample, search.features._extract, search.encoder
        sizes.append(reachable([stream._beam.hypotheses, *map(vars, held)]))
    assert max(sizes[8:]) < 1.2 * max(sizes[:4])


def test_what_cannot_stream_is_refused(transducer, trained):
    with pytest.raises(Refused, match=r"without model\.streaming"):
        Recognizer(trained.exp_dir).stream(RATE)
    with pytest.raises(Refused, match="trained with: 320, 640, 1280"):
        Recognizer(transducer.exp_dir, chunk_ms=80)
    recognizer = scripted_recognizer(transducer)
    with pytest.raises(Refused, match="sampling_rate"):
        recognizer.stream(0)
    stream = recognizer.stream(RATE)
    with pytest.raises(Refused, match="not finite"):
        stream.feed([0.0, np.nan])
    assert stream.feed((say("DO RE")[:, None] * [2**15, 2**15]).astype(np.int16)).text == "DO RE"
    stream.finish()
    with pytest.raises(Refused, match="finished"):
        stream.feed([0.0])
    assert recognizer.stream(RATE).finish() == ([], [])


def encoded(text, kind="WAV"):
    soundfile.write(file := io.BytesIO(), say(text), RATE, "PCM_16", format=kind)
    return file.getvalue()


def test_standard_input_gives_words_while_it_is_still_open_and_the_rest_at_ctrl_c(transducer):
    command = [sys.executable, "-m", "asr_core.cli", "transcribe", transducer.exp_dir, "-"]
    command += ["--raw-rate", str(RATE)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes) as process:
        Run.started.append(process)
        process.stdin.write(encoded("DO RE MI FA", "RAW"))
        output = b""
        while b"RE" not in output:
            assert select.select([process.stdout], [], [], 60)[0] and process.poll() is None
            output += process.stdout.read(100)
        process.send_signal(signal.SIGINT)
        output += process.communicate()[0]
    assert output.startswith(b"stdin\tDO RE MI") and output[-1:] == b"\n" and not process.returncode


@pytest.fixture
def piped(tmp_path, monkeypatch):
    def run(run, content, *options, expect=0):
        (tmp_path / "input").write_bytes(content)
        handler = signal.getsignal(signal.SIGINT)
        with (tmp_path / "input").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            output = asr("transcribe", run.exp_dir, "-", *options, expect=expect)
        assert signal.getsignal(signal.SIGINT) == handler
        return output

    return run


def test_standard_input_in_each_format_and_from_a_model_that_cannot_stream(
    piped, transducer, trained
):
    run = partial(piped, transducer)
    text = "FA DO RE MI"
    assert run(encoded(text, "FLAC")) == f"stdin\t{text}\n"
    lines = [json.loads(x) for x in run(encoded(text), "--format=json").splitlines()]
    assert [x["word"] for line in lines for x in line["settled"]] == text.split()
    assert lines[0]["pending"] and lines[0]["seconds"] < 1 and not lines[-1]["pending"]
    assert [x.split()[4] for x in run(encoded(text), "--format=ctm").splitlines()] == text.split()
    assert (
        re.findall("[A-Z]+", run(encoded(text), "--format=srt", "--chunk-ms=640")) == text.split()
    )
    for model in (transducer, trained):
        assert piped(model, encoded(text, "RAW"), "--raw-rate=16000") == f"stdin\t{text}\n"
        assert piped(model, encoded(text)) == f"stdin\t{text}\n"
    assert "--raw-rate" in run(bytes(5000), expect=2)
    assert "goes alone" in run(b"", "other.wav", expect=2)
