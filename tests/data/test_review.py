"""Preparation's report on the transcripts."""

import csv
import logging

from asr_core.data import DataConfig, Utterance, prepare_set
from asr_core.data.prepare import review
from asr_core.storage import files
from asr_core.text import TextConfig
from tests.speech import audio_of


def prepare(folder, corpus, texts, **rules):
    """As a recipe of one's own does: it normalises each text, and passes a list."""
    text = TextConfig(punctuation="remove", **rules)
    audio = audio_of(corpus, "1-1-0000")
    utterances = [Utterance(f"u{n}", audio, text.normalize(x)) for n, x in enumerate(texts)]
    return prepare_set(DataConfig(prepared_dir=str(folder)), "test", utterances).folder


def rows_of(folder):
    with (folder / review.LIST).open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row) for row in csv.reader(file, "excel-tab")][1:]


def test_what_deserves_a_look_is_counted_and_listed(tmp_path, corpus):
    texts = ["[noise] go.", "[noise]", "", "go 2", "=go", "go (if you can)", "gø", "go [on"]
    folder = prepare(tmp_path, corpus, [*texts, "go"])
    assert rows_of(folder) == [
        ("u0", "text.markers", "[noise]", "[noise] go.", "GO"),
        ("u1", "text.markers", "[noise]", "[noise]", ""),
        ("u1", "emptied", "", "[noise]", ""),
        ("u2", "empty", "", "", ""),
        ("u3", "digits", "'2", "go 2", "GO 2"),
        ("u4", "signs", "'=", "'=go", "'=GO"),
        ("u5", "parentheses", "(if you can)", "go (if you can)", "GO IF YOU CAN"),
        ("u7", "brackets", "[", "go [on", "GO ON"),
        ("u6", "rare characters", "Ø", "gø", "GØ"),
    ]
    tallies = files.read_json(folder / review.SUMMARY)["tallies"]
    assert tallies["text.markers"]["found"] == {"[noise]": 2}
    assert tallies["text.punctuation"]["transcripts"] == 3


def test_kept_markers_are_listed_as_markers_alone(tmp_path, corpus):
    folder = prepare(tmp_path, corpus, ["go [noise 2]"], markers="keep")
    assert [row[1:3] for row in rows_of(folder)] == [("kept markers", "[noise 2]")]


def test_each_rule_is_reported_also_from_the_cache_and_if_it_does_nothing(tmp_path, corpus, caplog):
    def report(**rules):
        caplog.clear()
        return prepare(tmp_path, corpus, ["[noise] go", "um go"], **rules), caplog.text

    caplog.set_level(logging.INFO)
    first = report(remove="um")
    again = report(remove="um")
    assert first[0] == again[0]
    assert "text.remove changed 1 of 2" in again[1] and "'um go' -> 'go'" in again[1]
    assert "changed by text.remove" not in report()[1]
    assert "no transcript was changed by text.remove" in report(remove="er")[1]
