"""Manifests that lhotse itself has written. Each supervision is trained on once, with its audio."""

import tarfile

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

from asr_core.errors import Refused
from tests.corpora.support import features, prepared, samples_of, spans

RATE = 16_000
CALL = np.random.default_rng(0).integers(-3000, 3000, (3, 4 * RATE)).astype(np.float32) / 32768
# id, start, seconds, channel
SEGMENTS = [("a1", 0.0, 1.4, 0), ("b1", 0.0, 1.4, 1), ("a2", 1.5, 1.0, 0), ("b2", 2.75, 1.25, 1)]


def supervisions(segments=SEGMENTS):
    return SupervisionSet.from_segments(
        SupervisionSegment(name, "call", *rest, text=name.upper()) for name, *rest in segments
    )


def recording(folder, *, in_files=False):
    if not in_files:
        soundfile.write(folder / "call.wav", CALL.T, RATE)
        return Recording.from_file(folder / "call.wav")
    for number, channel in enumerate(CALL):
        soundfile.write(folder / f"{number}.flac", channel, RATE)
    sources = [lhotse.AudioSource("file", [n], str(folder / f"{n}.flac")) for n in range(3)]
    return Recording("call", sources, RATE, 4 * RATE, 4.0)


def cuts(folder, segments=SEGMENTS, **options):
    recordings = RecordingSet.from_recordings([recording(folder, **options)])
    return CutSet.from_manifests(recordings, supervisions(segments))


def assert_each_once(manifest, segments=SEGMENTS):
    rows = {manifest.text(row): row for row in range(len(manifest))}
    assert len(manifest) == len(segments) and not manifest.unreadable
    for name, start, seconds, channel in segments:
        expected = np.atleast_2d(CALL[channel]).mean(axis=0)[round(start * RATE) :]
        found = samples_of(manifest, rows[name.upper()])
        assert np.allclose(found, expected[: round(seconds * RATE)], atol=1e-6), name


def saved(some, path):
    some.to_file(path)
    return prepared(path)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "yaml.gz"])
def test_each_side_of_a_call_has_its_channel_in_every_serialisation(tmp_path, suffix):
    manifest = saved(cuts(tmp_path), tmp_path / f"cuts.{suffix}")
    assert_each_once(manifest)
    shouting = (tmp_path / f"cuts.{suffix}").rename(tmp_path / f"CUTS.{suffix.upper()}")
    assert prepared(shouting).fingerprint == manifest.fingerprint
    assert spans(manifest)[:2] == [("a1", 0, 1.4, "A1"), ("b1", 0, 1.4, "B1")]
    assert [manifest.cut(row).channel for row in (0, 1)] == [0, 1]


def mono_cuts(whole):
    return whole.trim_to_supervisions(keep_overlapping=False).to_eager()


