import json

import numpy as np
import pytest
import soundfile
import torch

from asr_core.corpora import ReadOptions
from asr_core.corpora.utterance import Utterance
from asr_core.decoding.forced import Scores
from asr_core.inference import Recognizer
from asr_core.inference.align.audit import Auditor
from asr_core.inference.align.scorers import FrameScorer
from asr_core.inference.align.timeline import Timeline
from asr_core.inference.offline.batched_runner import WindowOutput
from asr_core.inference.windows.cutting import Window
from asr_core.tokenizer import TextConfig, Tokenizer
from tests.corpora.support import prepared, samples_of, spans, table_of
from tests.inference.beeping import RATE, say, sentences
from tests.support import asr


def test_wrong_transcripts_come_first_and_the_cleaned_table_has_the_rest(tmp_path, trained):
    said = [*sentences(11, words=(4, 6)), "DO RE MI FA DO", " ".join(sentences(9))]
    rows = [
        {"file": f"{n}.wav", "sentence": f"{x.lower()}.", "topic": n} for n, x in enumerate(said)
    ]
    for row, text in zip(rows, said, strict=True):
        soundfile.write(tmp_path / row["file"], say(text), RATE)
    wrong = {2: said[7], 7: said[2], 4: "", 5: "DO RE " * 50, 11: "DO RE MI FA RE"}
    for number, text in wrong.items():
        rows[number]["sentence"] = text
    (tmp_path / "9.wav").write_text("no audio")
    command = ["audit", trained.exp_dir, table_of(tmp_path, *rows)]
    assert "--cleaned" in asr(*command, "--max-misfit=1", expect=2)
    write_cleaned_table = ["--cleaned"]
    printed, summary = asr(
        *command, "--format=json", *write_cleaned_table, tmp_path / "new/a.csv"
    ).splitlines()
    lost, *found = json.loads(printed)["utterances"]
    assert (lost["id"], lost["misfit"]) == ("9", None) and "9.wav" in lost["problem"]
    assert {int(x["id"]) for x in found[:5]} == wrong.keys() and found[0]["id"] == "5"
    assert all(each["heard"] == said[int(each["id"])] for each in found)
    assert found[4]["id"] == "11" and found[4]["worst"][0] < 2.25 < found[4]["worst"][1]
    assert "left out 5 with a misfit above 0.1" in summary
    assert "Of 12 utterances" in summary and "1 more could not be checked. Wrote 7" in summary

    cleaned = prepared(tmp_path / "new/a.csv")
    kept = [0, 1, 3, 6, 8, 10, 12]
    assert [(x[0], x[3]) for x in spans(cleaned)] == [(str(n), f"{said[n]}.") for n in kept]
    assert cleaned.about(2).columns == {"topic": "3"}
    assert rows[3]["sentence"] in (tmp_path / "new/a.csv").read_text()
    assert "exists" in asr(*command, *write_cleaned_table, tmp_path / "list.csv", expect=2)
    table = asr(*command, "--top=2").splitlines()
    assert len(table) == 5 and "not checked" in table[2] and said[5] in table[3]


@pytest.mark.parametrize("source", ["call.wav", "cat call.wav |", "wav.ark:2"])
def test_a_cleaned_table_leads_to_the_same_samples(tmp_path, trained, source, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sides = np.column_stack([say("DO RE MI FA DO RE"), say("FA MI MI DO RE FA")])
    soundfile.write("call.wav", sides, RATE)
    (tmp_path / "wav.ark").write_bytes(b"c " + (tmp_path / "call.wav").read_bytes())
    (kaldi := tmp_path / "kaldi").mkdir()
    (kaldi / "wav.scp").write_text(f"c {source}\n")
    (kaldi / "segments").write_text("a c 0 1.5 0\nb c 1.0000625 3 1\n")
    (kaldi / "text").write_text("a DO RE MI\nb MI DO RE FA\n")
    (kaldi / "utt2spk").write_text("a left\nb right\n")
    options = ReadOptions(allow_commands=True)
    found = Recognizer(trained.exp_dir).audit(kaldi, options, cleaned="cleaned.csv", max_misfit=1)
    assert [each.heard == each.text for each in found] == [True, True]
    before = prepared(kaldi, allow_commands=True)
    after = prepared(tmp_path / "cleaned.csv")
    for row in (0, 1):
        assert after.about(row)[:2] == before.about(row)[:2] and after.id(row) == before.id(row)
        assert np.array_equal(samples_of(after, row), samples_of(before, row))
    assert (tmp_path / "cleaned-audio").exists() == (source != "call.wav")


def test_a_manifest_without_anything_to_check_is_refused_and_nothing_is_written(tmp_path, trained):
    table = table_of(
        tmp_path, {"path": "a.wav", "text": "你好"}, {"path": "lost.wav", "text": "DO"}
    )
    write_cleaned_table = ["--max-misfit=1", "--cleaned", tmp_path / "a.csv"]
    printed = asr("audit", trained.exp_dir, table, *write_cleaned_table, expect=2)
    assert "no utterance that can be checked (lost, for one" in printed
    assert list(tmp_path.iterdir()) == [table]
    for name in ("a.wav", "lost.wav"):
        soundfile.write(tmp_path / name, say("DO RE"), RATE)
    foreign, other = Recognizer(trained.exp_dir).audit(table)
    assert "can spell none of its words" in foreign.problem and other.heard == "DO RE"


def test_a_space_that_the_model_puts_after_its_last_word_is_no_misfit():
    tokenizer = Tokenizer.from_symbols([*"\u2581NO"])
    space, n, o = map(tokenizer.pieces.index, "\u2581NO")
    log_probs = (20.0 * torch.eye(6)[[0, n, o, 0, space, 0]]).log_softmax(-1)
    (scores,) = Scores.from_batch(log_probs[None], [6])
    timeline = Timeline.of([WindowOutput(Window(0, 600, 0, np.zeros(600), 1000), scores)])
    auditor = Auditor(FrameScorer(None, tokenizer, TextConfig()))
    right, wrong = (auditor._score(Utterance("a", None, x), timeline) for x in ("NO", "ON"))
    assert right.misfit == 0 and wrong.misfit > 1
