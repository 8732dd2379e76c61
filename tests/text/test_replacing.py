"""The file of `text.replace`, as people write it."""

from dataclasses import asdict

import pytest

from asr_core.errors import Refused
from asr_core.text import TextConfig

PAIRS = [["#", "dièse"], ["%", "pour cent"], ["=", "égal"], ["M.", "monsieur"]]


def rules_of(folder, content, encoding="utf-8", name="pairs.txt"):
    (folder / name).write_text(content, encoding=encoding)
    return TextConfig("lower", punctuation="remove", replace=str(folder / name))


@pytest.mark.parametrize(
    "line", ["{}\t{}", "{}\t\t{} ", "{},{}", '"{}";"{}";', "{} {}", "{} = {}", "{} -> {}", "{}: {}"]
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_any_usual_separator_and_a_header_will_do(tmp_path, line, encoding):
    lines = [line.format(*pair) for pair in [["From", "To"], *PAIRS]]
    assert rules_of(tmp_path, "\r\n\r\n".join(lines), encoding).replace == PAIRS


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Dr. Um: 50%, R&D.", "doctor 50 percent r and d"),
        ("humdrum drum", "humdrum drum"),
        ("1 1/2 1.5 11 1st", "one a half 1.5 11 1st"),
        ("well-known -1", "well known minus one"),
        ("in new  York", "in nyc"),
        ("臺灣", "台灣"),
        ("so (door opens wide) we", "so we"),
    ],
)
def test_whole_words_and_signs_are_replaced_and_the_longest_wins(tmp_path, written, spoken):
    pairs = "dr.\tdoctor\num\t\n%\tpercent\n&\tand\n1\tone\n1/2\ta half\n-\tminus\nnew\told\n"
    pairs += "New York\tNYC\n臺\t台\n(door opens wide)\t\n"
    assert rules_of(tmp_path, pairs).normalize(written) == spoken


def test_a_header_says_where_the_pairs_are(tmp_path):
    content = "My list,,\nremark,said,written\nchecked,percent,%\n"
    assert rules_of(tmp_path, content).replace == [["%", "percent"]]


def test_a_comma_in_a_number_separates_nothing(tmp_path):
    assert rules_of(tmp_path, "1,000 a thousand\n").replace == [["1,000", "a thousand"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("%\tpercent\n# a comment\n", "pairs.txt:2"),
        ("%\tpercent\tper cent\n&\tand\n", "pairs.txt:1"),
        ("%,percent,checked\n&,and,checked\n", "pairs.txt:1"),
        ("percent\n", "pairs.txt:1"),
        ("us\twe\nUS\tU S\n", "pairs.txt:2"),
        ("\n", "no pairs"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, content, message):
    with pytest.raises(Refused, match=message):
        rules_of(tmp_path, content)


def test_the_pairs_count_and_not_their_file(tmp_path):
    first = rules_of(tmp_path, "%\tpercent\n&\tand\n")
    same = rules_of(tmp_path, "&,and\n%,percent\n", name="other.csv")
    edited = rules_of(tmp_path, "%\tper cent\n&\tand\n")
    assert (first.key, first.description) == (same.key, same.description)
    assert first.key != edited.key and first.description != edited.description
    (tmp_path / "pairs.txt").unlink()
    assert TextConfig(**asdict(first)).normalize("5%") == "5 percent"
    with pytest.raises(Refused, match=r"text\.replace"):
        TextConfig(replace=str(tmp_path / "pairs.txt"))
