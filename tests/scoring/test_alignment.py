import kaldialign
from hypothesis import given
from hypothesis import strategies as st

from asr_core.scoring.alignment import Transcript, alignments, score

WORDS = st.sampled_from(["A", "B", "C", "***"])


@given(st.lists(WORDS, min_size=1, max_size=10), st.lists(WORDS, max_size=10))
def test_errors_agree_with_an_independent_library(said, heard):
    ours = score([Transcript("id", " ".join(said), " ".join(heard))])
    assert ours.errors == kaldialign.edit_distance(said, heard)["total"]
    assert ours.insertions - ours.deletions == len(heard) - len(said)
    assert ours.words == len(said)


def test_an_undecoded_utterance_counts_as_errors_and_is_named():
    transcripts = [Transcript("a", "X Y", "", "no file"), Transcript("b", "X Y", "X Y")]
    total = score([*transcripts, Transcript("c", "", "")])
    assert (total.wer, total.undecoded) == (50, 1)
    assert list(alignments(transcripts)) == [
        "a (not decoded: no file)\n  ref: X   Y\n  hyp: *** ***\n"
    ]
