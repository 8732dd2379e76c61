"""The real sherpa-onnx on exports of small Zipformers, whose random weights say many words."""

import numpy as np
import pytest
import sherpa_onnx
import torch

from asr_core.decoding.candidates import Weights
from asr_core.features import FeatureConfig
from asr_core.features.extractor import build_extractor
from asr_core.models import SearchContext
from asr_core.models.loading import find_model
from tests.inference.beeping import RATE, say
from tests.inference.test_export import assert_suits_old_runtimes, transducer_files
from tests.models.zipformer.support import small_zipformer, write_icefall
from tests.support import asr

pytestmark = pytest.mark.usefixtures("onnx_registry")
SOUNDS = [say(text).astype(np.float32) for text in ("DO RE MI FA", "MI DO")]


def export(folder, model, *options):
    for layer in filter(
        None, [model.ctc_output, model.transducer and model.transducer.joiner.output]
    ):
        layer.bias.data[1:3] = -100  # sherpa-onnx would print these tokens.
    with torch.no_grad():  # Without its mean, the output changes its mind from frame to frame.
        features = build_extractor(FeatureConfig())(SOUNDS[0])
        mean = model(features[None], torch.tensor([len(features)])).hidden[0].mean(0)
        layer = model.transducer.joiner.from_encoder if model.transducer else model.ctc_output
        layer.weight *= 10
        layer.bias -= layer.weight @ mean
    source = write_icefall(folder / "icefall", model, chunk_size="8,-1", left_context_frames="16")
    printed = asr("export", source, folder / "out", "--format=onnx", *options)
    return find_model(source).load(trust_code=False, weights=None), printed


@torch.no_grad()
def our_text(loaded, sound, chunk_ms=None):
    features = loaded.extractor(sound)
    loaded.model.set_chunk_ms(chunk_ms)
    encoding = loaded.model(features[None], torch.tensor([len(features)]))
    if chunk_ms:  # sherpa-onnx drops an unfinished chunk.
        encoding = encoding._replace(lengths=torch.tensor([(len(features) - 14) // 16 * 4]))
    search = loaded.model.search(SearchContext.greedy(loaded.tokenizer))
    return search(encoding, [Weights()])[0][0].text


def feed(recognizer):
    streams = [recognizer.create_stream() for _ in SOUNDS]
    for stream, sound in zip(streams, SOUNDS, strict=True):
        stream.accept_waveform(RATE, sound)
    return streams


def assert_same_words(found, wanted):
    assert [text.split() for text in found] == [text.split() for text in wanted]
    assert min(map(len, wanted)) > 2


@pytest.mark.parametrize(
    ("causal", "factors"), [(False, [2]), pytest.param(True, [1, 4], marks=pytest.mark.long)]
)
def test_sherpa_onnx_hears_our_words_offline(tmp_path, causal, factors):
    loaded, _ = export(tmp_path, small_zipformer(causal, factors=factors))
    assert_suits_old_runtimes(tmp_path / "out", 3)
    theirs = sherpa_onnx.OfflineRecognizer.from_transducer(**transducer_files(tmp_path / "out"))
    streams = feed(theirs)
    theirs.decode_streams(streams)
    assert_same_words([x.result.text for x in streams], [our_text(loaded, x) for x in SOUNDS])


@pytest.mark.parametrize(
    ("joiner_dim", "factors"), [(0, [2]), pytest.param(8, [1, 4, 2], marks=pytest.mark.long)]
)
def test_sherpa_onnx_streams_to_our_words(tmp_path, joiner_dim, factors):
    model = small_zipformer(causal=True, joiner_dim=joiner_dim, factors=factors)
    loaded, printed = export(tmp_path, model, "--chunk-ms=160")
    files = transducer_files(tmp_path / "out")
    if joiner_dim:
        theirs = sherpa_onnx.OnlineRecognizer.from_transducer(**files)
    else:
        assert "OnlineRecognizer.from_zipformer2_ctc" in printed
        graph = str(tmp_path / "out/model.onnx")
        theirs = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(files["tokens"], graph)
    streams = feed(theirs)
    for stream in streams:
        stream.input_finished()
    while ready := list(filter(theirs.is_ready, streams)):
        theirs.decode_streams(ready)
    assert_same_words(map(theirs.get_result, streams), [our_text(loaded, x, 160) for x in SOUNDS])
