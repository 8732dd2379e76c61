"""What is made to be handed on names no path, and still works."""

import shutil
import stat

import pytest
import sentencepiece

from asr_core.checkpoint.format import Checkpoint
from asr_core.inference import Recognizer, load_model
from tests.inference.beeping import RATE, say
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.support import ROOT, Run, asr, edit
from tests.trainer.direct import DirectRun

SECRET = "clinic-x"


def assert_names_no_path(folder, tmp_path):
    for path in folder.iterdir():
        for name in (SECRET, tmp_path, ROOT, "site-packages"):
            assert str(name).encode() not in path.read_bytes(), (path, name)


def test_an_export_and_an_average_name_no_path_and_still_work(tmp_path, corpus, unbroken):
    home = tmp_path / SECRET
    shutil.copytree(corpus / "dev", home / "corpus/dev")
    for part in ("a", "b"):
        shutil.copytree(corpus / "train", home / f"corpus/{SECRET}-{part}")
    shutil.rmtree(home / f"corpus/{SECRET}-b/1")
    shutil.copytree(corpus / "dev/2", home / f"corpus/{SECRET}-b/2")
    run = Run(home, home / "corpus", train__max_steps=2, checkpoint__every_steps=1).here(
        data__train=f"[{SECRET}-a,{SECRET}-b]",
        data__weights="[1,2]",
        decode__lm=f"{SECRET}.arpa",
        checkpoint__finetune_from_model=shutil.copytree(unbroken.checkpoint(), home / "first"),
    )
    asr("export", run.exp_dir, tmp_path / "export")
    asr("average", run.exp_dir, "--last=2", "-o", tmp_path / "average")
    expected = Recognizer(run.exp_dir).recognize(say("DO RE MI"), RATE)
    shutil.rmtree(home)
    assert Recognizer(tmp_path / "export").recognize(say("DO RE MI"), RATE) == expected

    for name in ("export", "average"):
        assert_names_no_path(tmp_path / name, tmp_path)
        assert "whole" in asr("inspect", tmp_path / name)
        recipient = Run(tmp_path / f"decoding-{name}", corpus)
        shutil.copytree(tmp_path / name, recipient.checkpoint(2))
        shutil.copy(tmp_path / name / "config.yaml", recipient.exp_dir)
        recipient.overrides = {
            k: x for k, x in recipient.overrides.items() if k.startswith(("exp", "data"))
        }
        assert recipient.here("decode.py").result("greedy")["utterances"] == 5
    tuned = DirectRun(
        tmp_path / "tuning", corpus, checkpoint__finetune_from_model=tmp_path / "export"
    )
    assert tuned.here(train__max_steps=1).steps == [1]


def test_a_tokenizer_forgets_the_files_that_it_was_trained_from(tmp_path, unbroken):
    texts = tmp_path / f"{SECRET}.txt"
    texts.write_text("DO RE MI FA\n")
    checkpoint = shutil.copytree(unbroken.checkpoint(), tmp_path / "step")
    prefix = tmp_path / SECRET
    sentencepiece.SentencePieceTrainer.train(
        input=texts,
        model_prefix=prefix,
        model_type="char",
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    edit(checkpoint, "tokenizer.model", lambda path: shutil.copy(f"{prefix}.model", path))
    (tmp_path / "exp/checkpoints").mkdir(parents=True)
    checkpoint = checkpoint.rename(tmp_path / "exp/checkpoints/step-00000008")
    asr("average", tmp_path / "exp", "--last=1", "-o", tmp_path / "out")
    assert_names_no_path(tmp_path / "out", tmp_path)
    assert Checkpoint(tmp_path / "out").pieces == Checkpoint(checkpoint).pieces


@pytest.mark.usefixtures("umask")
def test_no_format_names_a_pretrained_models_folder_or_ignores_the_umask(tmp_path, corpus):
    folder = write_wav2vec2(tmp_path / SECRET, num_hidden_layers=1)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("{", f'{{"_name_or_path": "{folder}",', 1))
    run = Run(tmp_path, corpus, model__pretrained=folder, train__max_steps=1)
    run.here(**{"+exp": "wav2vec2"})
    shutil.rmtree(folder)
    for kind in ("plain", "transformers"):  # tests/inference/test_export.py has ONNX.
        asr("export", run.exp_dir, tmp_path / kind, "--format", kind)
        assert_names_no_path(tmp_path / kind, tmp_path)
        assert {stat.S_IMODE(x.stat().st_mode) for x in (tmp_path / kind).iterdir()} == {0o640}
    exported = load_model(tmp_path / "plain")
    assert exported.ctc_output.weight.equal(run.tensors()["ctc_output.weight"])


def test_an_export_gives_the_weights_that_are_asked_for_or_refuses(tmp_path, corpus):
    run = DirectRun(tmp_path, corpus, train__max_steps=2, train__ema_decay=0.5).here()
    for held, other, file in (("ema", "raw", "ema"), ("raw", "ema", "model")):
        asr("export", run.exp_dir, tmp_path / held, "--weights", held)
        for asked in (held, None):
            loaded = load_model(tmp_path / held, weights=asked)
            assert loaded.norm.bias.equal(run.tensors(file)["norm.bias"])
        again = ["export", tmp_path / held, tmp_path / "again", "--weights", other]
        assert "moving average" in asr(*again, expect=2)


def test_what_a_copied_recipe_has_published_can_be_exported_again(tmp_path, unbroken):
    checkpoint = shutil.copytree(unbroken.checkpoint(), tmp_path / "exp/checkpoints/step-00000008")

    def rename_recipe(path):
        path.write_text(path.read_text().replace("recipe: librispeech", f"recipe: {SECRET}"))

    edit(checkpoint, "config.yaml", rename_recipe)
    assert Checkpoint(checkpoint).config["recipe"] == SECRET
    asr("average", tmp_path / "exp", "--last=1", "-o", tmp_path / "average")
    asr("export", tmp_path / "average", tmp_path / "once")
    asr("export", tmp_path / "once", tmp_path / "twice")
    assert Checkpoint(tmp_path / "twice").config == Checkpoint(tmp_path / "average").config
    assert_names_no_path(tmp_path / "twice", tmp_path)
