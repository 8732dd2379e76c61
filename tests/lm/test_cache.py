import gzip
import hashlib
import os
import random
import shutil

import numpy as np
import psutil
import pytest

from asr_core.errors import Refused
from asr_core.lm import cache
from asr_core.lm.arpa import read_arpa, write_arpa
from asr_core.lm.cache import ArpaFile
from asr_core.lm.kneser_ney import estimate
from asr_core.storage import lines
from asr_core.tokenizer import TextConfig


@pytest.fixture
def arpa(tmp_path, monkeypatch):
    """One that counts as large."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 100)
    draw = random.Random(0)
    words = ["été", "ngram", "a\\b", "x", "no\xa0break", "Y"]
    write_arpa(estimate((draw.choices(words, k=9) for _ in range(30)), 3), tmp_path / "lm.arpa")
    return tmp_path / "lm.arpa"


def assert_same(model, other):
    assert list(model.words) == list(other.words)
    for actual, expected in zip(model.levels, other.levels, strict=True):
        assert all(map(np.array_equal, actual, expected))


def test_the_second_start_maps_the_same_model_without_reading_the_file(arpa, monkeypatch):
    first = ArpaFile(arpa, TextConfig())
    assert set(first.word_ids) == {"ÉTÉ", "NGRAM", "A\\B", "X", "Y"}
    monkeypatch.setattr(cache, "read_arpa", None)
    assert "été" in ArpaFile(arpa, TextConfig("lower")).word_ids
    monkeypatch.setattr(cache, "word_ids", None)
    copy = shutil.copy(arpa, arpa.with_name("copy"))
    assert ArpaFile(copy, TextConfig()).word_ids == first.word_ids
    monkeypatch.setattr(cache.files, "sha256", None)
    second = ArpaFile(arpa, TextConfig())
    assert_same(second.ngram, read_arpa(arpa))
    assert second.word_ids == first.word_ids
    assert second.sha256 == hashlib.sha256(arpa.read_bytes()).hexdigest()
    mapped = [x for x in psutil.Process().memory_maps(False) if x.path.startswith(str(arpa.parent))]
    assert len({x.path for x in mapped}) == 9 and {each.perms for each in mapped} == {"r--s"}


def test_an_edit_is_noticed_even_with_the_same_size_and_time_and_leaves_one_copy(arpa):
    before = arpa.stat()
    old = ArpaFile(arpa, TextConfig())
    assert "X" in old.word_ids
    arpa.write_bytes(arpa.read_bytes().replace(b"x", b"z"))
    os.utime(arpa, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Z" in ArpaFile(arpa, TextConfig()).word_ids
    assert len(list(arpa.parent.glob("cache/**/keys-1.npy"))) == 1
    assert old.ngram.log_prob((0,), 3) < 0  # a process that has it open goes on


@pytest.mark.parametrize("name", ["log_probs-2.npy", "info.json", "ids.json", "checksums.json"])
def test_a_damaged_copy_is_made_again(arpa, name, caplog):
    ids = ArpaFile(arpa, TextConfig()).word_ids
    path = next(arpa.parent.glob(f"cache/**/{name}"))
    path.write_bytes(path.read_bytes()[:-2] + b"??")
    again = ArpaFile(arpa, TextConfig())
    assert_same(again.ngram, read_arpa(arpa))
    assert again.word_ids == ids and "is damaged" in caplog.text


def test_without_a_place_to_keep_it_the_model_is_parsed_with_a_warning(arpa, caplog):
    (arpa.parent / "cache").write_text("no folder")
    assert_same(ArpaFile(arpa, TextConfig()).ngram, read_arpa(arpa))
    assert "Set XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize("block", [60, 61, 97, 1000])
def test_neither_the_model_nor_a_faults_line_depends_on_the_blocks(arpa, monkeypatch, block):
    whole = read_arpa(arpa)
    rows = arpa.read_text(encoding="utf-8").split("\n")
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", block)
    arpa.write_bytes(gzip.compress(" \r\n\r\n".join(rows).encode("utf-16")))
    assert_same(read_arpa(arpa), whole)
    for wrong, message in (
        ("-1 x", "must hold"),
        ("-1 x y z", "has the word y"),
        ("\0", "holds N"),
    ):
        arpa.write_text("\n".join([*rows[:150], wrong, *rows[150:]]), encoding="utf-8")
        with pytest.raises(Refused, match=f"lm.arpa:151 {message}"):
            read_arpa(arpa)
