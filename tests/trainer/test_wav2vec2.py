import re
import shutil
import sys

import pytest
import soundfile
import transformers
from safetensors.torch import load_file

from asr_core import layers
from asr_core.inference import Recognizer
from asr_core.models.loading import find_model
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.seams import train_with
from tests.speech import audio_of, write_part
from tests.support import Run, asr, assert_identical, assert_same_objective


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return write_wav2vec2(tmp_path_factory.mktemp("wav2vec2"))


def fine_tune(folder, corpus, pretrained, **overrides):
    options = {"+exp": "wav2vec2", "model__pretrained": pretrained, "model__freeze_updates": 4}
    options |= {"optim__lr": 1e-3, "schedule__warmup_steps": 1}
    return Run(folder, corpus, **options | overrides)


def test_a_resume_across_the_unfreezing_is_exact_and_needs_no_pretrained_files(
    tmp_path, corpus, pretrained
):
    own = shutil.copytree(pretrained, tmp_path / "pretrained")
    options = {"model__head": "own", "model__layer_drop": 0.4, "optim": "adamw"}
    reference = fine_tune(tmp_path / "reference", corpus, own, **options).here()
    run = fine_tune(tmp_path, corpus, own, checkpoint__keep_last=9, **options).here(
        train__max_steps=0
    )
    shutil.rmtree(own)
    assert_identical(run.here(train__max_steps=4).here(train__max_steps=6).here(), reference)

    def changed(step):
        start = run.tensors(step=0)
        later = run.tensors(step=step)
        return {name for name in start if not start[name].equal(later[name])}

    assert changed(4) == {"ctc_output.weight", "ctc_output.bias"}  # nothing else has even decayed
    assert any("encoder.layers" in name for name in changed(8))
    assert not any("feature_extractor" in name for name in changed(8))
    assert run.here("decode.py").result("greedy")["utterances"] == 5


def test_layers_that_ranks_drop_in_turn_hang_nobody_and_are_not_stepped(
    tmp_path, corpus, pretrained
):
    run = fine_tune(tmp_path, corpus, pretrained, model__layer_drop=0.7, model__freeze_updates=1)
    state = run.train(distributed__nproc=2).tensors("optimizer")
    steps = [state[f"wav2vec2.encoder.layers.{n}.layer_norm.bias/step"] for n in range(3)]
    assert state["wav2vec2.encoder.layer_norm.bias/step"] == 7 and 0 < sum(steps) < 21


def test_another_seed_drops_other_layers(tmp_path, corpus):
    deep = write_wav2vec2(tmp_path / "deep", num_hidden_layers=8)
    options = {"model__layer_drop": 0.5, "model__freeze_updates": 0, "train__max_steps": 1}
    options |= {"memory__preflight": False}
    runs = (fine_tune(tmp_path / str(x), corpus, deep, seed=x, **options).here() for x in (1, 2))
    states = (run.tensors("optimizer") for run in runs)
    first, second = ({key for key, x in state.items() if x.any()} for state in states)
    assert first != second


def test_the_memory_jump_at_unfreezing_is_survived(tmp_path):
    write_part(tmp_path / "corpus/train", [3.0, 3.1, 3.2, 12.0])
    write_part(tmp_path / "corpus/dev", [2.0], speaker=2)
    wide = write_wav2vec2(tmp_path / "wide", intermediate_size=4096, num_hidden_layers=10)
    options = {"model__dropout": 0, "model__freeze_updates": 1, "train__max_steps": 2}
    options |= {"train__batch_seconds": 200, "train__micro_batch_seconds": 13}
    options |= {"memory__preflight": False, "memory__wait_seconds": 1}
    # Any cap turns oneDNN off, which rounds differently. So the reference has one, out of reach.
    roomy = options | {"memory__limit_mb": 4000}
    reference = fine_tune(tmp_path / "reference", tmp_path / "corpus", wide, **roomy).train()
    assert reference.column("oom_retries") == [0, 0]
    frozen, thawed = reference.column("peak_memory_mb")
    assert thawed > frozen + 100
    run = fine_tune(tmp_path, tmp_path / "corpus", wide, memory__limit_mb=frozen + 40, **options)
    assert [min(1, retries) for retries in run.train().column("oom_retries")] == [0, 1]
    # The longest utterance fails even alone, and so needs recomputation.
    assert 12.0 in [event["seconds"] for event in run.events("oom")]
    assert not run.events("set_aside")
    assert_same_objective(run, reference)


