import json
import os
import unicodedata
from dataclasses import replace

import lhotse
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from asr_core.corpora import split_dev
from asr_core.data import DataConfig, Listing, Utterance, prepare_set
from asr_core.errors import Refused
from asr_core.tokenizer import TextConfig, TokenizerConfig
from tests.corpora.support import features, prepared
from tests.speech import SPEECH, needs_speech
from tests.support import load_recipe

FORMATS = ["kaldi", "cuts.jsonl", "nemo.json", "fairseq.tsv", "table.csv", "voice.tsv"]


def as_cuts(utterances):
    recordings = [lhotse.Recording.from_file(u.audio, u.id) for u in utterances]
    supervisions = [
        lhotse.SupervisionSegment(u.id, u.id, 0, r.duration, text=u.text, speaker=u.speaker)
        for u, r in zip(utterances, recordings, strict=True)
    ]
    return lhotse.CutSet.from_manifests(
        lhotse.RecordingSet.from_items(recordings), lhotse.SupervisionSet.from_items(supervisions)
    )


def write_formats(folder, utterances, save=str.encode):
    """The same utterances in every format, with relative paths and rounded durations."""
    rows = [(u, os.path.relpath(u.audio, folder), soundfile.info(u.audio)) for u in utterances]
    nemo = [
        {"audio_filepath": p, "duration": round(i.duration, 1), "text": u.text} for u, p, i in rows
    ]
    files = {
        "kaldi/wav.scp": [f"r-{u.id} {path}" for u, path, _ in reversed(rows)],
        "kaldi/segments": [f"{u.id} r-{u.id} 0 {i.duration + 0.01:.2f}" for u, _, i in rows],
        "kaldi/text": [f"{u.id} {u.text}" for u in utterances],
        "kaldi/utt2spk": [f"{u.id} {u.speaker}" for u in utterances],
        "cuts.jsonl": [
            json.dumps(cut.to_dict(), ensure_ascii=False) for cut in as_cuts(utterances)
        ],
        "nemo.json": [json.dumps(each, ensure_ascii=False) for each in nemo],
        "fairseq.tsv": [".", *(f"{path}\t{info.frames}" for _, path, info in rows)],
        "fairseq.wrd": [u.text for u in utterances],
        "table.csv": ["path,text", *(f"{path},{u.text}" for u, path, _ in rows)],
        "voice.tsv": [
            "client_id\tpath\tsentence",
            *(f"{u.speaker}\t{p}\t{u.text}" for u, p, _ in rows),
        ],
    }
    (folder / "kaldi").mkdir(parents=True)
    for name, lines in files.items():
        (folder / name).write_bytes(save("".join(line + "\n" for line in lines)))
    return folder


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "my clips é").mkdir()
    texts = ["ÉTÉ ПРИВЕТ", "", '你好 "X" Y']
    random = np.random.default_rng(0)
    utterances = [
        Utterance(f"u{n}", tmp_path / f"my clips é/u{n}.wav", t, "s") for n, t in enumerate(texts)
    ]
    for number, each in enumerate(utterances):
        soundfile.write(each.audio, random.normal(0, 0.1, 17_000 + 3_333 * number), 16_000)
    return utterances


@needs_speech
def test_an4_is_the_same_in_every_format(tmp_path):
    an4 = load_recipe("an4")
    config = an4.DataConfig(str(SPEECH / "an4"), str(tmp_path), train=["test"], dev=["test"])
    expected = an4.training_data(config, TextConfig(), TokenizerConfig("char")).train
    rows = range(len(expected))
    utterances = [
        Utterance(expected.id(n), expected.audio_path(n), expected.text(n), "s") for n in rows
    ]
    write_formats(tmp_path, utterances)
    for name in FORMATS:
        manifest = prepared(tmp_path / name)
        assert len(manifest) == 130 and manifest.fingerprint == expected.fingerprint, name
        assert np.array_equal(features(manifest, 50), features(expected, 50))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: (text + "\n\n").encode(),
        lambda text: unicodedata.normalize("NFD", text).encode(),
    ],
)
def test_every_format_is_read_alike_however_it_was_saved(tmp_path, clips, save, monkeypatch):
    expected = prepare_set(DataConfig(prepared_dir=str(tmp_path)), "test", clips)
    write_formats(tmp_path, clips, save)
    monkeypatch.chdir("/")
    for name in FORMATS:
        assert prepared(tmp_path / name).fingerprint == expected.fingerprint, name


def test_a_fairseq_manifest_is_read_after_a_spreadsheet_has_saved_it(tmp_path, clips):
    path = write_formats(tmp_path, clips) / "fairseq.tsv"
    expected = prepared(path).fingerprint
    root, *rows = (line.split("\t") for line in path.read_text().splitlines())
    rows = [f'"{name}"\t"{int(samples):.2E}"' for name, samples in rows]
    path.write_text("\n".join([f'"{root[0]}"\t', *rows]))
    assert prepared(path).fingerprint == expected


