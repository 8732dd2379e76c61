import re
import shutil

import pytest
import torch
import transformers

from asr_core.inference import load_model
from asr_core.models.encoders.fairseq.tensors import from_fairseq_name
from tests.models.small_wav2vec2 import write_wav2vec2
from tests.models.support import FAIRSEQ, as_fairseq, fp16_run, needs_fairseq
from tests.speech import SPEECH, needs_speech, write_part
from tests.support import (
    ROOT,
    Run,
    asr,
    assert_identical,
    assert_same_objective,
    kill_job,
    pretraining,
)
from tests.trainer.test_wav2vec2 import fine_tune

CUSTOM = ROOT / "recipes" / "custom"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = write_wav2vec2(tmp_path_factory.mktemp("model"), "Wav2Vec2ForPreTraining")
    return as_fairseq(folder, "Wav2Vec2ForPreTraining")


@pytest.fixture(scope="module")
def file(tmp_path_factory, weights):
    torch.save(fp16_run(weights, lr=[0.123]), path := tmp_path_factory.mktemp("fairseq") / "a.pt")
    return path


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, corpus):
    options = {"model__dropout": 0, "data__crop_seconds": 1.2, "train__max_steps": 3}
    return pretraining(tmp_path_factory.mktemp("pretrained"), corpus, **options).here()


def test_restore_file_takes_step_schedule_and_moments_and_rebuilds_the_maximum(
    tmp_path, corpus, weights, file
):
    options = {"checkpoint__restore_file": file, "optim__amsgrad": True, "optim__lr": 0.01}
    options |= {"schedule__warmup_steps": 5, "schedule__decay_steps": 10}
    run = pretraining(tmp_path, corpus, **options).here(train__max_steps=7)
    state = run.tensors("optimizer")
    ours = run.tensors()
    for name, tensor in weights.items():
        assert ours[name := from_fairseq_name(name)].equal(tensor.half().float())
        assert state[f"{name}/exp_avg"].equal(tensor / 1000) and state[f"{name}/step"] == 7
        assert state[f"{name}/max_exp_avg_sq"].equal(tensor.square())
    for words in ("optim.lr: 0.01 (fairseq: 0.123)", "max_exp_avg_sq starts from exp_avg_sq"):
        assert words in run.output
    assert run.state()["schedule"] == {"steps": 7, "epoch": 2}
    run.here(train__max_steps=9)
    assert run.column("step") == [8, 9] and run.column("lr") == pytest.approx([0.007, 0.006])
    assert len(run.events("restore")) == 1 and run.state()["meters"]["wall_seconds"] > 600


@pytest.mark.parametrize("reset", ["optimizer", "lr_scheduler", "dataloader", "meters", "all"])
def test_each_reset_drops_its_own_part_of_a_fairseq_file(tmp_path, corpus, file, reset):
    options = {"checkpoint__restore_file": file, f"checkpoint__reset_{reset}": True}
    options = {"checkpoint__finetune_from_model": file} if reset == "all" else options
    step = 0 if reset == "all" else 7
    state = (run := pretraining(tmp_path, corpus, **options).here(train__max_steps=step)).state()
    kept = {
        "optimizer": bool(run.tensors("optimizer")["project_q.bias/step"]),
        "lr_scheduler": bool(state["schedule"]["steps"]),
        "meters": bool(state["meters"]["wall_seconds"]),
    }
    assert kept == {name: reset not in (name, "all") for name in kept}
    assert (state["progress"]["step"], state["progress"]["epoch"]) == (step, 0)


def test_a_restore_that_could_not_go_on_is_refused_with_its_remedy(tmp_path, corpus, weights, file):
    run = pretraining(tmp_path, corpus, checkpoint__restore_file=file, train__max_steps=9)
    odd = fp16_run(weights)
    odd["last_optimizer_state"]["state"][0]["exp_avg"] = torch.ones(5)
    torch.save(odd, tmp_path / "odd.pt")
    for overrides, words in [
        ({"train__max_steps": 6}, "past train.max_steps=6"),
        ({"schedule__warmup_steps": 2, "schedule__decay_steps": 3}, "rate is 0"),
        ({"optim": "madam"}, "checkpoint.reset_optimizer=true"),
        ({"checkpoint__restore_file": "odd.pt"}, "it has 5 values.*reset_optimizer=true"),
    ]:
        assert re.search(words, run.here(expect=2, **overrides).output), run.output
    assert (
        "Add +exp=wav2vec2"
        in Run(tmp_path, corpus).here(expect=2, checkpoint__restore_file=file).output
    )
    output = fine_tune(tmp_path, corpus, file).here(expect=2, checkpoint__restore_file=file).output
    assert "use checkpoint.finetune_from_model" in output


@needs_fairseq
def test_a_fine_tuned_file_goes_on_with_its_own_letters_and_moments(tmp_path, corpus):
    options = {"checkpoint__restore_file": FAIRSEQ / "finetuned-ctc.pt", "text__case": "lower"}
    run = fine_tune(tmp_path, corpus, "no/such-model", train__max_steps=601, **options).here()
    assert run.column("step") == [601] and not run.events("repair")
    assert run.tensors("optimizer")["ctc_output.bias/step"] == 601
    assert run.tensors()["ctc_output.bias"].shape == (31,)
    assert run.here("decode.py").hypotheses("greedy")["2-1-0004"].islower()


