"""`asr score` reads what `asr transcribe` writes, and the manifests that training reads."""

import json
import os
from pathlib import Path

import pytest

from asr_core.inference.transcript import FORMATS, Transcript
from asr_core.inference.words import Word
from tests.scoring.support import counts, refusal, score, score_paths, write
from tests.support import asr

REFERENCES = {"monday call": "HELLO BIG WORLD", "b": "GOOD DAY", "quiet": "NO"}
HYPOTHESES = {"monday call": "HELLO WORD", "b": "GOOD DAY SIR", "quiet": ""}
COUNTS = [6, 1, 2, 1]
PLAIN_HYPOTHESES = "monday_call\tHELLO WORD\nb\tGOOD DAY SIR\nquiet\t\n"


def transcribed(kind, name, text):
    """Return what `asr transcribe` writes for a recording in which it has heard this text."""
    words = [Word(word, n + 0.1, n + 0.9, 0.5) for n, word in enumerate(text.split())]
    return Transcript(words, len(words) + 1).format(kind, name)


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def table(texts, path="clips/{}.wav"):
    return "path,text\n" + "".join(f"{path.format(x)},{text}\n" for x, text in texts.items())


def write_manifest(folder, kind, texts):
    """The ids, where the format has any, are not the names of the files, and no file exists."""
    folder.mkdir()
    rows = [(f"u{n}", f"clips/{name}.wav", text) for n, (name, text) in enumerate(texts.items())]
    if kind == "kaldi":
        (folder / "wav.scp").write_text("".join(f"{name} {path}\n" for name, path, _ in rows))
        write(folder, text="".join(f"{name} {text}\n" for name, _, text in rows))
        return folder
    if kind == "fairseq":
        listing = "/audio\n" + "".join(f"{path}\t16000\n" for _, path, _ in rows)
        return write(folder, set_tsv=listing, set_wrd="".join(f"{x}\n" for *_, x in rows))[0]
    if kind == "csv":
        return write(folder, set_csv=table(texts))[0]
    if kind == "tsv":
        lines = ["\t".join(row) for row in [("id", "path", "sentence"), *rows]]
        return write(folder, set_tsv="\n".join(lines))[0]
    if kind == "nemo":
        records = [{"audio_filepath": path, "text": text} for _, path, text in rows]
    else:
        records = [cut(*row) for row in rows]
    return write(folder, set_jsonl=json_lines(records))[0]


def cut(name, path, text):
    span = {"id": name, "start": 0, "duration": 1, "channel": 0}
    recording = {"id": name, "sources": [{"type": "file", "channels": [0], "source": path}]}
    return span | {
        "type": "MonoCut",
        "supervisions": [span | {"text": text}],
        "recording": recording,
    }


MANIFESTS = ["csv", "tsv", "nemo", "kaldi", "lhotse", "fairseq"]


@pytest.mark.parametrize("kind", MANIFESTS)
def test_a_manifests_rows_are_matched_with_their_recordings(tmp_path, kind):
    reference = write_manifest(tmp_path / "ref", kind, REFERENCES)
    figures = score_paths(reference, *write(tmp_path, hyp=PLAIN_HYPOTHESES))
    assert counts(figures) == COUNTS
    assert not figures["undecoded"]
    assert not figures["warnings"]


@pytest.mark.parametrize("kind", MANIFESTS)
def test_a_manifest_may_hold_the_hypotheses(tmp_path, kind):
    hyps = write_manifest(tmp_path / "hyp", kind, dict(reversed(HYPOTHESES.items())))
    assert counts(score_paths(*write(tmp_path, ref_csv=table(REFERENCES)), hyps)) == COUNTS


def test_a_manifests_ids_are_matched_as_decoding_writes_them(tmp_path):
    reference = write_manifest(tmp_path / "ref", "tsv", REFERENCES)
    hyps = write(tmp_path, hyp="u1 GOOD DAY SIR\nu0 HELLO WORD\nu2\n")
    assert counts(score_paths(reference, *hyps)) == COUNTS


