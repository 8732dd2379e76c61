"""Small Parakeet models that have learnt the beeps: their searches, times and exports."""

import numpy as np
import pytest
import sherpa_onnx
import soundfile
import transformers

from asr_core.decoding.candidates import Candidate
from asr_core.inference import Recognizer
from tests.inference.beeping import RATE, melodies, record, say, write_melodies
from tests.models.small_encoders import fine_tune, their_input, write_parakeet
from tests.support import asr
from tests.trainer.direct import DirectRun

TEXTS = [text.lower() for text in melodies(3)]
SOUNDS = [say(text.upper()).astype(np.float32) for text in TEXTS]


def learn(folder, head, steps):
    """Dropout, masks or a lower rate would make its success depend on how the CPU rounds."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "subsampling_conv_channels": 16}
    model = write_parakeet(folder / "model", head, decoder_size=32, **sizes, initializer_range=0.2)
    options = {"train__max_steps": steps, "train__max_epochs": "null", "optim__lr": 0.015}
    options |= {"data__spec_augment__probability": 0}
    options |= {"train__validate_every_epochs": "null", "memory__preflight": False}
    options |= {"model__freeze_feature_extractor": False}
    corpus = write_melodies(folder, utterances=120)
    return fine_tune(folder, corpus, "parakeet", model, DirectRun, **options).here()


def dev_wer(run, method):
    search = {"decode__method": method, "decode__lm": "train", "decode__lexicon": "lm"}
    search |= {"decode__beam": 4, "decode__lm_weight": 0.3, "decode__word_bonus": 0}
    return run.here("decode.py", **search).result(method)["wer"]


def assert_aligns(recognizer, folder):
    spans = record(folder / "long.wav", [text.upper() for text in TEXTS])
    lines = recognizer.align(folder / "long.wav", TEXTS)
    assert np.array([line[:2] for line in lines]) == pytest.approx(spans, abs=0.6)


@pytest.mark.usefixtures("onnx_registry")
def test_ctc_learns_and_serves_a_language_model_alignment_and_sherpa_onnx(tmp_path):
    run = learn(tmp_path, "CTC", 150)
    assert dev_wer(run, "prefix_beam") == 0
    assert_aligns(Recognizer(run.exp_dir), tmp_path)
    boosted = Recognizer(run.exp_dir, hotwords=["Dore"], hotword_weight=8)
    assert "dore" in boosted.transcribe(say("DO RE MI"), RATE).split()
    printed = asr("export", run.exp_dir, tmp_path / "out", "--format=onnx")
    assert "from_nemo_ctc(sample_rate=16000, feature_dim=80)" in printed
    paths = (str(tmp_path / "out" / name) for name in ("model.onnx", "tokens.txt"))
    theirs = sherpa_onnx.OfflineRecognizer.from_nemo_ctc(*paths)
    streams = [theirs.create_stream() for _ in SOUNDS]
    for stream, sound in zip(streams, SOUNDS, strict=True):
        stream.accept_waveform(RATE, sound)
    theirs.decode_streams(streams)
    assert [" ".join(each.result.text.split()) for each in streams] == TEXTS


def test_tdt_learns_and_serves_a_language_model_times_alignment_and_transformers(tmp_path):
    run = learn(tmp_path, "TDT", 250)
    assert dev_wer(run, "modified_beam") == 0
    asr("export", run.exp_dir, tmp_path / "out")
    theirs = transformers.AutoModelForTDT.from_pretrained(tmp_path / "out")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    recognizer = Recognizer(run.exp_dir)
    for text, sound in zip(TEXTS, SOUNDS, strict=True):
        output = theirs.generate(**their_input(tmp_path / "out", sound), max_new_tokens=99)
        assert processor.batch_decode(output.sequences) == [text]
        words = recognizer.recognize(sound, RATE).words
        assert [word.text for word in words] == text.split()
        assert [x.start for x in words] == pytest.approx(np.arange(len(words)) / 2 + 0.2, abs=0.3)
    assert_aligns(recognizer, tmp_path)
    (tmp_path / "table.csv").write_text(f"id,path,text\nright,0.wav,{TEXTS[0]}\nwrong,0.wav,do do")
    soundfile.write(tmp_path / "0.wav", SOUNDS[0], RATE)
    wrong, right = recognizer.audit(tmp_path / "table.csv")
    assert (right.id, right.misfit, wrong.heard) == ("right", 0, TEXTS[0]) and wrong.misfit > 1
    # The published model may give no text for a window, whose parts are then decoded.
    decode = recognizer._transcriber.decode_best
    skips = [[Candidate("", 0.0)]]
    recognizer._transcriber.decode_best = lambda output: skips.pop() if skips else decode(output)
    assert recognizer.transcribe(np.concatenate(SOUNDS), RATE) and not skips
