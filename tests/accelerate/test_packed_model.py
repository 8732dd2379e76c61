"""The recipe's model and loss, on packed rows and replayed, against the same on padded ones."""

from contextlib import nullcontext
from itertools import combinations

import pytest
import torch
from torch import nn

from asr_core import layers
from asr_core.losses import ctc_loss
from asr_core.optim.gradients import Gradients
from tests.accelerate.parts import CPU, SHAPE, made_up, make_path
from tests.support import load_recipe, whole_loss

recipe = load_recipe("librispeech")
SIZES = {"dim": 24, "heads": 2, "hidden_dim": 16, "layers": 2, "subsampling_channels": 4}
RAGGED = (402, 20), (7, 1), (131, 0), (64, 9)


def build(**changes):
    torch.manual_seed(0)
    config = recipe.ModelConfig(**SIZES | {"decoder_layers": 1, "dropout": 0.0} | changes)
    return recipe.build_model(config, 80, 12)


def recipes_loss(model, batch):
    return whole_loss(recipe, model, batch).total


def own_loss(model, batch):
    """It reads the padded outputs, changes one, and calls the model twice."""
    one, two = (model(x, batch.feature_lengths) for x in (batch.features, batch.features * 0.5))
    padding = layers.padding_mask(one.lengths, one.hidden)[:, :, None]
    apart = (one.log_probs.exp() * (one.log_probs - two.log_probs)).masked_fill(padding, 0).sum()
    one = one._replace(log_probs=(0.9 * one.log_probs).log_softmax(-1))
    return apart + ctc_loss(one, batch.tokens, batch.token_lengths)


def hidden_alone(model, batch):
    encoding = model(batch.features, batch.feature_lengths)
    padding = layers.padding_mask(encoding.lengths, encoding.hidden)
    return encoding.hidden.sin().masked_fill(padding[:, :, None], 0).sum()


class Passes:
    def __init__(self, model, loss=recipes_loss):
        self.model = model
        self.loss = loss
        self.gradients = Gradients(model.parameters())
        self.path = make_path(model)

    def __call__(self, *pieces, step=1, packed=True):
        """The loss, each parameter's gradient, and which have had one."""
        self.gradients.zero()
        total = 0.0
        for examples in (made_up(*sizes) for sizes in pieces):
            with self.path.running(examples, step) if packed else nullcontext():
                loss = self.loss(self.model, examples.batch(CPU, step))
            loss.backward()
            total += float(loss.detach())
        return total, [x.grad.clone() for x in self.model.parameters()], self.gradients.touched


