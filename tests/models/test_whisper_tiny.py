"""The published openai/whisper-tiny, which these tests download, on real speech."""

from dataclasses import replace

import numpy as np
import soundfile
import torch
import transformers

from asr_core.inference import Recognizer
from asr_core.models import SearchContext
from asr_core.models.loading import find_model
from asr_core.scoring.alignment import count_errors
from asr_core.scoring.rates import WER
from asr_core.text import TextConfig
from asr_core.tokenizer import FIRST_PIECE
from tests.speech import SPEECH, needs_speech
from tests.support import asr

NAME = "openai/whisper-tiny"
RATE = 16_000
BARE = TextConfig(punctuation="remove")


def read_clips(count):
    """Return the shortest clips of LibriSpeech, each with its text."""
    clips = []
    for listing in (SPEECH / "LibriSpeech").glob("*/*/*/*.trans.txt"):
        for name, text in (line.split(" ", 1) for line in listing.read_text().splitlines()):
            clips.append((listing.with_name(f"{name}.flac"), text))
    clips.sort(key=lambda clip: (clip[0].stat().st_size, clip[0].name))
    return [(soundfile.read(path, dtype="float32")[0], text) for path, text in clips[:count]]


@needs_speech
@torch.no_grad()
def test_it_gives_the_tokens_of_transformers_and_so_does_faster_whisper(tmp_path):
    from faster_whisper import WhisperModel

    clips = [samples for samples, _ in read_clips(2)]
    loaded = find_model(NAME).load(trust_code=False, weights=None)
    rows = [loaded.extractor(clip) for clip in clips]
    features = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    context = SearchContext.greedy(loaded.tokenizer, replace(loaded.text, language="en"))
    output = loaded.model(features, torch.tensor([len(row) for row in rows]))
    found = [best for (best,) in loaded.model.search(context)(output, [])]
    extractor = transformers.WhisperFeatureExtractor()
    for clip, best in zip(clips, found, strict=True):
        padded = extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        expected = loaded.model.whisper.generate(padded, language="en", task="transcribe")[0]
        assert [token - FIRST_PIECE for token in best.tokens] == expected.tolist() != []
    asr("export", NAME, tmp_path, "--format", "faster-whisper")
    assert "an export for faster-whisper" in asr("transcribe", tmp_path, "a.wav", expect=2)
    stock = WhisperModel(str(tmp_path), device="cpu", cpu_threads=1, local_files_only=True)
    segments, _ = stock.transcribe(clips[0], language="en", beam_size=1)
    assert BARE.normalize(" ".join(x.text for x in segments)) == BARE.normalize(found[0].text)


@needs_speech
def test_a_long_recording_keeps_its_words_and_their_times_and_noise_has_none():
    clips = read_clips(6)[3:]  # The shortest have numbers, which Whisper writes in digits.
    hiss = np.random.RandomState(0).normal(0, 0.003, 14 * RATE).astype(np.float32)
    recording = np.concatenate([part for samples, _ in clips for part in (samples, hiss)][:-1])
    starts = np.cumsum([0, *(len(samples) + len(hiss) for samples, _ in clips)]) / RATE
    reference = " ".join(text for _, text in clips)
    assert len(recording) > 30 * RATE
    for seconds in (None, 3600):
        recognizer = Recognizer(NAME, window_seconds=seconds)
        transcript = recognizer.recognize(recording, RATE)
        errors = count_errors(reference, BARE.normalize(transcript.text), WER)
        assert errors <= 0.25 * len(reference.split()), transcript.text
        clip_of = np.searchsorted(starts - 0.5, [word.start for word in transcript.words]) - 1
        assert set(clip_of) == {0, 1, 2}
        for word, clip in zip(transcript.words, clip_of, strict=True):
            assert word.start < starts[clip] + len(clips[clip][0]) / RATE, word
    click = np.zeros(3 * RATE, np.float32)
    click[RATE] = 0.01
    for sound in (hiss, 30 * hiss, 0 * hiss, click):
        assert recognizer.transcribe(sound, RATE) == ""


@needs_speech
def test_a_hotword_changes_a_spelling():
    (path,) = (SPEECH / "an4/wav").glob("*/fash/an251-fash-b.flac")
    assert Recognizer(NAME, language="en", method="beam").transcribe(path) == "Yes."
    boosted = Recognizer(NAME, language="en", hotwords=["Yess"], hotword_weight=4)
    assert "Yess" in boosted.transcribe(path)