@pytest.mark.parametrize(
    ("family", "head", "rank"),
    [
        ("Wav2Vec2", "new", 0),
        ("Wav2Vec2", "own", 2),
        ("Hubert", "own", 0),
        ("WavLM", "new", 0),
    ],
)
def test_each_family_resumes_exactly_and_transformers_hears_the_same_in_its_export(
    tmp_path, corpus, family, head, rank
):
    pretrained = write_wav2vec2(tmp_path / "pretrained", f"{family}ForCTC")
    options = {"model__head": head, "model__freeze_updates": 0, "model__lora_rank": rank}
    options |= {"train__max_steps": 2, "optim__lr": 1e-3 if rank else 1e-6}
    run = fine_tune(tmp_path, corpus, pretrained, **options).here(train__max_steps=1).here()
    assert_identical(run, fine_tune(tmp_path / "reference", corpus, pretrained, **options).here())
    assert not run.events("repair") and run.column("grad_norm")[1] > 0
    stateful = {key.rpartition("/")[0] for key in run.tensors("optimizer")}
    frozen = "feature_extractor" if not rank else r"wav2vec2(?!.*lora_)"
    assert stateful == {name for name in run.tensors() if not re.search(frozen, name)}
    asr("export", run.exp_dir, tmp_path / "exported")
    model = transformers.AutoModelForCTC.from_pretrained(tmp_path / "exported").eval()
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "exported")
    path = audio_of(corpus, "2-1-0004")
    audio = processor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
    heard = processor.decode(model(audio.input_values).logits[0].argmax(-1))
    expected = re.sub("</?s>", "", heard).split()
    assert asr("transcribe", run.exp_dir, path).split()[1:] == expected != []
    names = [run.exp_dir, tmp_path / "exported"]
    ours, again = (Recognizer(name).recognize(path) for name in names)
    assert [word[:3] for word in again.words] == [word[:3] for word in ours.words]
    loaded = [find_model(name).load(trust_code=False, weights=None) for name in names]
    assert loaded[0].tokenizer.encode("DO RE") == loaded[1].tokenizer.encode("DO RE")
    assert "in use" in asr("export", run.exp_dir, tmp_path / "exported", expect=2)


def test_an_export_keeps_the_text_rules_and_the_normalisation_of_its_run(tmp_path, corpus):
    source = write_wav2vec2(tmp_path / "source", norm="layer")
    (source / "preprocessor_config.json").write_text('{"do_normalize": false}')
    (tmp_path / "pairs").write_text("2\tre\n")
    options = {"text__case": "lower", "text__replace": tmp_path / "pairs"}
    run = fine_tune(tmp_path, corpus, source, features__normalize="utterance", **options)
    asr("export", run.here(train__max_steps=1).exp_dir, tmp_path / "exported")
    audio = audio_of(corpus, "2-1-0004")
    ours = Recognizer(run.exp_dir)
    again = Recognizer(tmp_path / "exported")
    assert again.transcribe(audio) == ours.transcribe(audio) != ""
    loaded = find_model(tmp_path / "exported").load(trust_code=False, weights=None)
    assert loaded.text.normalize("DO 2") == "do re"
    assert str(tmp_path) not in (tmp_path / "exported/config.json").read_text()