@pytest.mark.parametrize("name", ["{}", "my clips/{}.wav", "/far away/clips/{}.wav"])
@pytest.mark.parametrize("kind", ["text", "json", "ctm"])
def test_what_transcribe_prints_is_read(tmp_path, kind, name):
    hyps = "".join(transcribed(kind, name.format(x), text) for x, text in HYPOTHESES.items())
    assert counts(score(tmp_path, ref_csv=table(REFERENCES), hyp=hyps)) == COUNTS
    refs = "".join(transcribed(kind, name.format(x), text) for x, text in REFERENCES.items())
    assert counts(score(tmp_path, ref=refs, hyp=hyps)) == COUNTS


@pytest.mark.parametrize("kinds", [*([each] for each in FORMATS), FORMATS], ids="+".join)
def test_a_folder_of_outputs_is_read(tmp_path, kinds):
    texts = {"ann/1": "FISH & CHIPS", "bo/1": "42", "bo/my call": ""}
    for name, text in texts.items():
        for kind in kinds:
            path = tmp_path / "out" / f"{name}.{'txt' if kind == 'text' else kind}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(transcribed(kind, Path(name).name.replace(" ", "_"), text))
    refs = table(texts | {"bo/my call": "NO"})
    figures = score_paths(*write(tmp_path, ref_csv=refs), tmp_path / "out")
    assert counts(figures) == [5, 0, 1, 0]
    assert not figures["undecoded"]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles_are_one_recordings_transcript(tmp_path, kind):
    text = "THE <unk> SHIP & THE WELL-KNOWN SEA " * 9
    hyps = {f"hyp_{kind}": transcribed(kind, "talk", text)}
    assert counts(score(tmp_path, ref=f"talk {text} END", **hyps)) == [64, 0, 1, 0]
    assert "not in" in refusal(tmp_path, ref=f"talk {text}\nother NO", **hyps)


@pytest.mark.parametrize("kind", ["text", "json", "ctm"])
def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path, kind):
    hyps = {"bo/1": "TWO", "old/1": "STRAY", "ann/1": "ONE"}
    lines = "".join(transcribed(kind, f"clips/{x}.wav", text) for x, text in hyps.items())
    refs = table({"ann/1": "ONE", "bo/1": "TWO"}, "/elsewhere/{}.wav")
    figures = score(tmp_path, ref_csv=refs, hyp=lines)
    assert counts(figures) == [2, 0, 0, 0]
    assert "old" in figures["warnings"]


def test_a_name_that_fits_two_references_is_refused(tmp_path):
    refs = table({"ann/1": "ONE", "bo/1": "TWO"})
    assert "cannot be told" in refusal(tmp_path, ref_csv=refs, hyp="1\tTWO\n")
    crossed = "id,path,text\n1,2.wav,TWO\n2,1.wav,ONE\n"
    assert "may be for" in refusal(tmp_path, ref_csv=crossed, hyp="1\tONE\n2\tTWO\n")


@pytest.mark.parametrize(
    "hyps",
    [
        "my a.wav\t0.00\t2.50\tGO ON\nmy a.wav\t2.50\t4.00\t\nmy a.wav\t4.00\t6.00\tNOW\n",
        "my a.wav\tGO ON NOW\n",
        '"my a.wav"\t"GO ON NOW"\n',
        "id;text\nmy a;GO ON NOW\n",
        json_lines([{"id": "my a", "text": "GO ON NOW"}]),
        json_lines([{"audio_filepath": "my a.wav", "text": "GO NOW", "pred_text": "GO ON NOW"}]),
    ],
    ids=["times", "tab", "quoted", "table of ids", "objects", "prediction"],
)
def test_other_layouts_give_only_their_words(tmp_path, hyps):
    assert counts(score(tmp_path, ref="my_a GO NOW", hyp=hyps)) == [2, 0, 0, 1]


