"""Whole runs on the accelerated path. A CPU has its own form of graphs, and no kernels."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from asr_core.accelerate import compiler, front_end, graphed
from asr_core.accelerate.controller import Accelerator
from asr_core.accelerate.stages import Stages
from asr_core.checkpoint.format import CONFIG
from asr_core.kernels import depthwise
from tests import support
from tests.seams import train_with
from tests.speech import write_part
from tests.support import assert_identical, assert_same_objective, edit

Run = partial(support.Run, train__accelerate="true")


def messages(run, event):
    return [each["message"] for each in run.events(event)]


def test_it_trains_as_the_plain_path_does_and_a_checkpoint_resumes_on_either(
    tmp_path, corpus, without_dropout
):
    run = Run(tmp_path, corpus, model__dropout=0, train__validate_every_steps=2)
    run.train(train__max_steps=3, data__num_workers=1)
    assert "features from the device" in run.output and len(run.events("proved")) == 1
    run.here(train__max_steps=5, train__accelerate="false").here()
    assert run.column("accelerated") == [True] * 3 + [False] * 2 + [True] * 3
    assert_same_objective(run, without_dropout)


def test_with_dropout_it_resumes_exactly_and_no_split_changes_it(tmp_path, corpus):
    options = {"optim": "madam", "checkpoint__every_steps": 3, "train__max_steps": 6}
    options |= {"model__layers": 2}
    whole, killed, split = (Run(tmp_path / name, corpus, **options) for name in "abc")
    killed.train(faults=[{"at": "loss", "step": 5, "do": "kill"}], expect=-9)
    assert_identical(killed.here(train__accelerate=None), whole.here())  # it keeps its setting
    split.train(
        distributed__nproc=2, distributed__shard_optimizer=True, train__micro_batch_seconds=2
    )
    assert max(split.column("micro_batches")) > 3 and max(whole.column("micro_batches")) == 1
    assert all(killed.column("accelerated") + split.column("accelerated"))
    assert_same_objective(split, whole)


def test_a_new_run_has_auto_and_one_from_before_the_setting_takes_the_plain_path(
    tmp_path, unbroken
):
    def without_the_key(path):
        assert "  accelerate: auto\n" in path.read_text()
        path.write_text(path.read_text().replace("  accelerate: auto\n", ""))

    run = unbroken.copy(tmp_path)
    edit(run.checkpoint(), CONFIG, without_the_key)
    assert "accelerate: false" in (run.here(train__max_steps=9).checkpoint() / CONFIG).read_text()
    assert "false, auto or true" in run.here(train__accelerate="yes please", expect=2).output


def test_running_out_of_memory_takes_smaller_shapes_then_the_plain_path_until_a_validation(
    tmp_path, corpus, without_dropout
):
    run = Run(tmp_path, corpus, model__dropout=0, train__validate_every_steps=6)
    faults = [{"at": "loss", "step": 1, "times": 1}, {"at": "loss", "step": 3, "times": 1}]
    faults += [{"at": "loss", "step": 5, "times": 3}]
    run.train(faults=[each | {"do": "oom"} for each in faults], data__num_workers=1)
    shapes = [each["seconds"] for each in run.events("oom") if each["phase"] == "accelerated"]
    assert len(shapes) > 2 and shapes == sorted(set(shapes), reverse=True)
    assert run.column("accelerated") == [True] * 4 + [False] * 2 + [True] * 2
    assert "memory does not hold" in messages(run, "not_accelerated")[0]
    assert_same_objective(run, without_dropout)


def test_an_overflow_is_redone_and_a_nan_is_traced_on_two_ranks(tmp_path, corpus, unbroken):
    name = unbroken.metrics[3]["utterances"][1]
    faults = [{"at": "loss", "utterance": name, "do": "nan"}]
    faults += [{"at": "loss", "step": 2, "rank": 1, "times": 1, "do": "overflow"}]
    run = Run(tmp_path, corpus, precision="fp16", distributed__nproc=2, train__max_steps=5)
    run.train(faults=faults)
    assert [(x["utterance"], x["cause"]) for x in run.events("set_aside")] == [(name, "non_finite")]
    assert 2 in [each["step"] for each in run.events("overflow")] and all(run.column("accelerated"))
    expected = [[x for x in update if x != name] for update in unbroken.column("utterances")[:5]]
    assert run.column("utterances") == expected


def test_a_crash_turns_it_off_for_a_start_and_two_kills_for_some_updates(tmp_path, corpus):
    run = Run(tmp_path, corpus, checkpoint__every_steps=1, checkpoint__background="false")
    run.train(faults=[{"at": "loss", "step": 2, "do": "segfault"}], expect=-11)
    run.here(train__max_steps=2)
    for _ in range(2):  # once may be a pre-emption
        run.train(faults=[{"at": "loss", "step": 3, "do": "kill"}], expect=-9)
    run.here(train__max_steps=23, checkpoint__every_steps=100)
    assert run.column("accelerated") == [True] + [False] * 21 + [True]
    first, second = messages(run, "not_accelerated")
    assert "Segmentation fault" in first and "2 starts have been killed" in second


def wrong_kernel(model, patch, right=depthwise.gradients):
    """Right forwards, and its taps' gradient a twentieth off."""
    patch.setattr(depthwise, "gradients", lambda *given: _scale_last(right(*given)))


