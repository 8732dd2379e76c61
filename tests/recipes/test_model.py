import numpy as np
import pytest
import torch

from asr_core.data.load.batch import Example, pack
from asr_core.layers.recompute import recomputing
from tests.support import load_recipe, whole_loss

CPU = torch.device("cpu")


@pytest.fixture(params=["librispeech", "an4"])
def recipe(request):
    return load_recipe(request.param)


def small_model(recipe, **options):
    torch.manual_seed(0)
    sizes = {"dim": 16, "heads": 2, "hidden_dim": 24, "layers": 2, "subsampling_channels": 3}
    config = recipe.ModelConfig(**sizes, decoder_layers=2, **options)
    return recipe.build_model(config, 20, 9).double()


def examples():
    random = np.random.default_rng(0)
    return [
        Example(str(time), random.normal(size=(time, 20)), random.integers(3, 9, count).tolist())
        for time, count in [(150, 12), (61, 5), (62, 0), (7, 1), (88, 9)]
    ]


def loss_and_gradient(recipe, model, batches):
    model.zero_grad()
    total = frames = 0
    for batch in batches:
        loss = whole_loss(recipe, model, batch)
        loss.total.backward()
        total = total + loss.total.detach()
        frames += loss.frames
    return total, frames, {name: param.grad.clone() for name, param in model.named_parameters()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conv_norm": True, "attention_locality": 1.0},
        {"joiner_dim": 8, "streaming": True, "chunk_ms": [120], "left_context_ms": [200]},
    ],
)
def test_loss_and_gradient_are_the_same_alone_and_in_a_padded_batch(recipe, options):
    model = small_model(recipe, dropout=0, **options)
    together = pack(examples()).batch(CPU, 1)
    for row, length in enumerate(together.feature_lengths):
        together.features[row, length:] = 50.0  # padding that would show if it leaked
    alone = [pack([example]).batch(CPU, 1) for example in examples()]
    torch.testing.assert_close(
        loss_and_gradient(recipe, model, [together]),
        loss_and_gradient(recipe, model, alone),
        rtol=1e-9,
        atol=1e-9,
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_recomputation_keeps_less_and_changes_nothing_even_with_dropout(recipe, streaming):
    model = small_model(recipe, dropout=0.2, streaming=streaming)
    results = []
    saved = []
    for enabled in (False, True):
        torch.manual_seed(1)
        sizes = []

        def count(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with recomputing(enabled), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            results.append(loss_and_gradient(recipe, model, [pack(examples()).batch(CPU, 1)]))
        saved.append(sum(sizes))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert saved[1] < saved[0] / 3


def test_audio_too_short_for_a_frame_gives_none(recipe):
    encoding = small_model(recipe)(torch.zeros(1, 3, 20, dtype=torch.float64), torch.tensor([3]))
    assert encoding.lengths.tolist() == [0] and encoding.log_probs.isfinite().all()
