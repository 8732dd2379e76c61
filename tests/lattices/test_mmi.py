import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

pytest.importorskip("k2")

from asr_core.lattices import mmi
from tests.exhaustive import alignments_by_transcript, random_log_probs
from tests.lattices.mmi_update import run_update

BIGRAM = mmi.token_bigram([[1, 2, 2], [2, 1], [1, 2], []], 4)
LENGTHS, TRANSCRIPTS = [3, 5, 4, 1], [[1, 2], [2, 2, 3], [], [3]]  # 3 is never in the bigram's text
SAVE_UPDATE = """
import sys
import tests.old_torch
from tests.lattices.mmi_update import save_update
save_update(sys.argv[1])
"""


def brute_force(log_probs, transcript, den_scale):
    totals = {
        tokens: scores.logsumexp(0) + sum(BIGRAM[p] for p in itertools.pairwise([0, *tokens, 0]))
        for tokens, scores in alignments_by_transcript(log_probs, range(4)).items()
    }
    return den_scale * torch.stack(list(totals.values())).logsumexp(0) - totals[tuple(transcript)]


def with_gradient(loss, log_probs):
    return loss.detach().float(), torch.autograd.grad(3 * loss, log_probs)[0]


def test_the_bigram_is_a_distribution_with_room_for_unseen_pairs():
    assert np.isfinite(BIGRAM).all() and BIGRAM[1, 2] > BIGRAM[1, 1] and BIGRAM[0, 1] > BIGRAM[0, 2]
    assert np.exp(BIGRAM).sum(1) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("seed", "den_scale"), [(0, 1.0), (1, 1.0), (2, 0.6)])
def test_value_and_gradient_match_a_sum_over_all_paths(seed, den_scale):
    log_probs = random_log_probs(seed, 4, 5, 4).requires_grad_()
    actual = mmi.Mmi(BIGRAM, beam=100, den_scale=den_scale)(log_probs, LENGTHS, TRANSCRIPTS)
    rows = zip(log_probs, LENGTHS, TRANSCRIPTS, strict=True)
    exact = sum(brute_force(row[:length], tokens, den_scale) for row, length, tokens in rows)
    torch.testing.assert_close(
        with_gradient(actual, log_probs), with_gradient(exact, log_probs), atol=2e-5, rtol=1e-5
    )


def test_k2s_ctc_matches_torchs():
    logits = random_log_probs(0, 3, 40, 9).requires_grad_()
    lengths = [40, 31, 6]
    transcripts = [[3, 3, 8, 1, 5, 5, 5], [], [2, 7, 7]]
    actual = -mmi.ctc_scores(logits.log_softmax(-1), lengths, transcripts).sum()
    flat = torch.tensor(list(itertools.chain(*transcripts)))
    counts = list(map(len, transcripts))
    expected = F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), flat, lengths, counts, 0, "sum")
    torch.testing.assert_close(
        with_gradient(actual, logits), with_gradient(expected, logits), atol=2e-4, rtol=1e-5
    )


@pytest.mark.parametrize("max_states", [15_000_000, 600])
def test_a_pruned_loss_is_the_same_alone_and_in_a_batch(monkeypatch, max_states):
    monkeypatch.setattr(mmi, "_MAX_STATES", max_states)
    loss = mmi.Mmi(BIGRAM, beam=3, den_scale=1)
    lengths = [20, 30, 25, 9]
    log_probs = random_log_probs(0, 4, 30, 4).requires_grad_()
    rows = zip(log_probs, lengths, TRANSCRIPTS, strict=True)
    alone = sum(loss(row[None, :length], [length], [tokens]) for row, length, tokens in rows)
    together = loss(log_probs, lengths, TRANSCRIPTS)
    torch.testing.assert_close(with_gradient(together, log_probs), with_gradient(alone, log_probs))
    with torch.no_grad():
        assert loss(log_probs, lengths, TRANSCRIPTS) == together


def test_a_nan_and_a_transcript_that_is_too_long_are_not_hidden():
    loss = mmi.Mmi(BIGRAM, beam=8, den_scale=1)
    log_probs = random_log_probs(0, 1, 2, 4)
    assert not loss(log_probs, [2], [[1, 1]]).isfinite()
    log_probs[0, 1, 2] = float("nan")
    assert loss(log_probs, [2], [[1]]).isnan()


def test_a_batch_that_k2_has_no_memory_for_is_split_and_gives_the_same_update(tmp_path):
    expected_loss, expected_gradient, (all_ids,), errors = run_update()
    assert not errors

    done = subprocess.run(
        [sys.executable, "-c", SAVE_UPDATE, tmp_path / "update.pt"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"K2_MAX_CPU_MEM_ALLOCATE": "1000000"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    loss, gradient, micro_batches, errors = torch.load(tmp_path / "update.pt")
    assert errors and len(micro_batches) > 1
    for event, error in errors:
        assert event == "oom" and error.startswith("MemoryError: k2 has failed a check")
    assert list(itertools.chain(*micro_batches)) == all_ids
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert (gradient - expected_gradient).norm() < 1e-5 * expected_gradient.norm()
