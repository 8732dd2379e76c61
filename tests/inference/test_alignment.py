import csv
import json
import re

import numpy as np
import pytest
from praatio import textgrid

from asr_core.inference import Recognizer
from asr_core.inference.align.spelling import TextEncoder
from asr_core.inference.table import as_csv
from asr_core.tokenizer import UNKNOWN, TextConfig, Tokenizer
from tests.corpora.support import prepared, spans
from tests.inference.beeping import NOTES, RATE, melodies, record, say, sentences
from tests.support import ROOT, Run, asr


def as_prose(text):
    return "“{}, {}.”".format(*text.capitalize().split(" ", 1))


def test_a_loose_text_gives_timed_lines_and_a_table_that_trains(tmp_path, trained):
    said = sentences(14)
    times = record(tmp_path / "talk, 1.flac", said)
    lines = [as_prose(text) for text in said]
    lines[9:9] = ["Dame Ida roamed far."]
    lines[5:7] = ["* * *"]
    lines[:1] = []
    (tmp_path / "talk.txt").write_text("\r\n\r\n".join(lines), encoding="utf-16")
    command = ["align", trained.exp_dir, tmp_path / "talk, 1.flac", tmp_path / "talk.txt"]
    printed, summary = asr(*command, "--format", "json").splitlines()
    segments = json.loads(printed)["segments"]
    assert [each["text"] for each in segments] == lines and "11 of 12" in summary
    for unspoken in (segments.pop(7), segments.pop(4)):
        assert [unspoken[x] for x in ("start", "end", "confidence", "words")] == [None, None, 0, []]
    rows = [1, 2, 3, 4, *range(7, 14)]
    assert np.array([[x["start"], x["end"]] for x in segments]) == pytest.approx(
        times[rows], abs=0.1
    )
    for each, row in zip(segments, rows, strict=True):
        assert [word["word"] for word in each["words"]] == said[row].split()
        assert each["start"] <= each["words"][0]["start"] < each["words"][-1]["end"] <= each["end"]

    (tmp_path / "talk.csv").write_text(
        asr(*command, "--format=csv").rpartition("Found")[0], "utf-8"
    )
    lists = {"data__train": "[talk.csv]", "data__dev": "[talk.csv]", "data__test": None}
    run = Run(tmp_path, None, train__max_steps=2, **lists).here(recipe=ROOT / "recipes/custom")
    assert "train: 11 utterances" in run.output and run.steps == [2]


def test_a_wrong_word_lowers_its_line_and_a_number_takes_the_speech_in_its_place(tmp_path, trained):
    record(tmp_path / "a.wav", ["DO RE MI FA DO RE", "FA FA MI DO RE MI", "RE DO FA MI MI FA"])
    text = ["DO RE MI FA DO RE", "FA FA MI FA RE MI", "RE DO 1984 MI FA"]
    right, wrong, number = Recognizer(trained.exp_dir).align(tmp_path / "a.wav", text)
    assert 0 < wrong.confidence < 0.9 * right.confidence
    assert min(wrong.words, key=lambda word: word.confidence) == wrong.words[3]
    assert number.words[2].text == "1984" and 9 < number.words[2].start < 9.5 < number.words[2].end
    (tmp_path / "a.txt").write_text("\n".join(text[:2]))
    least = f"--min-confidence={0.9 * right.confidence}"
    table = asr(
        "align", trained.exp_dir, tmp_path / "a.wav", tmp_path / "a.txt", "--format=csv", least
    )
    assert text[0] in table and text[1] not in table


def test_a_line_that_ends_in_words_that_cannot_be_spelt_leaves_the_next_speech_alone(
    tmp_path, trained
):
    times = record(tmp_path / "a.wav", ["DO RE MI FA DO RE", "FA FA MI DO RE MI"])
    (line,) = Recognizer(trained.exp_dir).align(tmp_path / "a.wav", ["DO RE MI FA 1 2"])
    assert line.start < 0.2 and line.end <= times[0, 1] and line.confidence > 0.5


