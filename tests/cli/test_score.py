import gc
import json
import os
import random
import subprocess
import sys
import tracemalloc

import kaldialign
import numpy as np
import pytest

from asr_core.scoring.alignment import align
from tests.support import asr


def write(path, texts):
    path.write_text("".join(f"{name} {text}\n" for name, text in texts.items()))
    return path


def random_systems(count, *error_rates):
    draw = random.Random(count)
    said = {f"s{n % 3}-{n}": draw.choices("ABCDE", k=draw.randint(0, 12)) for n in range(count)}
    return [
        {
            name: " ".join(
                draw.choice(["", "XY", f"{w} Z"]) if draw.random() < rate else w for w in words
            )
            for name, words in said.items()
        }
        for rate in (0, *error_rates)
    ]


def figures(folder, *systems):
    paths = [write(folder / f"{number}.txt", each) for number, each in enumerate(systems)]
    return json.loads(asr("score", *paths, "--json"))


def test_the_figures_agree_with_an_independent_library(tmp_path):
    said, heard = random_systems(300, 0.2)
    ours = figures(tmp_path, said, dict(reversed(heard.items())))
    pairs = [(said[name].split(), heard[name].split()) for name in said]
    distances = (kaldialign.edit_distance(*pair, sclite_mode=True) for pair in pairs)
    assert ours["errors"] == sum(each["total"] for each in distances)
    letters = ([list(" ".join(words)) for words in pair] for pair in pairs)
    assert ours["character_errors"] == sum(kaldialign.edit_distance(*x)["total"] for x in letters)
    theirs = kaldialign.bootstrap_wer_ci(*zip(*pairs, strict=True))
    expected = [100 * theirs["ci95min"], 100 * theirs["ci95max"]]
    assert ours["interval"] == pytest.approx(expected, abs=0.15)
    assert sum(each["errors"] for each in ours["speakers"].values()) == ours["errors"]


def test_a_comparison_is_paired(tmp_path):
    said, first, other = random_systems(200, 0.3, 0.31)
    wrong = [name for name in said if said[name] != first[name]]
    mended = figures(tmp_path, said, first, first | {name: said[name] for name in wrong[:8]})
    wers, intervals = zip(*((x["wer"], x["interval"]) for x in mended["systems"]), strict=True)
    assert intervals[0][0] < wers[1] < intervals[0][1]  # which alone would say nothing
    assert mended["difference"] == pytest.approx(wers[1] - wers[0]) and mended["p_value"] < 0.01
    assert "2.txt is better" in asr("score", *sorted(tmp_path.glob("?.txt")))
    assert figures(tmp_path, said, first, other)["p_value"] > 0.05
    assert figures(tmp_path, said, first, first)["p_value"] == 1


def test_the_report_has_speakers_confusions_and_alignments_and_counts_what_is_missing(tmp_path):
    said = write(tmp_path / "ref", {"a": "CAFÉ B C", "b": "B", "c": "X Y", "d": ""})
    heard = write(tmp_path / "hyp", {"b": "P", "a": "CAFE\u0301 P C", "d": "UM", "e": "Z"})
    write(tmp_path / "utt2spk", {"a": "ann", "b": "ann", "c": "bo"})
    report = " ".join(asr("score", said, heard).split())
    for words in (
        "83.33 % (5 errors in 6 words: 2 substituted, 2 deleted, 1 inserted; 1 utterances have no",
        "CER 58.33 %",
        "| ann | 2 | 4 | 2 | 50.00 |",
        "| B | P | 2 |",
        "ref: CAFÉ B C hyp: CAFÉ P C",
        "1 ids of",
    ):
        assert words in report


@pytest.mark.parametrize(
    ("said", "heard", "words"),
    [
        ("a X\na Y", "", "ref:2 repeats the id a"),
        ("a X", "X", "must begin with the utterance's id"),
        ("a", "a X", "has no words"),
        ("a " + "X" * 1_000_000, "", "ref:1 is longer than the limit"),
    ],
    ids=range(4),
)
def test_unusable_files_are_refused(tmp_path, said, heard, words):
    (tmp_path / "ref").write_text(said)
    (tmp_path / "hyp").write_text(heard)
    assert words in asr("score", tmp_path / "ref", tmp_path / "hyp", expect=2)


def measure_peak_memory(*arguments):
    """Return the peak, in bytes, of what the `asr` command allocates.

    CPython holds on to 2,000 freed tuples of each size up to 20, and tracemalloc counts those as
    in use. A long input fills these free lists and a full collection empties them, which moves the
    peak by some 300 kB. So they are filled beforehand, and the collector is off.
    """
    gc.disable()
    try:
        tuples = [(None,) * size for size in range(1, 21) for _ in range(2000)]
        del tuples
        tracemalloc.start()
        asr(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()


def test_memory_does_not_grow_with_the_files(tmp_path):
    peaks = []
    for count in (100, 100, 5000):  # the first pays for the imports
        paths = map(write, [tmp_path / "ref", tmp_path / "hyp"], random_systems(count, 0.2))
        peaks.append(measure_peak_memory("score", *paths, "--json"))
    assert peaks[2] < peaks[1] + 200_000


def test_hours_of_words_on_one_line_are_aligned():
    said = np.random.default_rng(0).integers(1000, size=20_000).astype(str)
    alignment = align(" ".join(said), " ".join(np.delete(said, np.s_[::10])))
    assert sum(a != b for a, b in alignment) == 2000


def test_the_output_is_utf_8_in_any_locale(tmp_path):
    paths = [write(tmp_path / name, {"a": text}) for name, text in (("r", "CAFÉ"), ("h", "TÉ"))]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "asr_core.cli", "score", *paths]
    assert "CAFÉ" in subprocess.check_output(command, env=ascii_only).decode()


def test_one_long_utterance_shows_no_system_to_be_better(tmp_path):
    texts = {"ref": "A B C D", "first": "A B C", "second": "A B"}
    printed = asr("score", *(write(tmp_path / name, {"a": x}) for name, x in texts.items()))
    assert "too few utterances" in printed and "may be chance" in printed