def test_the_output_of_a_live_stream_is_joined(tmp_path):
    words = [[{"word": each}] for each in ("GO", "ON")]
    changes = json_lines({"seconds": 1, "settled": x, "pending": words[0]} for x in words)
    for hyps in ("stdin\tGO\nstdin\tON\n", changes):
        assert counts(score(tmp_path, ref="stdin GO ON", hyp=hyps)) == [2, 0, 0, 0]


@pytest.mark.parametrize(
    "hyps", ["a\t\nb\t42\n", "a\t\nb\t42\t\n", "a\nb 42\n", "my/a.wav\t\nmy/b.wav\t42\n"]
)
def test_an_empty_transcript_and_a_number_are_no_other_format(tmp_path, hyps):
    figures = score(tmp_path, ref="a NO\nb 42", hyp=hyps)
    assert counts(figures) == [2, 0, 1, 0]
    assert not figures["undecoded"]


def test_an_id_may_have_the_comma_of_its_files_name(tmp_path):
    figures = score(tmp_path, ref="Smith,_Ann GO ON", hyp="Smith, Ann.wav\tGO")
    assert counts(figures) == [2, 0, 1, 0]


def test_segments_are_joined_for_a_system_that_has_heard_whole_recordings(tmp_path):
    refs = "path,start,end,text\ncall.wav,5,9,GOOD DAY\ncall.wav,0,4,HELLO WORLD\nb.wav,1,2,NO\n"
    whole = "call\tHELLO WORLD GOOD DAY\nb\tNO\n"
    by_segment = "call HELLO\ncall-00005000 WORLD GOOD\nb-00001000 NO\n"
    alone = score(tmp_path, ref_csv=refs, hyp=by_segment)
    assert (alone["utterances"], alone["errors"]) == (3, 3)
    both = score(tmp_path, ref_csv=refs, first=whole, second=by_segment)
    assert [(x["utterances"], x["errors"]) for x in both["systems"]] == [(2, 0), (2, 1)]
    assert "joined" in both["warnings"]


def test_a_manifest_gives_the_speakers_and_may_name_its_columns_otherwise(tmp_path):
    refs = "clip,said,speaker\na.wav,GO ON,ann\nb.wav,NO,bo\n"
    options = ("--audio-column", "clip", "--text-column", "said")
    figures = score(tmp_path, *options, ref_csv=refs, hyp="a\tGO\nb\tNO\n")
    assert {name: x["errors"] for name, x in figures["speakers"].items()} == {"ann": 1, "bo": 0}


def test_a_kaldi_directorys_commands_are_not_run(tmp_path):
    (tmp_path / "wav.scp").write_text(f"a touch {tmp_path}/ran |\n")
    _, hyps = write(tmp_path, text="a GO ON", hyp="a GO")
    assert counts(score_paths(tmp_path, hyps)) == [2, 0, 1, 0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.wav,HELLO WORLD\nb.wav,GOOD DAY\n", "no header"),
        ("a|Hello world|hello world\n", "no header"),
        ("clip\tsaid\na.wav\tHELLO WORLD\n", "no header"),
        ("a\tann\tHELLO WORLD\n", "no header"),
        ('{"id": "a", "said": "HELLO"}\n', "keys are: id, said"),
        ('{"id": "a", "text": "HELLO"}\n{"id": "b", "te', "ref:2 is not JSON"),
        ("a\t0.00\t2.00\tGO\na\t0.00\t2.00\tGO\n", "ref:2 goes back in time"),
        ("1\n00:00:01,000 --> 00:00:02,000\nGO\n\n2\nsoon --> later\nON\n", "Check their times"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_for_sure_is_refused(tmp_path, text, cause):
    assert cause in refusal(tmp_path, ref=text, hyp=text)


def test_a_pipe_and_folders_of_other_files_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe" in asr("score", *[tmp_path / "pipe"] * 2, expect=2)
    assert "no transcripts" in asr("score", tmp_path, tmp_path, expect=2)
    write(tmp_path, a_txt="HELLO WORLD\n")
    assert "a.txt is not" in asr("score", tmp_path, tmp_path, expect=2)