def test_one_long_line_of_unbroken_speech_is_timed_word_by_word(trained):
    (text,) = sentences(1, words=(700, 701))
    (line,) = Recognizer(trained.exp_dir, window_seconds=6).align(say(text), [text], RATE)
    assert [x.start for x in line.words] == pytest.approx(0.25 + np.arange(700) / 2, abs=0.2)


def test_silence_has_no_lines_and_a_text_that_the_model_cannot_spell_is_refused(tmp_path, trained):
    for silence in ([], np.zeros(RATE)):
        (line,) = Recognizer(trained.exp_dir).align(silence, ["DO"], RATE)
        assert line == (None, None, 0, "DO", [])
    for text in ("", "你好"):
        (tmp_path / "a.txt").write_text(text, encoding="utf-8")
        printed = asr("align", trained.exp_dir, "a.wav", tmp_path / "a.txt", expect=2)
        assert "a.txt has no word that the model can spell" in printed


def test_a_spreadsheet_runs_no_cell_of_a_table_and_training_reads_the_same_text(tmp_path):
    record(tmp_path / "a.wav", ["DO RE MI FA DO RE"])
    texts = ["=1+1", '- "YES", NO', "@ALL"]
    rows = [
        {"path": "a.wav", "start": n + 0.125, "end": n + 1, "text": x} for n, x in enumerate(texts)
    ]
    (tmp_path / "a.csv").write_text(table := as_csv(list(rows[0]), rows))
    assert all(row["text"][0] == " " for row in csv.DictReader(table.splitlines()))
    expected = [(row["start"], 0.875, row["text"]) for row in rows]
    assert [each[1:] for each in spans(prepared(tmp_path / "a.csv"))] == expected


def test_a_line_is_spelt_with_the_letters_that_the_model_has():
    text_encoder = TextEncoder(Tokenizer.from_symbols([*"▁adilnostw'"]), TextConfig())
    script = text_encoder("\u201cDon\u2019t\u201d\u2014said Wil\xadson, 42!")
    assert [word.text for word in script.words] == ["don't", "said", "wilson", "42"]
    assert script.tokens.count(UNKNOWN) == 1 and not text_encoder("42 ...").has_known_word


def test_an_interview_gives_rows_with_speakers_and_without_labels_or_markers(tmp_path, trained):
    said = sentences(6)
    times = record(tmp_path / "a.wav", said)
    forms = ["FRED: {}", "{} [laughs]", "[00:00:09] MIA: {}", "MIA: (sighs) {}", "FRED:\n{}", "{}"]
    lines = [form.format(text) for form, text in zip(forms, said, strict=True)]
    (tmp_path / "a.txt").write_text("\n".join([*lines, "[applause]"]))
    printed = asr("align", trained.exp_dir, tmp_path / "a.wav", tmp_path / "a.txt", "--format=csv")
    table, _, summary = printed.rpartition("Found")
    assert summary.strip() == "6 of 6 lines. The table has 6."
    (tmp_path / "a.csv").write_text(table)
    rows = list(csv.DictReader(table.splitlines()))
    found = np.array([[row["start"], row["end"]] for row in rows], float)
    assert found == pytest.approx(times, abs=0.1) and [row["text"] for row in rows] == said
    speakers = [prepared(tmp_path / "a.csv").about(row).speaker for row in range(6)]
    assert speakers == ["FRED", "FRED", "MIA", "MIA", "FRED", "FRED"]


def test_a_label_that_is_heard_is_speech(tmp_path, trained):
    times = record(tmp_path / "a.wav", ["DO RE MI FA MI", "FA MI MI DO"])
    alignment = Recognizer(trained.exp_dir).align(
        tmp_path / "a.wav", ["DO RE: MI FA MI", "RE: FA MI MI DO"]
    )
    spoken, labelled = alignment.rows()
    assert spoken[3:] == ("DO RE: MI FA MI", None, None)
    assert labelled[3:] == ("FA MI MI DO", "RE", None)
    assert [spoken.start, labelled.start] == pytest.approx(times[:, 0], abs=0.1)