def test_adapters_start_on_a_full_run_and_are_never_dropped_unasked(tmp_path, corpus, pretrained):
    full = fine_tune(tmp_path / "full", corpus, pretrained).here(train__max_steps=1)
    options = {"model__lora_rank": 2, "train__ema_decay": 0.5, "model__freeze_updates": 0}
    options |= {"checkpoint__finetune_from_model": full.exp_dir, "optim": "custom"}
    run = fine_tune(tmp_path, corpus, pretrained, optim__target="torch.optim.Adagrad", **options)
    ours = run.here(train__max_steps=1).here(train__max_steps=2).tensors()
    theirs = full.tensors()
    assert [x for x in theirs if not ours[x].equal(theirs[x])] == [
        "ctc_output.bias",
        "ctc_output.weight",
    ]
    assert all("lora_" in key or "ctc_" in key for key in run.tensors("optimizer"))
    asr("export", run.exp_dir, tmp_path / "exported")
    other = fine_tune(tmp_path / "other", corpus, pretrained)
    assert "(removed)" in other.here(expect=2, checkpoint__finetune_from_model=run.exp_dir).output
    assert "asr export" in other.here(expect=2, model__pretrained=run.exp_dir).output


def test_thawing_what_was_frozen_for_the_whole_run_is_refused(tmp_path, corpus, pretrained):
    def thaw(trainer, metrics):
        trainer.model.requires_grad_(True)

    run = train_with(fine_tune(tmp_path, corpus, pretrained), after_step=thaw, expect=2)
    assert "conv.weight was frozen for the whole run" in run.output


def test_what_a_recipe_freezes_itself_or_thaws_by_the_step_is_trained_later(
    tmp_path, corpus, pretrained
):
    def edit(model):
        def set_step(step):
            model.current_step = step
            if step > 1:
                model.wav2vec2.requires_grad_(True)

        model.set_step = set_step
        model.wav2vec2.requires_grad_(False)
        layers.freeze(model.ctc_output.bias)

    options = {"model__freeze_updates": 0, "model__dropout": 0, "memory__preflight": False}
    run = train_with(
        fine_tune(tmp_path, corpus, pretrained, train__max_steps=2, **options), model=edit
    )
    steps = {key: x for key, x in run.tensors("optimizer").items() if key.endswith("/step")}
    assert steps.pop("ctc_output.weight/step") == 2 and "ctc_output.bias/step" not in steps
    assert steps["wav2vec2.feature_extractor.conv_layers.0.conv.weight/step"] == 1
    assert steps["wav2vec2.encoder.layer_norm.bias/step"] == 1


def test_an_export_has_the_moving_average_unless_asked_for_the_raw_weights(
    tmp_path, corpus, pretrained
):
    run = fine_tune(tmp_path, corpus, pretrained, train__ema_decay=0.9).here(train__max_steps=2)
    assert "moving average at step 2" in asr("export", run.exp_dir, tmp_path / "ema")
    asr("export", run.exp_dir, tmp_path / "model", "--weights", "raw")
    heads = {name: run.tensors(name)["ctc_output.weight"] for name in ("ema", "model")}
    assert not heads["ema"].equal(heads["model"])
    for name, head in heads.items():
        assert load_file(tmp_path / name / "model.safetensors")["lm_head.weight"].equal(head)


def test_an_export_names_a_damaged_checkpoint_and_the_step_that_it_takes(
    tmp_path, corpus, pretrained, caplog
):
    run = fine_tune(tmp_path, corpus, pretrained, checkpoint__every_steps=1)
    (run.here(train__max_steps=2).checkpoint(2) / "model.safetensors").write_bytes(b"torn")
    assert "Wrote step 1 " in asr("export", run.exp_dir, tmp_path / "exported")
    assert "step-00000002 is damaged" in caplog.text


def test_settings_that_do_not_suit_the_model_are_refused(tmp_path, corpus, pretrained, monkeypatch):
    run = fine_tune(tmp_path, corpus, pretrained)
    assert "must be 16000" in run.here(expect=2, features__sampling_rate=8000).output
    assert "add +exp=wav2vec2" in run.here(expect=2, **{"+exp": "tiny"}).output
    assert (
        "0 without model.pretrained"
        in Run(tmp_path, corpus).here(expect=2, model__lora_rank=2).output
    )
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install '.[lora]'" in run.here(expect=2, model__lora_rank=2).output
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[pretrained]'" in run.here(expect=2).output