@needs_fairseq
@needs_speech
def test_xlsr_goes_on_at_step_21_on_real_speech_and_resumes_exactly_after_a_kill(tmp_path):
    options = {"checkpoint__restore_file": FAIRSEQ / "xlsr-cfg.pt", "checkpoint__every_steps": 2}
    options |= {"data__train": f"[{SPEECH / 'an4/wav/an4_clstk/fash'}]", "data__dev": "[]"}
    options |= {"data__crop_seconds": 2, "script": CUSTOM / "pretrain.py"}
    run = pretraining(tmp_path / "killed", tmp_path, **options)
    process = run.start(train__max_steps=10_000)
    run.wait_for_step(5, process)
    kill_job(process)
    last = run.metrics[-1]["step"] + 3
    reference = pretraining(tmp_path / "unbroken", tmp_path, **options).here(train__max_steps=last)
    assert_identical(run.here(train__max_steps=last), reference)
    assert run.column("step") == list(range(21, last + 1)) and run.events("resume")


def test_ranks_shards_and_splits_give_the_same_updates(tmp_path, corpus, pretrained):
    run = pretraining(
        tmp_path, corpus, model__dropout=0, data__crop_seconds=1.2, train__max_steps=3
    )
    run.train(distributed__nproc=2, distributed__shard_optimizer=True, train__micro_batch_seconds=2)
    assert_same_objective(run, pretrained)
    for name in ("accuracy", "code_perplexity", "prob_perplexity", "diversity_loss"):
        assert run.column(name) == pytest.approx(pretrained.column(name), rel=1e-3, abs=1e-5)
    diversities = [1 - x / 24 for x in run.column("prob_perplexity")]
    assert run.column("diversity_loss") == pytest.approx([0, *diversities[:-1]], abs=1e-5)


@pytest.mark.long
@needs_fairseq
def test_a_real_cap_changes_no_update(tmp_path):
    write_part(tmp_path / "corpus/train", [6 + 0.1 * n for n in range(16)])
    write_part(tmp_path / "corpus/dev", [2.0], speaker=2)
    options = {"checkpoint__restore_file": FAIRSEQ / "xlsr-cfg.pt", "model__dropout": 0}
    options |= {"train__batch_seconds": 120, "train__micro_batch_seconds": 130}
    options |= {"train__max_steps": 22, "memory__preflight": False}
    # Any cap makes a process give memory back sooner. So the reference has one, out of reach.
    reference = pretraining(tmp_path / "reference", tmp_path / "corpus", **options)
    reference.train(memory__limit_mb=4000)
    cap = min(reference.column("peak_memory_mb")) - 60
    run = pretraining(tmp_path, tmp_path / "corpus", memory__limit_mb=cap, **options).train()
    assert run.events("oom") and not run.events("set_aside")
    assert_same_objective(run, reference)


@pytest.mark.parametrize("key", ["model__pretrained", "checkpoint__finetune_from_model"])
def test_a_pretraining_run_is_fine_tuned_and_then_no_longer_needed(
    tmp_path, corpus, pretrained, key
):
    source = shutil.copytree(pretrained.exp_dir, tmp_path / "source")
    run = fine_tune(tmp_path, corpus, "no/such-model", **{key: source}).here(train__max_steps=0)
    ours = run.tensors()
    theirs = pretrained.tensors()
    assert {name for name in ours if not ours[name].equal(theirs.get(name, ours[name] + 1))} == {
        "ctc_output.weight",
        "ctc_output.bias",
    }
    shutil.rmtree(source)
    assert run.here(train__max_steps=1).here("decode.py").result("greedy")["utterances"] == 5


def test_an_export_is_transformers_own_model_and_can_be_pretrained_further(
    tmp_path, corpus, pretrained
):
    assert "Wav2Vec2ForPreTraining" in asr("export", pretrained.exp_dir, tmp_path / "exported")
    theirs = transformers.Wav2Vec2ForPreTraining.from_pretrained(tmp_path / "exported").eval()
    ours = load_model(pretrained.exp_dir)
    audio = torch.randn(1, 8000)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "exported")
    output = theirs(**extractor(audio[0].numpy(), sampling_rate=16_000, return_tensors="pt"))
    latents = ours(audio[:, :, None], torch.tensor([8000]))
    torch.testing.assert_close(ours.project_hid(latents.hidden), output.projected_states)
    vectors = ours.quantise(latents.targets, None, 1.0).vectors
    torch.testing.assert_close(vectors, output.projected_quantized_states)
    run = pretraining(tmp_path, corpus, model__pretrained="exported").here(train__max_steps=0)
    torch.testing.assert_close(run.tensors(), pretrained.tensors(), atol=0, rtol=0)
    assert "without a tokenizer" in asr("transcribe", run.exp_dir, "a.wav", expect=2)


def test_a_model_without_a_quantiser_gets_a_new_one_and_a_conformer_is_refused(
    tmp_path, corpus, unbroken
):
    run = pretraining(tmp_path, corpus, train__max_steps=1)
    assert "no run of wav2vec 2.0" in run.here(expect=2, model__pretrained=unbroken.exp_dir).output
    assert "has no quantiser" in run.here(model__pretrained=write_wav2vec2(tmp_path / "m")).output
    assert run.tensors()["quantizer.codevectors"].std() == pytest.approx(12**-0.5, rel=0.1)


def test_another_crop_needs_a_reset_of_the_data(tmp_path, pretrained):
    output = pretrained.copy(tmp_path).here(expect=2, data__crop_seconds=1.3).output
    assert "checkpoint.reset_dataloader=true" in output