def test_subtitles_become_a_textgrid_with_tiers_for_each_speaker(tmp_path, trained):
    said = sentences(3)
    times = record(tmp_path / "a.wav", said)
    texts = [f"<v Mia>{said[0]}", f'<i>"{said[1]}"</i>', f"<v Mia>{said[2]}"]
    cues = [f"00:0{n}.000 --> 00:0{n}.500\n{text}\n" for n, text in enumerate(texts)]
    (tmp_path / "a.vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    printed = asr(
        "align", trained.exp_dir, tmp_path / "a.wav", tmp_path / "a.vtt", "--format=TextGrid"
    )
    (tmp_path / "a.TextGrid").write_text(printed.rpartition("Found")[0])
    grid = textgrid.openTextgrid(tmp_path / "a.TextGrid", includeEmptyIntervals=False)
    assert grid.tierNames == ("Mia - lines", "Mia - words", "lines", "words")
    assert grid.maxTimestamp == times[-1, 1] + 1
    (line,) = grid.getTier("lines").entries
    assert line.label == f'"{said[1]}"' and line[:2] == pytest.approx(times[1], abs=0.1)
    words = [word.label for word in grid.getTier("Mia - words").entries]
    assert words == f"{said[0]} {said[2]}".split()


@pytest.mark.parametrize(
    "lines", [["DO RE 4581", "1521 MI", "RE DO"], ["DO RE 4581", "15210", "RE DO"]]
)
def test_a_number_at_the_edge_of_a_line_covers_its_speech(tmp_path, trained, lines):
    times = record(tmp_path / "a.wav", ["DO RE FA FA DO FA", "FA DO FA DO MI", "RE DO"])
    alignment = Recognizer(trained.exp_dir).align(tmp_path / "a.wav", lines)
    assert np.array([line[:2] for line in alignment]) == pytest.approx(times, abs=0.1)
    assert [row.problem for row in alignment.rows()] == ["unspelt", "unspelt", None]
    assert alignment.rows(keep=["unspelt"])[0].problem is None


def test_the_table_has_only_rows_that_are_fit_to_train_on_and_counts_the_others(tmp_path, trained):
    said = [*melodies(9, words=(6, 7)), *melodies(1, 1, words=(90, 91))]
    record(tmp_path / "a.wav", said)
    lines = [text.split() for text in said]
    lines[1][3] = next(note for note in NOTES if note not in lines[1][2:5])
    del lines[2][2], lines[4][-1]
    lines[5] += ["MI", "FA"] * 70
    lines[7][2] = "7"
    lines.insert(9, ["Dame Ida roamed far"])
    (tmp_path / "a.txt").write_text("\n".join(map(" ".join, lines)))
    command = ["align", trained.exp_dir, tmp_path / "a.wav", tmp_path / "a.txt", "--format=csv"]
    table, _, summary = asr(*command).rpartition("Found")
    kept = [row["text"] for row in csv.DictReader(table.splitlines())]
    assert kept == [said[n] for n in (0, 3, 6, 8)]
    missing, doubtful, unspelt, long = map(int, re.findall(r"[:;] (\d+)", summary))
    assert (missing + doubtful, unspelt, long) == (5, 1, 1) and doubtful >= 3
    everything = asr(*command, "--min-confidence=0", "--keep=unspelt", "--keep=long")
    assert f"The table has {11 - missing}." in everything


def test_spaces_and_punctuation_are_silent_tokens_but_spoken_signs_are_not():
    tokenizer = Tokenizer.from_symbols(["\u2581", ",", "\u2581-", "'", "%", "a", "a."])
    silent = TextEncoder(tokenizer, TextConfig()).silent_tokens
    assert [tokenizer.pieces[token] for token in silent] == ["<blk>", "\u2581", ",", "\u2581-"]