def test_segments_and_channels_give_just_their_samples(tmp_path):
    audio = np.random.default_rng(0).normal(0, 0.1, (48_000, 2)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", audio, 16_000, "FLOAT")
    (tmp_path / "wav.scp").write_text("r a.wav\n")
    (tmp_path / "segments").write_text(
        "a r 0.5 1.25\nb r 2 -1 1\nc r 2.5 3.2\nd r 2.5 9\ne x 0 1\n"
    )
    (tmp_path / "text").write_text("a A\nb B\nc\nd A B\ne A\nf B\n")
    manifest = prepared(tmp_path / "wav.scp")
    expected = [audio[8000:20_000].mean(1), audio[32_000:, 1], audio[40_000:].mean(1)]
    for row, samples in enumerate(expected):
        assert np.allclose(features(manifest, row, kind="waveform")[:, 0], samples)
    reasons = dict(manifest.left_out())
    assert (
        "ends at 3.00 s" in reasons["d"]
        and "no audio" in reasons["e"]
        and "segments" in reasons["f"]
    )
    assert manifest.unreadable["d"]["text"] == "A B"  # so its words count as errors


def test_a_command_runs_only_when_allowed_and_only_once(tmp_path, clips):
    (tmp_path / "text").write_text("a A\nb B\n")
    (tmp_path / "wav.scp").write_text(f"a echo >> ran; cat '{clips[0].audio}' |\nb cat no.wav |\n")
    with pytest.raises(Refused, match=r"(?s)wav.scp:1 .*data.allow_commands=true"):
        prepared(tmp_path / "wav.scp")
    assert not (tmp_path / "ran").exists()
    manifest = prepared(tmp_path / "wav.scp", allow_commands=True)
    assert len(features(manifest)) == 106 and "no.wav" in dict(manifest.left_out())["b"]
    clips[1].audio.rename(tmp_path / "no.wav")
    assert len(prepared(tmp_path / "wav.scp", allow_commands=True)) == 2
    assert (tmp_path / "ran").read_text() == "\n"


@pytest.mark.parametrize("writer", [lhotse.LilcomChunkyWriter, lhotse.NumpyFilesWriter])
def test_stored_features_stand_in_for_audio_that_is_not_there(tmp_path, clips, writer):
    cuts = as_cuts(clips).compute_and_store_features(
        lhotse.Fbank(), tmp_path / "feats", storage_type=writer
    )
    cuts.to_file(tmp_path / "both.jsonl.gz")
    cuts.drop_recordings().to_file(tmp_path / "bare.jsonl.gz")
    expected = features(prepared(tmp_path / "both.jsonl.gz"), 2, normalize="utterance")
    bare = prepared(tmp_path / "bare.jsonl.gz")
    assert np.allclose(features(bare, 2, normalize="utterance"), expected, atol=0.05)
    assert len(features(bare, 2, speed=2.0)) == len(expected) // 2
    assert "of 80 bins" in features(bare, num_bins=40).reason


def test_augmented_copies_among_cuts_are_left_out(tmp_path, clips):
    cuts = as_cuts(clips)
    (cuts.resample(8000) + cuts.perturb_speed(0.9)).to_file(tmp_path / "cuts.jsonl")
    manifest = prepared(tmp_path / "cuts.jsonl")
    assert len(manifest) == 3 and not manifest.unreadable
    assert [reason for _, reason in manifest.left_out()] == ["it is an augmented copy (Speed)"] * 3


@pytest.mark.parametrize(
    ("name", "edited", "old", "new", "message"),
    [
        ("kaldi", "kaldi/text", "u1 \n", "", r"segments:2: u1 has no line in"),
        ("kaldi", "kaldi/segments", "u1 0", "u1", r"segments:2 must hold"),
        ("nemo.json", "nemo.json", ', "text": ""', "", r"nemo.json:2 has no transcript"),
        ("nemo.json", "nemo.json", '""}', '""', r"nemo.json:2 is not JSON"),
        ("nemo.json", "nemo.json", '""}', r'"\u0000"}', r"nemo.json:2: .* NUL"),
        ("fairseq.tsv", "fairseq.tsv", "\t", ",", r"fairseq.tsv:2 must hold a file, a tab"),
        ("cuts.jsonl", "cuts.jsonl", '"text": "", ', "", r"cuts.jsonl:2 has no transcript"),
        ("cuts.jsonl", "cuts.jsonl", '"sources"', '"x"', r"cuts.jsonl:1 is not a whole lhotse cut"),
        ("fairseq.tsv", "fairseq.wrd", "\n\n", "\n", r"fairseq.wrd:3: fairseq.tsv lists 3 files"),
    ],
)
def test_a_missing_transcript_or_a_broken_line_is_refused(
    tmp_path, clips, name, edited, old, new, message
):
    path = write_formats(tmp_path, clips) / edited
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(Refused, match=message):
        prepared(tmp_path / name)


def test_an_utterance_past_the_limit_is_refused_from_its_header(tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(601 * 1000), 1000)
    (tmp_path / "list.csv").write_text("path,text\nlong.flac,A")
    with pytest.raises(Refused, match=r"long in the test set lasts 601 s.*600 s"):
        prepared(tmp_path / "list.csv")


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30).filter(lambda x: sum(x) > 1),
    st.booleans(),
)
def test_a_dev_set_is_split_off_by_speaker_where_that_leaves_enough(sizes, has_speakers):
    whole = [
        Utterance(f"{s}-{n}", None, "", str(s)) for s, size in enumerate(sizes) for n in range(size)
    ]
    whole = whole if has_speakers else [replace(each, speaker=None) for each in whole]
    train, dev = map(list, split_dev(Listing("", lambda: whole), 0.1))
    assert train and dev and sorted(x.id for x in train + dev) == sorted(x.id for x in whole)
    assert len(whole) / 20 - 1 <= len(dev) <= len(whole) / 2
    if has_speakers and len(sizes) >= 10 and max(sizes) <= len(whole) / 3:
        assert not {x.speaker for x in train} & {x.speaker for x in dev}
    assert set(split_dev(Listing("", lambda: reversed(whole)), 0.1)[1]) == set(dev)
