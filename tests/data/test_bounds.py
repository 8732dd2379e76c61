"""Training data that are mostly blank or left out are refused, and a drawn dev set is fair."""

import shutil

import pytest

from asr_core.data import Augmentation, DataConfig, Utterance, prepare_training
from asr_core.errors import Refused
from asr_core.tokenizer import TokenizerConfig
from tests.speech import audio_of
from tests.support import FIXTURES, ROOT, Run

CHARACTERS = TokenizerConfig("char")
IN_DEV = "1-1-0012"
SMALL = {"model__decoder_layers": 0}


def tones(corpus, texts):
    """The first lasts 1 s, and each of the others 0.05 s longer than the one before."""
    return [Utterance(f"u{n}", audio_of(corpus, f"1-1-{n:04d}"), x) for n, x in enumerate(texts)]


def prepare(folder, train, tokenizer=CHARACTERS, **options):
    config = DataConfig(prepared_dir=str(folder), **options)
    how = {"augmentation": Augmentation(), "frame_rate": 25}
    return prepare_training(config, tokenizer, train=train, dev=train[:1], **how).train


def table_run(folder, corpus, recipe=ROOT / "recipes/custom", blank=0):
    shutil.copytree(corpus / "train/1/1", folder / "tones")
    lines = (folder / "tones/1-1.trans.txt").read_text().splitlines()
    rows = (f"{x[:8]}.flac,{x[9:] if n >= blank else ''}\n" for n, x in enumerate(lines))
    (folder / "tones/all.csv").write_text("path,text\n" + "".join(rows))
    lists = {"data__train": "[tones/all.csv]", "data__dev": None, "data__test": None}
    return Run(folder, None, recipe / "train.py", train__max_steps=1, **lists, **SMALL)


def test_empty_texts_are_refused_above_their_bound_unless_no_text_is_used(tmp_path, corpus):
    assert len(prepare(tmp_path, tones(corpus, ["DO"] * 8 + [""] * 2))) == 10
    train = tones(corpus, ["DO"] * 7 + [""] * 3)
    with pytest.raises(Refused, match=r"3 of the 10 .* u7.*data\.max_empty"):
        prepare(tmp_path, train)
    assert len(prepare(tmp_path, train, max_empty=0.3)) == 10
    assert len(prepare(tmp_path, tones(corpus, [""] * 10), tokenizer=None)) == 10


def test_the_hours_left_out_are_counted_by_cause_and_refused_above_their_bound(tmp_path, corpus):
    train = tones(corpus, ["DO", "DO", "DO RE MI " * 9, "DO"])
    train += [Utterance("lost", corpus / "lost.flac", "DO")]
    train += [Utterance("stated", corpus / "lost.flac", "DO", duration=2.0)]
    with pytest.raises(Refused, match=r"72% of the training hours.*data\.max_left_out"):
        prepare(tmp_path, train, max_seconds=1.12)
    hours = prepare(tmp_path, train, max_seconds=1.12, max_left_out=0.75).hours_left_out
    assert {cause: 3600 * x for cause, x in hours.items()} == pytest.approx(
        {
            "outside the duration limits": 1.15,
            "text too long for its audio": 1.1,
            "missing audio": 1.05 + 2.0,
        }
    )


def test_both_scripts_refuse_and_a_run_goes_on_under_other_bounds(tmp_path, corpus):
    run = table_run(tmp_path, corpus, blank=12)
    for script in ("prepare.py", "train.py"):
        assert "data.max_empty" in run.here(script, 2, run.script.parent).output
    short = {"data__max_empty": 1, "data__max_seconds": 1.9}
    assert "data.max_left_out" in run.here(expect=2, **short).output
    run.here(data__max_left_out=0.5, **short)
    run.here(train__max_steps=2, data__max_seconds=1.9, data__max_empty=0, data__max_left_out=0)
    assert run.column("step") == [1, 2] and not run.events("data_changed")


@pytest.mark.parametrize("recipe", [ROOT / "recipes/custom", FIXTURES / "recipes-0.9.0/custom"])
def test_missing_audio_is_left_out_of_a_drawn_dev_set(tmp_path, corpus, recipe):
    run = table_run(tmp_path, corpus, recipe)
    (tmp_path / f"tones/{IN_DEV}.flac").unlink()
    assert f"dev: left out {IN_DEV}" in run.here().output
    run.here("decode.py", recipe=recipe)
    assert len(run.hypotheses("greedy")) == 1 and IN_DEV not in run.hypotheses("greedy")
    assert not run.events("not_decoded")
    assert run.result("greedy")["wer"] == run.state()["dev"]["wer"]


def test_the_best_score_of_a_former_dev_set_does_not_stay_best(tmp_path, corpus):
    run = Run(tmp_path, corpus, **SMALL).here(train__max_steps=1)
    run.here(train__max_steps=2, data__dev="[train]")
    assert {best["step"] for best in run.state()["best"].values()} == {2}
    assert len(run.events("data_changed")) == 1 and run.state()["progress"]["update"] == 2
