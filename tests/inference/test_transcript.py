import json
from itertools import accumulate, pairwise

import pysubs2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wcwidth import wcswidth

from asr_core.decoding.candidates import Emission
from asr_core.inference import Transcript, Word
from asr_core.inference.words import group_words, time_by_emissions
from asr_core.tokenizer import Tokenizer
from tests.support import asr

SAID = st.tuples(st.text("ABé'", min_size=1, max_size=14), st.integers(0, 900), st.integers(1, 900))


def transcript(said, start=0):
    """From each word's text, the milliseconds before it, and its own."""
    words = []
    end = start
    for text, gap, length in said:
        words.append(Word(text, (end + gap) / 1000, (end := end + gap + length) / 1000, 0.5))
    return Transcript(words, end / 1000 + 0.3)


def read_back(found, kind):
    return list(pysubs2.SSAFile.from_string(found.format(kind), kind))


@given(st.lists(SAID, max_size=60), st.sampled_from(["srt", "vtt"]), st.sampled_from([0, 3599_000]))
def test_cues_are_readable_and_show_each_word_while_it_is_said(said, kind, start):
    found = transcript(said, start)
    cues = read_back(found, kind)
    words = iter(found.words)
    assert all(before.end <= after.start for before, after in pairwise(cues))
    for cue in cues:
        lines = cue.plaintext.split("\n")
        own = [next(words) for _ in cue.plaintext.split()]
        assert len(lines) <= 2 and max(map(len, lines)) <= 42 and 0 < cue.duration <= 7000
        assert cue.plaintext.split() == [word.text for word in own]
        assert cue.start == round(1000 * own[0].start) and cue.end >= round(1000 * own[-1].end)
        assert all(after.start - before.end < 0.51 for before, after in pairwise(own))
    assert next(words, None) is None


def test_a_long_stretch_breaks_where_a_sentence_ends():
    text = (
        "THIS IS THE FIRST SENTENCE OF TWO. THE OTHER ONE IS A GOOD DEAL LONGER THAN THAT ONE WAS"
    )
    cues = read_back(transcript((word, 0, 200) for word in text.split()), "srt")
    assert [cue.plaintext for cue in cues] == [
        "THIS IS THE FIRST SENTENCE OF TWO.",
        "THE OTHER ONE IS A GOOD DEAL\nLONGER THAN THAT ONE WAS",
    ]


def test_words_that_look_like_markup_stay_text():
    found = transcript((x, 0, 100) for x in ("<unk>", "<i>", "R&D", "-->", "{\\an8}"))
    (cue,) = read_back(found, "srt")
    assert cue.text.replace("\u2060", "") == found.text and found.format("srt").count("-->") == 1
    assert "\n&lt;unk&gt; &lt;i&gt; R&amp;D --&gt; {\\an8}\n" in found.format("vtt")


def test_text_without_spaces_is_timed_by_characters_and_stays_as_it_is():
    parts = group_words(["▁", "今天", "用", "▁G", "PU", "ที่", "▁好"])
    assert [x[:3] for x in parts[:4]] == [("今", 1, 2), ("天", 1, 2), ("用", 2, 3), ("GPU", 3, 5)]
    found = Transcript([Word(x.text, n, n + 1, 1, x.spaced) for n, x in enumerate(parts)], 9)
    assert found.text == "今天用 GPUที่ 好" and len(found.words) == 6
    long = Transcript([Word("字", n / 10, (n + 1) / 10, 1, False) for n in range(40)], 9)
    assert [cue.plaintext for cue in read_back(long, "srt")] == [f"{'字' * 20}\n{'字' * 20}"]


def lines_of(text, gap):
    """The lines of all cues, for a text in which each character or word follows after `gap`."""
    words = [
        Word(part.text, n * (gap + 0.05), n * (gap + 0.05) + 0.05, 1, part.spaced)
        for n, part in enumerate(group_words([text]))
    ]
    cues = read_back(Transcript(words, words[-1].end), "srt")
    return [line for cue in cues for line in cue.plaintext.split("\n")]


@pytest.mark.parametrize("gap", [0, 0.3, 0.6])
@pytest.mark.parametrize(
    "units",
    [
        "他|说\uff1a|「走|吧\uff0c|𠮷|先|生。」",
        "コー|ヒー|を|ちょっ|と、|シュー|ズ|も。",
        "เรา|ไป|เที่ยว|ทะเล|และ|กิน|ข้าว",
        "ສະບາຍດີ|ທຸກຄົນ|ມື້ນີ້|ອາກາດ",
        "ខ្ញុំ|ស្រឡាញ់|ប្រទេស|កម្ពុជា",
        "ကျွန်တော်|မြန်မာ|စကားပြော|တတ်",
        "vraiment ? |oui ! |( presque ) |",
    ],
)
def test_lines_and_cues_break_only_between_what_belongs_together(units, gap):
    for repeats in range(1, 9):
        allowed = [unit.replace(" ", "") for unit in units.split("|")] * repeats
        lines = lines_of(units.replace("|", "") * repeats, gap)
        bare = [line.replace(" ", "") for line in lines]
        assert "".join(bare) == "".join(allowed)
        assert set(accumulate(map(len, bare))) <= set(accumulate(map(len, allowed)))
        assert max(map(wcswidth, lines)) <= 42
    assert len(lines) > 2


def test_text_that_allows_no_break_still_fits_its_lines():
    lines = lines_of("あ" + "ー" * 99, 0)
    assert sum(map(len, lines)) == 100 and max(map(len, lines)) <= 21


def test_a_late_full_stop_joins_its_sentence_without_holding_the_cue():
    words = [Word("好", 0, 1, 1), Word("。", 20, 20.1, 1, False), Word("走", 21, 22, 1, False)]
    cues = read_back(Transcript(words, 22), "srt")
    assert [(cue.plaintext, cue.end) for cue in cues] == [("好。", 1000), ("走", 22_000)]


def test_json_and_ctm_have_each_word_and_the_ctm_can_be_scored(tmp_path):
    found = transcript([("A", 1500, 250), ('"é', 0, 100)])
    record = json.loads(found.format("json", "my talk"))
    assert (record["name"], record["text"]) == ("my talk", 'A "é')
    assert record["duration"] == pytest.approx(2.15)
    assert record["words"][0] == {"word": "A", "start": 1.5, "end": 1.75, "confidence": 0.5}
    assert found.format("ctm", "my talk").startswith("my_talk 1 1.500 0.250 A 0.5000\n")
    (tmp_path / "hyp.ctm").write_text(found.format("ctm", "my talk"), encoding="utf-8")
    (tmp_path / "ref.stm").write_text("my_talk 1 someone 1 2 A B\n")
    assert "1 errors in 2 words" in asr("score", tmp_path / "ref.stm", tmp_path / "hyp.ctm")


def test_a_full_stop_that_comes_late_makes_its_word_no_longer_and_no_less_sure():
    tokenizer = Tokenizer.from_symbols(["▁so", "▁no", "."], leading_space=True)
    emissions = [Emission(2, 0.0, 3), Emission(20, -3.0, 4), Emission(24, 0.0, 2)]
    words = time_by_emissions(tokenizer, tokenizer.encode("so. no"), emissions, lambda x: x / 10)
    assert words == [Word("so.", 0.2, 0.5, 1.0), Word("no", 2.4, 2.6, 1.0)]
