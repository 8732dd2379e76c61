"""The counts are those of NIST's sclite, which Debian has in the package sctk."""

import os
import random
import re
import shutil
import subprocess

import pytest

from tests.scoring.support import score

WORDS = "ABCDE"  # With so few, many alignments are equally cheap.
COUNTS = ("words", "correct", "substitutions", "deletions", "insertions")


@pytest.fixture
def sclite(tmp_path):
    """Return a function that gives sclite's counts for each speaker."""
    program = ["sclite"] if shutil.which("sclite") else ["sctk", "sclite"]
    if not shutil.which(program[0]):
        assert not os.environ.get("ASR_TESTS_NEED_SCLITE"), "sclite is not installed"
        pytest.skip("needs sclite, from Debian's package sctk")

    def run(reference, hypothesis, *options):
        files = ["-r", reference, reference[-3:], "-h", hypothesis, hypothesis[-3:]]
        command = [*program, *files, "-i", "spu_id", "-f", "0", *options, "-o", "rsum", "stdout"]
        report = subprocess.check_output(command, cwd=tmp_path, text=True)
        rows = re.findall(r"\| *(s\d+) *\| *\d+ +(\d+) *\|((?: *\d+){4})", report)
        return {name: [int(words), *map(int, rest.split())] for name, words, rest in rows}

    return run


def counts_by_speaker(figures):
    speakers = {}
    for name, each in figures["speakers"].items():
        each["correct"] = each["words"] - each["substitutions"] - each["deletions"]
        speakers[name.rstrip("*")] = [each[key] for key in COUNTS]
    return speakers


def random_word(draw):
    word = draw.choice(WORDS)
    return f"({word})" if draw.random() < 0.1 else word


def random_text(draw, length, choices, depth=0):
    """Return words of which the share `choices` are alternatives, nested up to three deep."""
    parts = []
    for _ in range(length):
        if depth < 3 and draw.random() < choices:
            lengths = [draw.randint(0, 3) for _ in range(draw.randint(2, 3))]
            texts = [random_text(draw, each, choices, depth + 1) or "@" for each in lengths]
            parts.append("{ " + " / ".join(texts) + " }")
        else:
            parts.append(random_word(draw))
    return " ".join(parts)


def random_ctm_lines(draw, side, seconds):
    lines = []
    time = 0.0
    while time < seconds:
        if draw.random() < 0.15:
            lines.append(f"{side} * * <ALT_BEGIN>")
            for _ in range(draw.randint(2, 3)):
                words = [random_word(draw) for _ in range(draw.randint(0, 2))] or ["@"]
                lines += [f"{side} {time + n / 10:.2f} 0.20 {x}" for n, x in enumerate(words)]
                lines.append(f"{side} * * <ALT>")
            lines[-1] = f"{side} * * <ALT_END>"
        else:
            lines.append(f"{side} {time:.2f} 0.20 {random_word(draw)} 0.5")
        time += draw.choice([0.2, 0.3, 0.4, 1.0])
    return lines


@pytest.mark.parametrize("has_optional_words", [False, True])
@pytest.mark.parametrize("choices", [(0, 0), (0.2, 0), (0, 0.2), (0.2, 0.2)], ids=str)
def test_each_trn_utterance_has_sclites_counts(tmp_path, sclite, choices, has_optional_words):
    draw = random.Random(f"{choices} {has_optional_words}")
    refs, hyps = (
        "".join(f"{random_text(draw, draw.randint(0, 12), x)} (s{n}_1)\n" for n in range(150))
        for x in choices
    )
    options = ["--optional-words"] if has_optional_words else []
    result = score(tmp_path, *options, ref_trn=refs, hyp_trn=hyps)
    expected = sclite("ref.trn", "hyp.trn", *(["-D"] if has_optional_words else []))
    assert len(expected) == 150
    assert counts_by_speaker(result) == expected


@pytest.mark.parametrize("has_optional_words", [False, True])
def test_each_stm_segment_has_sclites_counts(tmp_path, sclite, has_optional_words):
    """Words lie before, between and after the segments, and on their very ends."""
    draw = random.Random(has_optional_words)
    stm = []
    ctm = []
    for side in ("call A", "call B", "talk A"):
        end = 1.0
        for _ in range(60):
            start = end + draw.choice([0, 0, 0.7])
            end = start + draw.randint(5, 30) / 10
            text = random_text(draw, draw.randint(0, 8), 0.2)
            if draw.random() < 0.1:
                text = "IGNORE_TIME_SEGMENT_IN_SCORING"
            stm.append(f"{side} s{len(stm)} {start:.2f} {end:.2f} <o> {text}")
        ctm += random_ctm_lines(draw, side, end + 2)
    options = ["--optional-words"] if has_optional_words else []
    result = score(tmp_path, *options, ref_stm="\n".join([*stm, ""]), hyp_ctm="\n".join([*ctm, ""]))
    # sclite looks for the mark of an ignored segment in capitals, and -s leaves the case alone.
    expected = sclite("ref.stm", "hyp.ctm", "-s", *(["-D"] if has_optional_words else []))
    assert len(expected) > 140
    assert counts_by_speaker(result) == expected


def test_long_lines_have_sclites_counts(tmp_path, sclite):
    """They are alike enough that only a narrow band of the table is filled."""
    draw = random.Random(0)
    refs = ""
    hyps = ""
    for number, choices in enumerate([0, 0.02, 0.02]):
        parts = [random_text(draw, 1, choices) for _ in range(300)]
        changed = [random_text(draw, draw.randint(0, 2), choices) for _ in parts]
        mixed = [x if draw.random() < 0.85 else y for x, y in zip(parts, changed, strict=True)]
        refs += f"{' '.join(parts)} (s{number}_1)\n"
        hyps += f"{' '.join(mixed)} (s{number}_1)\n"
    result = score(tmp_path, ref_trn=refs, hyp_trn=hyps)
    assert counts_by_speaker(result) == sclite("ref.trn", "hyp.trn")
