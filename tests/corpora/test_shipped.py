"""Corpora in the layouts that they ship in. The texts and the names are made up."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.errors import Refused
from asr_core.text import TextConfig
from tests.corpora.support import prepared, samples_of, spans

SOUND = 0.1 * np.sin(np.arange(16_000) / 3) * np.linspace(0.2, 1, 16_000)


def lay_out(root, files):
    """Each name that has no text is a recording of one second."""
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            kind = {".sph": "NIST", ".flac": "FLAC"}.get(path.suffix, "WAV")
            soundfile.write(path, SOUND, 16_000, format=kind)
        else:
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def read(path, split="train", **options):
    listing = read_corpus([path], TextConfig("keep"), ReadOptions(**options), split=split)
    utterances = list(listing)
    assert all(each.audio.is_file() for each in utterances)
    return utterances


def segment(name, start, text, *subsets):
    times = {"begin_time": start, "end_time": start + 0.25}
    return {"sid": name, "speaker": "N/A", **times, "text_tn": text, "subsets": subsets}


GIGASPEECH = {
    "dataset": "GigaSpeech",
    "audios": [
        {
            "path": "audio/podcast/P1/POD1.opus",
            "segments": [
                segment("POD1_S0", 0, "GO <COMMA> GO <PERIOD>", "{XL}", "{XS}"),
                segment("POD1_S1", 0.25, "STOP", "{XL}"),
                segment("POD1_S2", 0.5, "<MUSIC>", "{DEV}"),
                segment("POD1_S3", 0.75, "YES", "{DEV}"),
            ],
        },
        {"path": "audio/podcast/P1/POD2.opus"},
    ],
}
VOXPOPULI = "id\traw_text\tnormalized_text\tspeaker_id\tsplit\tgender\n"
STM = "Talk_2009 1 Talk_2009 0.25 0.75 <o,f0,male> "
# Each has its files, and the id, text, speaker and language of its train and then its dev split.
CORPORA = {
    "MLS": (
        {
            "mls_german/metainfo.txt": "SPEAKER | GENDER\n12 | F\n",
            "mls_german/train/transcripts.txt": "12_34_000000\tgeh los\n",
            "mls_german/train/audio/12/34/12_34_000000.flac": None,
            "mls_german/dev/transcripts.txt": "5_6_000001\thalt\n",
            "mls_german/dev/audio/5/6/5_6_000001.opus": None,
        },
        [("12_34_000000", "geh los", "12", "de")],
        [("5_6_000001", "halt", "5", "de")],
    ),
    "VoxPopuli": (
        {
            "transcribed_data/fr/asr_train.tsv": (
                f'{VOXPOPULI}2019-fr_1:2_0\t"Va.\tva\t9\ttrain\tmale\n'
            ),
            "transcribed_data/fr/asr_dev.tsv": f"{VOXPOPULI}2020-fr_1:2_0\tOui\t\tNone\tdev\t\n",
            "transcribed_data/fr/2019/2019-fr_1:2_0.ogg": None,
            "transcribed_data/fr/2020/2020-fr_1:2_0.ogg": None,
        },
        [("2019-fr_1:2_0", "va", "9", "fr")],
        [("2020-fr_1:2_0", "Oui", None, "fr")],
    ),
    "AISHELL": (
        {
            "data_aishell/transcript/aishell_transcript_v0.8.txt": (
                "BAC009S0002W0122 你 好  \uff21 \nBAC009S0724W0121 再 见\n"
            ),
            "data_aishell/wav/train/S0002/BAC009S0002W0122.wav": None,
            "data_aishell/wav/train/S0002/BAC009S0002W0123.wav": None,
            "data_aishell/wav/dev/S0724/BAC009S0724W0121.wav": None,
        },
        [("BAC009S0002W0122", "你好A", "S0002", "zh")],
        [("BAC009S0724W0121", "再见", "S0724", "zh")],
    ),
    "TED-LIUM": (
        {
            "data/stm/Talk_2009.stm": f"{STM}twice\n",
            "legacy/train/stm/Talk_2009.stm": f"{STM}<unk> they 're {{NOISE}} the(2) ones\n",
            "legacy/train/sph/Talk_2009.sph": None,
            "legacy/dev/stm/Talk_2009.stm": (
                f";; a comment\n{STM}ignore_time_segment_in_scoring\n{STM}{{ yes / yeah }} sir\n"
            ),
            "legacy/dev/sph/Talk_2009.sph": None,
            "legacy/test/stm/Talk_2009.stm": f"{STM}no\n",
        },
        [("Talk_2009-00000250", "they're the ones", "Talk_2009", None)],
        [("Talk_2009-00000250", "yes sir", "Talk_2009", None)],
    ),
    "GigaSpeech": (
        {"GigaSpeech.json": json.dumps(GIGASPEECH, indent=2), "audio/podcast/P1/POD1.opus": None},
        [("POD1_S0", "GO, GO.", None, "en"), ("POD1_S1", "STOP", None, "en")],
        [("POD1_S3", "YES", None, "en")],
    ),
    "FLEURS": (
        {
            "cmn_hans_cn/train.tsv": "".join(
                f'7\t{name}.wav\t"Go!\tgo\tg o |\t16000\tMALE\n' for name in (11, 12)
            ),
            "cmn_hans_cn/dev.tsv": '8\t13.wav\t"No" "no"\tno no\tn o |\t16000\tMALE\n',
            **dict.fromkeys(
                f"cmn_hans_cn/audio/{x}.wav" for x in ("train/11", "train/12", "dev/13")
            ),
        },
        [("11", "go", None, "zh"), ("12", "go", None, "zh")],
        [("13", "no no", None, "zh")],
    ),
    "Common Voice": (
        {
            **{
                f"cv-corpus-17.0/et/{split}.tsv": (
                    f"client_id\tpath\tsentence\tlocale\nc1\t{split}.mp3\tTere {split}\tet\n"
                )
                for split in ("train", "dev", "validated", "invalidated", "other")
            },
            **dict.fromkeys(f"cv-corpus-17.0/et/clips/{x}.mp3" for x in ("train", "dev")),
        },
        [("train", "Tere train", "c1", "et")],
        [("dev", "Tere dev", "c1", "et")],
    ),
    "an audiofolder with a list for each split": (
        {
            "train/metadata.csv": "file_name,transcription\na.wav,go\n",
            "validation/metadata.jsonl": '{"file_name": "a.wav", "transcription": "no"}\n',
            **dict.fromkeys(("train/a.wav", "validation/a.wav")),
        },
        [("a", "go", None, None)],
        [("a", "no", None, None)],
    ),
    "an audiofolder with one list": (
        {
            "metadata.csv": "file_name,text\ndata/train/test.wav,go\ndata/dev/b.wav,no\n",
            **dict.fromkeys(("data/train/test.wav", "data/dev/b.wav")),
        },
        [("test", "go", None, None)],
        [("b", "no", None, None)],
    ),
}
LJSPEECH = {
    "metadata.csv": 'LJ001-0001|"Go 2,|"Go two,\nLJ001-0002|Dr. No"|Doctor No"\n',
    **dict.fromkeys(("wavs/LJ001-0001.wav", "wavs/LJ001-0002.wav")),
}


@pytest.mark.parametrize("name", CORPORA)
def test_the_folder_of_a_corpus_gives_the_split_that_is_asked_for(tmp_path, name):
    files, train, dev = CORPORA[name]
    root = lay_out(tmp_path / "corpus", files)
    for split, expected in (("train", train), ("dev", dev)):
        assert [(x.id, x.text, x.speaker, x.language) for x in read(root, split)] == expected
    with pytest.raises(Refused, match="Name"):
        read(root, None)


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("MLS", "mls_german/dev", ["halt"]),
        ("MLS", "mls_*/dev/transcripts.txt", ["halt"]),
        ("AISHELL", "data_aishell/wav/dev", ["再见"]),
        ("TED-LIUM", "legacy/dev/stm", ["yes sir"]),
        ("GigaSpeech", "GigaSpeech.json/XS", ["GO, GO."]),
        ("FLEURS", "cmn_hans_cn/dev.tsv", ["no no"]),
    ],
)
def test_a_split_that_is_named_is_taken_for_any_purpose(tmp_path, name, path, expected):
    lay_out(tmp_path, CORPORA[name][0])
    assert [each.text for each in read(tmp_path / path)] == expected


def test_ljspeech_gives_its_spelt_out_text_unless_the_other_is_asked_for(tmp_path):
    lay_out(tmp_path, LJSPEECH)
    assert [each.text for each in read(tmp_path)] == ['"Go two,', 'Doctor No"']
    assert [each.text for each in read(tmp_path, text_column="text")] == ['"Go 2,', 'Dr. No"']
    for lines in ("a|Go|anna\nb|No|anna\n", "a|Go away|7\nb|No, stay|8\n"):
        (tmp_path / "metadata.csv").write_text(lines)
        with pytest.raises(Refused, match="speakers or labels"):
            read(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        'sep=|\nLJ001-0001|"Go, ""now"""\n',
        'LJ001-0001;x;"Go, ""now"""\r\n',
        'LJ001-0001,x,"Go, ""now""",\n',
        'Normalized text|ID\nGo, "now"|LJ001-0001\n',
    ],
)
def test_a_list_that_a_spreadsheet_has_saved_is_read_the_same(tmp_path, text):
    lay_out(tmp_path, LJSPEECH | {"metadata.csv": text})
    found = spans(prepared(tmp_path / "metadata.csv", TextConfig("keep")))
    assert found == [("LJ001-0001", 0, 1, 'Go, "now"')]


