"""What keeps a GPU waiting is the host's work, and that can be counted without one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asr_core.data.load.batch import Example, pack
from asr_core.data.load.reader import Reader
from asr_core.optim.gradients import Gradients
from asr_core.run.memory import MB, Memory
from asr_core.trainer import Trainer
from tests.operations import Operations
from tests.speech import write_part
from tests.support import assert_identical, load_recipe
from tests.trainer.direct import DirectRun


@pytest.fixture(scope="module")
def even_corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("even")
    write_part(folder / "train", [1.0] * 40)
    write_part(folder / "dev", [1.0], speaker=2)
    return folder


def counted(run, monkeypatch, *counters):
    """Return what each counter gives for an update of its own, from the second update on."""
    step = Trainer.step
    remaining = iter([lambda work: work(), *counters])
    counts = []
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *x: counts.append(next(remaining)(lambda: step(*x))))
        steps = 1 + len(counters)
        run.here(train__max_steps=steps, data__num_workers=1, data__augment=False, optim="madam")
    return counts[1:]


def operations_in(work):
    with Operations() as operations:
        work()
    return operations.counts


def calls_in(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_an_utterance_more_costs_no_operation_and_few_calls(tmp_path, even_corpus, monkeypatch):
    def count(utterances):
        run = DirectRun(tmp_path / str(utterances), even_corpus, train__batch_seconds=utterances)
        return counted(run, monkeypatch, operations_in, calls_in)

    operations_of_4, calls_of_4 = count(4)
    operations_of_40, calls_of_40 = count(40)
    assert operations_of_4 == operations_of_40 and operations_of_4.total() > 500
    assert (calls_of_40 - calls_of_4) / 36 < 40


def test_a_deeper_model_has_no_more_values_read_from_the_device(tmp_path, corpus, monkeypatch):
    shallow, deep = (
        counted(DirectRun(tmp_path / str(n), corpus, model__layers=n), monkeypatch, operations_in)[
            0
        ]
        for n in (1, 4)
    )
    read = "aten._local_scalar_dense.default"
    assert deep.total() > shallow.total() and 0 < deep[read] == shallow[read] <= 4


def test_the_conformer_needs_no_value_from_its_device():
    """The meta device has none to give, and takes the same branches as a GPU."""
    recipe = load_recipe("librispeech")
    meta = torch.device("meta")
    sizes = {"dim": 16, "heads": 2, "hidden_dim": 8, "layers": 1, "decoder_layers": 1}
    model = recipe.build_model(recipe.ModelConfig(**sizes), 20, 9).to(meta)
    examples = [Example("", np.ones((time, 20), np.float32), [3, 4]) for time in (600, 50)]
    batch = pack(examples).batch(meta, 1)
    logits = model.decoder(batch.tokens, model(batch.features, batch.feature_lengths))
    recipe.attention_loss(logits, batch.tokens, batch.token_lengths, smoothing=0.1).backward()
    assert model.subsampling.first.weight.grad.is_meta


def test_with_workers_the_rank_reads_nothing_itself(tmp_path, corpus, unbroken, monkeypatch):
    """Neither for training, nor for validation, nor between the two, nor for decoding."""
    read = Reader.read
    rows = []
    monkeypatch.setattr(Reader, "read", lambda self, *x: rows.append(x[0].row) or read(self, *x))
    run = DirectRun(tmp_path, corpus, data__num_workers=2, memory__preflight=False)
    run.here(train__validate_every_steps=3).here("decode.py", train__micro_batch_seconds=3)
    assert rows == []
    assert_identical(run, unbroken)
    assert run.state()["dev"] == unbroken.state()["dev"]
    assert run.result("greedy")["errors"] == unbroken.state()["dev"]["errors"]
    run.here(train__max_steps=9, data__num_workers=0)
    assert rows


def test_gradients_know_who_has_had_one_without_a_hook():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    model[0].requires_grad_(False)
    gradients = Gradients(model.parameters())
    (0 * model[:2](torch.ones(2))).sum().backward()  # a gradient of zero counts too
    assert gradients.touched == 0b010
    gradients.flat.mul_(2)
    gradients.keep_only(gradients.touched)
    gradients.zero()
    assert gradients.touched == 0
    model.requires_grad_(True)(torch.ones(2)).sum().backward()
    assert gradients.touched == 0b111 and gradients.norm() > 0


@pytest.mark.parametrize(
    ("free", "limit", "utterances", "expected"),
    [(7000, None, 1, True), (150, None, 1, False), (150, None, 2, True), (7000, 3030, 1, False)],
)
def test_a_gpus_margin_is_worked_out_and_never_allocated(
    monkeypatch, free, limit, utterances, expected
):
    """Of 10,000 MB, 1,000 are the model's, and the batch has taken 2,000 more."""
    answers = {
        "get_device_properties": SimpleNamespace(total_memory=10_000 * MB),
        "memory_allocated": 1000 * MB,
        "max_memory_allocated": 3000 * MB,
        "memory_reserved": 3000 * MB,
        "mem_get_info": (free * MB, 10_000 * MB),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert Memory(torch.device("cuda", 0), limit).had_margin(utterances) == expected
