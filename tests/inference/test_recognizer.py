import os
import shutil
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from scipy.signal import resample_poly

from asr_core.errors import Refused
from asr_core.inference import Recognizer
from asr_core.models.source import _RELEASED_SOURCES
from asr_core.storage import files
from tests.speech import audio_of
from tests.support import ENVIRONMENT, FIXTURES, RECIPE, ROOT, Run, asr
from tests.warm import run_warm


@pytest.fixture(scope="module")
def speech(beeps):
    return soundfile.read(audio_of(beeps, "2-1-0004"), dtype="float32")[0]


def test_an_average_alone_gives_the_words_that_decoding_gave(tmp_path, trained, beeps):
    run = trained.copy(tmp_path).here("decode.py", decode__average=2)
    expected = run.hypotheses("greedy")
    model = shutil.move(run.exp_dir / "averages/last-2", tmp_path / "model")
    shutil.rmtree(run.exp_dir)
    shutil.rmtree(tmp_path / "data")
    audio = [audio_of(beeps, name) for name in expected]
    printed = asr("transcribe", model, audio[0], tmp_path / "lost.wav", *audio[1:], expect=2)
    assert dict(x.split("\t") for x in printed.splitlines() if "\t" in x) == expected
    assert all(expected.values()) and "lost.wav: No such file" in printed


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 48_000), ("mp3", 44_100), ("ogg", 22_050)])
def test_any_rate_and_speech_in_either_channel_give_the_same_words(
    tmp_path, trained, speech, suffix, rate
):
    recognizer = Recognizer(trained.exp_dir)
    right = resample_poly(speech, rate, 16_000)
    soundfile.write(tmp_path / f"a é.{suffix}", np.stack([0 * right, right], 1), rate)
    expected = recognizer.transcribe(speech, 16_000)
    assert recognizer.transcribe(tmp_path / f"a é.{suffix}") == expected != ""
    assert recognizer.transcribe((speech * 32768).astype(np.int16), 16_000) == expected


def test_a_long_file_is_cut_in_its_pauses_and_never_held_whole(tmp_path, trained, speech):
    pause = np.random.default_rng(0).normal(0, 0.015, 8000).astype(np.float32)
    sentence = np.concatenate([speech, pause])
    recognizer = Recognizer(trained.exp_dir, window_seconds=4)
    recognizer._scorer.runner.batch_seconds = 8
    soundfile.write(tmp_path / "long.wav", np.tile(sentence, 80), 16_000)
    recognizer.recognize(speech, 16_000)  # What a first call imports is not counted.
    tracemalloc.start()
    segments = list(recognizer.segments(tmp_path / "long.wav"))
    peak = tracemalloc.get_traced_memory()[1]
    transcript = recognizer.recognize(tmp_path / "long.wav")
    peak_reading_ahead = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * sentence.nbytes / 3 and peak_reading_ahead < 80 * sentence.nbytes * 2 / 3
    assert transcript.text == " ".join(segment.text for segment in segments if segment.text)
    assert segments[-1].end == 216
    assert all(each.text and each.end % 2.7 > 2.2 for each in segments[:-1])


def test_a_window_that_does_not_fit_is_cut_again(trained, speech):
    recognizer = Recognizer(trained.exp_dir)
    recognizer._model.register_forward_pre_hook(
        lambda _, x: [None, torch.empty(1 << 60 if x[1] > 400 else 0, dtype=torch.uint8)][0]
    )
    segments = list(recognizer.segments(np.tile(speech, 5), 16_000))
    assert segments[-1].end == 11 and all(x.end - x.start <= 4.01 for x in segments)


def test_odd_audio_gives_no_words_or_a_clear_refusal(trained, speech):
    recognizer = Recognizer(trained.exp_dir, method="attention_rescoring")
    assert [recognizer.transcribe(x, 8000) for x in ([], [0.1, 0.2], np.zeros(9000))] == [""] * 3
    for audio, rate in ((speech, None), (speech[None], 16_000), (speech * np.nan, 16_000)):
        with pytest.raises(Refused, match="amples"):
            recognizer.transcribe(audio, rate)


def test_an_edited_recipe_travels_with_its_model_and_runs_only_on_trust(tmp_path, corpus):
    fork = shutil.copytree(RECIPE, tmp_path / "fork")
    marker = tmp_path / "ran"
    (fork / "gain.py").write_text(f"open({str(marker)!r}, 'w').close()\nFAVOURITE = 5\n")
    source = (fork / "model.py").read_text().replace("import torch\n", "import gain, torch\n")
    source = source.replace(
        "        log_probs = l", "        logits[..., gain.FAVOURITE] += 30\n        log_probs = l"
    )
    (fork / "model.py").write_text(source)
    run = Run(tmp_path, corpus, train__max_steps=1).here(recipe=fork).here("decode.py", recipe=fork)
    shutil.rmtree(fork)
    marker.unlink()
    arguments = ["transcribe", run.checkpoint(), audio_of(corpus, "2-1-0004")]
    assert "--trust-code" in asr(*arguments, expect=2) and not marker.exists()
    command = ["-m", "asr_core.cli", *map(str, arguments), "--trust-code"]
    printed = run_warm(*command, cwd=tmp_path, env=os.environ | ENVIRONMENT)
    assert printed.returncode == 0 and marker.exists(), printed.stdout
    assert printed.stdout.split() == ["2-1-0004", run.hypotheses("greedy")["2-1-0004"]]


def test_the_models_of_every_release_need_no_trust(speech):
    for release in ("0.1.0", "0.9.0"):
        stored = FIXTURES / f"recipes-{release}/an4/step-00000004"
        assert list(Recognizer(stored).segments(speech, 16_000))
    # When a recipe's model.py changes, add its new checksum, and keep those that were released.
    assert set(map(files.sha256, ROOT.glob("recipes/*/model.py"))) <= _RELEASED_SOURCES


def test_a_window_is_20_seconds_by_default_and_a_search_of_whispers_is_refused(trained):
    assert Recognizer(trained.exp_dir)._scorer.runner.window_seconds == 20
    with pytest.raises(Refused, match="use prefix_beam"):
        Recognizer(trained.exp_dir, method="beam")