def test_segments_have_their_times(tmp_path):
    lay_out(tmp_path, CORPORA["GigaSpeech"][0] | CORPORA["TED-LIUM"][0])
    assert spans(prepared(tmp_path / "legacy/dev"))[0][1:3] == (0.25, 0.5)
    assert [(x.start, x.duration) for x in read(tmp_path / "GigaSpeech.json/dev")] == [(0.75, 0.25)]


@pytest.mark.parametrize(("channels", "sides"), [("12", [0, 1]), ("10", [1, 0]), ("BA", [1, 0])])
def test_an_stm_file_names_the_sides_of_a_call(tmp_path, channels, sides):
    lay_out(tmp_path, {"a.stm": "".join(f"a {x} s 0 1 hi\n" for x in channels), "a.sph": None})
    assert [each._place.side for each in read(tmp_path / "a.stm")] == sides


def test_audio_that_is_still_packed_is_named_and_is_found_once_it_is_unpacked(tmp_path):
    files = CORPORA["AISHELL"][0]
    lay_out(tmp_path, {k: x for k, x in files.items() if x} | {"data_aishell/wav/S2.tar.gz": ""})
    (tmp_path / "data_aishell/wav/train").mkdir()
    with pytest.raises(Refused, match=r"S2\.tar\.gz, unpack them"):
        prepared(tmp_path / "data_aishell/wav/train")
    lay_out(tmp_path, files)
    assert [x[0] for x in spans(prepared(tmp_path / "data_aishell/wav/train"))] == [
        "BAC009S0002W0122"
    ]