def assert_alike(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5) and ours[2] == theirs[2]
    for one, other in zip(ours[1], theirs[1], strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm()


@pytest.mark.parametrize(
    ("changes", "loss"),
    [
        ({}, recipes_loss),
        ({"attention_locality": 2.0, "conv_norm": True, "kernel_size": 3}, recipes_loss),
        ({}, own_loss),
        ({}, hidden_alone),
    ],
)
def test_a_replay_on_other_lengths_has_the_plain_loss_and_gradients(changes, loss):
    passes = Passes(build(**changes), loss)
    passes([(90, 4), (33, 2)])
    recordings = passes.path.stages.num_captures
    for sizes in (RAGGED, [(508, 0)]):
        assert_alike(passes(sizes), passes(sizes, packed=False))
    assert passes.path.stages.num_captures == recordings


def test_the_recipes_ctc_never_computes_the_log_probabilities():
    encodings = []
    passes = Passes(build())
    with passes.model.register_forward_hook(lambda *given: encodings.append(given[2])):
        passes(RAGGED)
    assert encodings[-1].log_probs.is_unread and encodings[-1].log_probs.shape == (4, 99, 12)


def test_a_model_may_return_more_and_in_a_dict():
    class Model(type(build())):
        def forward(self, features, lengths):
            encoding = super().forward(features, lengths)
            more = encoding._replace(log_probs=(2 * encoding.log_probs).log_softmax(-1))
            return {"both": [encoding, more], "nothing": None}

    def loss(model, batch):
        both = model(batch.features, batch.feature_lengths)["both"]
        return sum(ctc_loss(each, batch.tokens, batch.token_lengths) for each in both)

    passes = Passes(Model(recipe.ModelConfig(**SIZES, dropout=0.0), 80, 12), loss)
    passes([(90, 4), (33, 2)])
    assert_alike(passes(RAGGED), passes(RAGGED, packed=False))


def test_freezing_and_unfreezing_are_followed():
    passes = Passes(build())
    for frozen in ([passes.model.subsampling, passes.model.blocks[0]], [passes.model.decoder], []):
        passes.model.requires_grad_(True)
        nn.ModuleList(frozen).requires_grad_(False)
        assert_alike(passes(RAGGED), passes(RAGGED, packed=False))


def test_dropout_follows_the_utterance_and_the_step_and_not_the_split():
    passes = Passes(build(dropout=0.2))
    whole = passes(RAGGED)
    assert_alike(passes(RAGGED[:1:-1], RAGGED[1:2], RAGGED[:1]), whole)
    assert passes(RAGGED, step=2)[0] != whole[0]


def test_each_dropout_of_the_plain_model_drops_on_packed_rows_too():
    model = build(layers=1, dropout=0.5)
    kinds = nn.Dropout, nn.MultiheadAttention
    dropouts = [each for each in model.modules() if isinstance(each, kinds)]

    def loss_with(*active):
        for each in dropouts:
            each.training = each in active
        return Passes(model)([(60, 5)])[0]

    losses = {loss_with(), *map(loss_with, dropouts)}
    assert len(losses) == len(dropouts) + 1 == 12


class Masks(layers.SpeechModel):
    """Returns the masks of two sites in each of two blocks, and of one outside."""

    class Block(layers.Recomputable):
        def forward(self, dropout, ones):
            return dropout(ones), dropout(ones)

    def __init__(self, rate):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1024))
        self.dropout = layers.Dropout(rate)
        self.blocks = nn.ModuleList([self.Block(), self.Block()])

    def forward(self, features, lengths):
        ones = self.weight.expand(1, SHAPE.frames, -1)
        return [self.dropout(ones), *(x for each in self.blocks for x in each(self.dropout, ones))]


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_their_rate_and_no_correlation(rate):
    model = Masks(rate)
    examples = made_up((372, 1), (373, 1))
    drawn = []
    gradients = Gradients(model.parameters())
    path = make_path(model)
    for step in (1, 2):
        with path.running(examples, step):
            batch = examples.batch(CPU, step)
            drawn += [x.detach() for x in model(batch.features, batch.feature_lengths)]
    drawn = torch.stack(drawn).flatten(0, 1).double()  # (steps x sites x utterances, 92, 1024)
    assert drawn.unique().tolist() == pytest.approx([0, 1 / (1 - rate)]) and not gradients.touched
    z = ((drawn == 0).double() - rate) / (rate * (1 - rate)) ** 0.5

    def assert_standard_normal(scores):
        assert scores.abs().max() < 6 and abs(scores.mean()) < 5 / len(scores) ** 0.5
        assert abs(scores.std() - 1) < 4 / len(scores) ** 0.5 + 0.01

    for series in (z.flatten(1), z.flatten(0, 1), z.flatten(0, 1).T):  # masks, rows and columns
        size = series.size(1) ** 0.5
        assert_standard_normal(series.sum(1) / size)
        pairs = torch.triu_indices(len(series), len(series), 1).unbind()
        assert_standard_normal((series @ series.T)[pairs] / size)
    # A mask that were a row's bit and a column's would show in the corners of rectangles.
    corners = [z[:, a:][:, :40, b:][..., :900] for a, b in ((0, 0), (0, 1), (1, 0), (1, 1))]
    for product in (torch.stack(corners).prod(0), *(a * b for a, b in combinations(corners, 2))):
        assert abs(product.sum()) < 5 * product.square().sum() ** 0.5