def _scale_last(gradients):
    return [*gradients[:-1], 1.05 * gradients[-1]]


def frozen_length(model, patch):
    model.register_forward_pre_hook(lambda _, given: vars(model).update(n=int(given[1].max())))
    model.norm.register_forward_hook(lambda _, given, x: x * (model.n / 100))


def mixing(model, patch):
    model.blocks[0].register_forward_hook(lambda _, given, x: x + 0.01 * x.roll(3, 1))


def by_the_step(model, patch):
    model.norm.register_forward_hook(lambda _, given, x: x * min(1, model.current_step / 100))


def hooked(model, patch):
    """The loss takes a layer's output from a hook, which no replay calls."""
    taken = []
    model.norm.register_forward_hook(lambda *given: taken.append(given[2]))
    model.register_forward_hook(lambda *given: given[2]._replace(hidden=taken.pop()))


def torchs_dropout(model, patch):
    model.dropout = nn.Dropout(0.1)


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (wrong_kernel, "convolution.depthwise.weight, by 5.0%"),
        (frozen_length, "a replay differs from the plain path in the"),
        (mixing, "depends on its neighbours"),
        (by_the_step, "depends on the step"),
        (hooked, "the loss fails on it (IndexError"),
        (torchs_dropout, "dropout is torch's Dropout"),
    ],
)
def test_a_planted_fault_is_caught_at_the_start(tmp_path, corpus, monkeypatch, plant, words):
    run = Run(tmp_path, corpus, memory__preflight="false")
    train_with(run, model=partial(plant, patch=monkeypatch), expect=2)
    (line,) = [each for each in run.output.splitlines() if "train.accelerate=true cannot" in each]
    assert words in line and not run.metrics and run.status["status"] == "refused"


def test_auto_goes_on_plainly_when_a_validation_finds_a_mismatch(
    tmp_path, corpus, without_dropout, monkeypatch
):
    """The front end is wrong from the start, and a kernel once the first updates are made."""
    monkeypatch.setattr(front_end, "_PRE_EMPHASIS", 0.9)
    monkeypatch.setattr(
        Accelerator, "is_required", property(lambda _: False, lambda *_: None), False
    )

    def spoil(trainer, metrics):
        if metrics["step"] == 4:
            wrong_kernel(None, monkeypatch)

    run = Run(tmp_path, corpus, model__dropout=0, train__validate_every_steps=4)
    train_with(run, after_step=spoil)
    assert "The workers make the features, since the device's differ" in run.output
    assert "depthwise.weight" in messages(run, "not_accelerated")[0]
    assert run.column("accelerated") == [True] * 4 + [False] * 4
    assert_same_objective(run, without_dropout)


def test_one_ranks_mismatch_is_all_ranks(tmp_path, corpus):
    run = Run(tmp_path, corpus, distributed__nproc=2)
    run.train(faults=[{"at": "replay", "rank": 1, "do": "big"}], expect=2)
    assert "a replay differs from the plain path" in run.status["message"] and not run.metrics


@pytest.mark.parametrize(
    ("capability", "compilers", "words"),
    [((7, 5), "gcc", "older than Ampere"), ((8, 0), "/no/such/cc", "needs a C compiler")],
)
def test_a_machine_that_cannot_is_named(monkeypatch, capability, compilers, words):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setenv("CC", compilers)
    with pytest.raises(compiler.Unsupported, match=words):
        compiler.check_machine(torch.device("cuda"))


class Uncaptured:
    """In place of graphs, so that each micro-batch meets the compiled code's guards."""

    def warm_up(self, work):
        pass

    def capture(self, work):
        replay = torch.enable_grad()(lambda: [each.detach() for each in work()])
        replay()
        return replay


@pytest.mark.long
def test_200_updates_compile_each_kind_of_region_once_and_whole(tmp_path, monkeypatch):
    seconds = np.random.default_rng(0).lognormal(0.9, 0.4, 120).clip(0.7, 6.4)  # as in AN4
    write_part(tmp_path / "train", seconds)
    write_part(tmp_path / "dev", [1.0], speaker=2)
    graphs = []
    seen = []
    make = compiler.Compiler.__init__
    patch_forward = Stages.patch_forward

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(compiler.Compiler, "__init__", lambda x, _, *rest: make(x, backend, *rest))
    monkeypatch.setattr(graphed, "make_recorder", lambda device: Uncaptured())
    monkeypatch.setattr(Stages, "patch_forward", lambda x: seen.append(x) or patch_forward(x))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    run = Run(tmp_path, tmp_path, train__max_steps=200, train__batch_seconds=6, model__heads=1)
    run.here(features__num_bins=8, features__sampling_rate=4000)
    assert run.column("accelerated") == [True] * 200 and "Compiling ConformerBlock" in run.output
    # Three of the front end; the subsampling, a block, a decoder's layer, and two dropouts.
    assert len(graphs) == 8 and not torch._dynamo.utils.counters["graph_break"]
    assert len(set(seen)) == 1 and seen[0].num_captures == 2