def packed(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("xl/workbook.xml", "")
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0001.flac"))
    return gzip.compress(file.getvalue())


@pytest.mark.parametrize(
    ("files", "named", "words"),
    [
        ({"a.xlsx": packed("zip")}, "a.xlsx", "a spreadsheet"),
        ({"a.tgz": packed("tar")}, "a.tgz", "a tar archive"),
        ({"a.tgz": packed("tar")}, "", "has archives"),
        ({"a.wav": None}, "a.wav", "a recording"),
        ({"a.wav": None, "a.txt": "go"}, "", "no list of their transcripts"),
        ({"a.arrow": b"\xff\xff\xff\xff\x10\0\0\0"}, "a.arrow", "to_parquet"),
        ({"train/a.arrow": "", "dataset_dict.json": ""}, "", "to_parquet"),
        ({"a.csv": "version https://git-lfs.github.com/spec/v1\n"}, "a.csv", "git lfs pull"),
        ({"a.json": "<!DOCTYPE html>\n"}, "a.json", "a web page"),
        ({"a.srt": "1\n00:00:01,000 --> 00:00:02,000\nGo\n"}, "a.srt", "asr align"),
        ({"1/2/1-2.trans.txt": "1-2-0000 GO\n"}, "", "recipes/librispeech"),
        ({"asr_en.tsv": "id_|session_id|vad\n"}, "asr_en.tsv", "get_asr_data"),
        ({"mine.csv": "path,text\n"}, "", r"may be \S+mine\.csv"),
        ({"train.csv": "", "train.json": ""}, "", "train.csv, train.json"),
        ({"text": "a GO\n"}, "", "has no wav.scp"),
        ({"notes.md": ""}, "", "neither a manifest nor recordings"),
        ({"a.stm": "a 1 s 0 1 go\na 1 s go\n"}, "a.stm", r"a\.stm:2 is no line of an STM"),
        ({"transcripts.txt": "1_2_3\tgo\n" * 2 + "go\n"}, "", r"txt:3 is no line of MLS"),
        ({"GigaSpeech.json": json.dumps(GIGASPEECH)[:-9]}, "", "is not whole JSON"),
        ({"GigaSpeech.json": "{}"}, "GigaSpeech.json/XXL", "no subset XXL"),
    ],
)
def test_what_is_not_understood_is_refused_as_what_it_seems_to_be(tmp_path, files, named, words):
    with pytest.raises(Refused, match=words):
        read(lay_out(tmp_path, files) / named)


def test_a_text_that_begins_like_a_signature_is_text(tmp_path):
    for encoding in ("utf-8", "utf-16-le"):
        lay_out(tmp_path, {"a.csv": "FORM,path,text\n,a.wav,go\n".encode(encoding), "a.wav": None})
        assert [each.text for each in read(tmp_path / "a.csv")] == ["go"]


def test_speechbrains_segments_count_samples_at_the_files_own_rate(tmp_path):
    bounds = [{"start": 4000, "stop": 6000}, {"start": 12_000}, {"start": 0, "stop": 0}]
    records = {
        f"u{n}": {"wav": {"file": "{data_root}/a.wav", **each}, "wrd": "go"}
        for n, each in enumerate(bounds)
    }
    table = "ID,duration,wav,start,stop,wrd\nu0,0.25,$data_root/a.wav,4000,6000,go\n"
    lay_out(tmp_path, {"a.json": json.dumps(records), "a.csv": table, "b.wav": None})
    with pytest.raises(Refused, match="No such file"):
        prepared(tmp_path / "a.json")
    soundfile.write(tmp_path / "a.wav", SOUND, 8000)
    expected = [("u0", 0.5, 0.25, "GO"), ("u1", 1.5, 0.5, "GO"), ("u2", 0, 2, "GO")]
    assert spans(prepared(tmp_path / "a.json")) == expected
    assert spans(prepared(tmp_path / "a.csv")) == expected[:1]


def test_cuts_of_normalised_loudness_have_lhotses_samples_also_in_unsharded_shar(tmp_path):
    lay_out(tmp_path, {"a.wav": None})
    soundfile.write(tmp_path / "silent.wav", 0 * SOUND, 16_000)
    cuts = [Recording.from_file(tmp_path / f"{name}.wav").to_cut() for name in ("a", "silent")]
    for cut in cuts:
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, 1.0, text="")]
    normalized = CutSet.from_cuts(cuts).normalize_loudness(-40).to_eager()
    normalized.to_file(tmp_path / "cuts.jsonl")
    expected = normalized[0].load_audio()[0]
    manifest = prepared(tmp_path / "cuts.jsonl")
    assert abs(expected).max() < 0.05 and np.allclose(samples_of(manifest), expected, atol=1e-6)
    assert not samples_of(manifest, 1).any()

    (tmp_path / "shar").mkdir()
    normalized.subset(first=1).to_shar(tmp_path / "shar", {"recording": "flac"}, shard_size=None)
    assert np.allclose(samples_of(prepared(tmp_path / "shar")), expected, atol=1e-4)
