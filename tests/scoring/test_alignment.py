import math
import random

import kaldialign
from hypothesis import given
from hypothesis import strategies as st

from asr_core.scoring import cost_table
from asr_core.scoring.alignment import Transcript, count_errors, format_alignments, score
from asr_core.scoring.best_path import best_path
from asr_core.scoring.network import Network, Token
from asr_core.scoring.wording import parse

WORDS = st.sampled_from(["A", "B", "C", "***"])


@given(st.lists(WORDS, min_size=1, max_size=10), st.lists(WORDS, max_size=10))
def test_costs_agree_with_an_independent_library(refs, hyps):
    result = score([Transcript("id", " ".join(refs), " ".join(hyps))])
    expected = kaldialign.edit_distance(refs, hyps, sclite_mode=True)
    assert 3 * result.errors + result.substitutions == 3 * expected["total"] + expected["sub"]
    assert result.insertions - result.deletions == len(hyps) - len(refs)
    assert result.words == len(refs)
    distance = kaldialign.edit_distance(refs, hyps)["total"]
    assert count_errors(" ".join(refs), " ".join(hyps)) == distance


def test_two_correct_words_are_worth_one_more_error():
    result = score([Transcript("id", "A B C D E", "X Y Z A B")])
    assert (result.correct, result.substitutions, result.deletions, result.insertions) == (
        2,
        0,
        3,
        3,
    )


def network(text):
    return Network(parse(text, "test"), lambda words: map(Token, words.split()))


def test_a_table_in_blocks_gives_the_path_of_a_whole_one(monkeypatch):
    draw = random.Random(0)
    parts = ["A", "B", "C", "{ A B C A B C A B C A B C / B / @ }"]
    sides = [network(" ".join(draw.choices(parts, [5, 5, 5, 1], k=100))) for _ in range(2)]
    whole = best_path(*sides)
    monkeypatch.setattr(cost_table, "_CELLS_IN_A_BLOCK", 1)
    assert best_path(*sides) == whole


def test_a_long_line_with_an_alternative_fills_only_a_band_of_the_table():
    words = " ".join(f"W{number}" for number in range(3000))
    table = cost_table.CostTable(network(f"{{ OK / OKAY }} {words}"), network(f"OKAY {words}"))
    assert table.cost(3002, 3001) == 0
    assert sum(math.isfinite(table.cost(1500, column)) for column in range(3002)) < 20


def test_an_undecoded_utterance_counts_as_errors_and_is_named():
    transcripts = [Transcript("a", "X Y", "", "no file"), Transcript("b", "X Y", "X Y")]
    total = score([*transcripts, Transcript("c", "", "")])
    assert (total.wer, total.undecoded) == (50, 1)
    assert list(format_alignments(transcripts)) == [
        "a (not decoded: no file)\n  ref: X   Y\n  hyp: *** ***\n"
    ]