CHANGES = {
    "windows": lambda whole: whole.cut_into_windows(0.9),
    "overlapping windows": lambda whole: whole.cut_into_windows(2.0, hop=0.5),
    "trimmed with overlaps": lambda whole: whole.trim_to_supervisions(keep_all_channels=True),
    "a cut for each channel": lambda whole: CutSet(whole[0].to_mono()),
    "padded": lambda whole: mono_cuts(whole).pad(duration=3.0, direction="both"),
    "appended": lambda whole: CutSet([lhotse.cut.append_cuts(mono_cuts(whole))]),
    "appended, in windows": lambda whole: CHANGES["appended"](whole).cut_into_windows(1.1),
    "mixed": lambda whole: CutSet([lhotse.cut.mix_cuts(mono_cuts(whole))]),
    "clean and noisy": lambda whole: (
        mono_cuts(whole)
        + mono_cuts(whole).mix(CutSet([whole[0].recording.to_cut().with_channels(2)]), snr=10)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_type_of_cut_gives_each_supervision_once(tmp_path, change, caplog):
    assert_each_once(saved(CHANGES[change](cuts(tmp_path)), tmp_path / "cuts.jsonl"))
    assert ("from its own track alone" in caplog.text) == (change in ("mixed", "clean and noisy"))


@pytest.mark.parametrize("in_files", [False, True])
def test_a_supervision_of_several_channels_gets_just_those(tmp_path, in_files):
    segments = [("some", 0.5, 1.0, [0, 2]), ("all", 2.0, 1.0, [0, 1, 2]), ("one", 3.0, 1.0, 1)]
    assert_each_once(
        saved(cuts(tmp_path, segments, in_files=in_files), tmp_path / "cuts.jsonl"), segments
    )


@pytest.mark.parametrize(("of_the_cut", "of_the_supervision"), [(1, 0), (0, 1), (1, 7)])
def test_a_channel_that_was_left_at_its_default_gives_way(tmp_path, of_the_cut, of_the_supervision):
    segments = list(supervisions([("b1", 0.0, 1.4, of_the_supervision)]))
    cut = lhotse.MonoCut("cut", 0, 1.4, of_the_cut, segments, recording=recording(tmp_path))
    assert_each_once(saved(CutSet([cut]), tmp_path / "cuts.jsonl"), SEGMENTS[1:2])


@pytest.mark.parametrize("named", ["recordings", "supervisions"])
def test_recordings_and_supervisions_need_no_cuts(tmp_path, named):
    RecordingSet.from_recordings([recording(tmp_path)]).to_file(tmp_path / "x_recordings.jsonl.gz")
    with pytest.raises(Refused, match="Put the supervisions beside it"):
        prepared(tmp_path / "x_recordings.jsonl.gz")
    supervisions().to_file(tmp_path / "x_supervisions.jsonl.gz")
    assert_each_once(prepared(tmp_path / f"x_{named}.jsonl.gz"))


def shar(folder, some, shard_size=2, **fields):
    (folder / "shar").mkdir()
    some.to_shar(
        folder / "shar", fields or {"recording": "flac"}, shard_size, warn_unused_fields=False
    )
    return folder / "shar"


@pytest.mark.parametrize("kind", ["flac", "wav"])
def test_shar_is_read_in_place_as_a_folder_or_by_the_shard(tmp_path, kind, monkeypatch):
    folder = shar(tmp_path, mono_cuts(cuts(tmp_path)), recording=kind)
    (tmp_path / "call.wav").unlink()
    opened = []
    open_tar = tarfile.open
    monkeypatch.setattr(tarfile, "open", lambda *x, **k: opened.append(x[0]) or open_tar(*x, **k))
    manifest = prepared(folder)
    assert_each_once(manifest)
    assert max(map(opened.count, opened)) <= 2  # to find the base of the paths, and to read
    assert manifest.audio_path(3) == folder / "recording.000001.tar"
    assert_each_once(prepared(folder / "cuts.000000.jsonl.gz"), SEGMENTS[:2])


def test_shar_with_several_channels_and_supervisions(tmp_path):
    assert_each_once(prepared(shar(tmp_path, cuts(tmp_path))))


def test_shar_of_windows_has_only_what_some_window_holds_whole(tmp_path):
    manifest = prepared(shar(tmp_path, cuts(tmp_path).cut_into_windows(1.5, hop=0.5).to_eager()))
    assert sorted(manifest.texts()) == ["A1", "A2", "B1", "B2"] and not manifest.unreadable
    (other := tmp_path / "other").mkdir()
    manifest = prepared(shar(other, cuts(other).cut_into_windows(2.0).to_eager()))
    assert list(manifest.unreadable) == ["a2"] and "only a part" in str(manifest.unreadable)


@pytest.mark.parametrize("kind", ["lilcom", "numpy"])
def test_shar_of_features(tmp_path, kind):
    some = mono_cuts(cuts(tmp_path)).compute_and_store_features(lhotse.Fbank(), tmp_path / "feats")
    manifest = prepared(shar(tmp_path, some.drop_recordings(), features=kind))
    assert np.allclose(features(manifest, 3), some[3].load_features(), atol=0.05)


def test_a_shard_that_is_missing_or_cut_short_is_counted_and_taken_once_it_is_back(
    tmp_path, caplog
):
    folder = shar(tmp_path, mono_cuts(cuts(tmp_path)), shard_size=1)
    missing, short = (folder / f"recording.00000{n}.tar" for n in (1, 2))
    contents = {path: path.read_bytes() for path in (missing, short)}
    missing.unlink()
    short.write_bytes(contents[short][:9000])
    reasons = dict(prepared(folder).left_out())
    assert len(reasons) == 2 and "000001.tar: No such file" in str(reasons)
    assert "missing audio: 1" in caplog.text and "000002.tar:512: " in str(reasons)
    for path, content in contents.items():
        path.write_bytes(content)
    assert_each_once(prepared(folder))
