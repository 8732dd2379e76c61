import random

import numpy as np
import pytest
import torch

from asr_core.data import Augmentation, SpecAugmentConfig, TrainingData, TwoViews, for_two_views
from asr_core.data.load.batch import Example, pack
from asr_core.layers import Encoding
from asr_core.losses import consistency_loss

SETTINGS = SpecAugmentConfig(0.9, 0, 2, 15, 10, 10, 0.1)


def batch_of(lengths, step=1):
    rows = (np.random.default_rng(n).standard_normal((n, 40), np.float32) for n in lengths)
    return pack([Example(str(len(x)), x, []) for x in rows]).batch(torch.device("cpu"), step)


def views_for(settings=SETTINGS, seed=0, **options):
    data = for_two_views(TrainingData(None, None, None, Augmentation(features=settings.apply)))
    return data.augmentation, TwoViews(data.augmentation, seed, **options)


def test_masks_follow_from_the_seed_the_step_the_utterance_and_the_view_alone():
    (_, views) = views_for()
    lengths = [300, 7, 120]
    first, second = (each.features for each in views(batch_of(lengths)))
    for row, length in enumerate(lengths):
        for view, alone in zip((first, second), views(batch_of([length])), strict=True):
            torch.testing.assert_close(view[row, :length], alone.features[0])
            assert not view[row, length:].any()
    others = views(batch_of(lengths, step=2))[0], views_for(seed=1)[1](batch_of(lengths))[0]
    assert not any(first.equal(x) for x in (second, *(each.features for each in others)))


@pytest.mark.parametrize("settings", [SETTINGS, SpecAugmentConfig(time_warp=0)])
def test_the_loader_leaves_the_masks_to_the_views_which_mask_as_much_as_it_would(settings):
    batch = batch_of(range(500, 900))
    rows = [x[:n] for x, n in zip(batch.features, batch.feature_lengths, strict=True)]
    loader, _ = views_for(settings)
    assert all(loader.features(x).equal(x) for x in rows[:20])

    def shares(masked):
        changed = [x[: len(y)].numpy() != y.numpy() for x, y in zip(masked, rows, strict=True)]
        return np.mean([[x.all(axis).mean() for axis in (1, 0)] for x in changed], 0)

    torch.manual_seed(0)
    random.seed(0)
    usual = shares([settings.apply(x) for x in rows])
    for factor, times in ((1, 1), (2.5, 2.3)):
        found = shares(views_for(settings, time_masking=factor)[1](batch)[0].features)
        assert found == pytest.approx(usual * [times, 1], rel=0.2)


def test_without_augmentation_the_views_are_alike():
    batch = batch_of([50])
    assert all(x.features.equal(batch.features) for x in TwoViews(Augmentation(), 0)(batch))


def test_each_view_is_drawn_to_the_other_held_fixed_on_real_frames_alone():
    logits = torch.randn(2, 2, 5, 4, requires_grad=True)
    lengths = torch.tensor([5, 3])
    first, second = logits.log_softmax(3)
    loss = consistency_loss(Encoding(first, lengths, first), Encoding(second, lengths, second))
    is_real = (torch.arange(5) < lengths[:, None])[:, :, None]
    difference = first.exp() - second.exp()
    torch.testing.assert_close(loss, (difference * (first - second) * is_real).sum() / 2)
    (gradient,) = torch.autograd.grad(loss, logits)
    torch.testing.assert_close(gradient, torch.stack([difference, -difference]) * is_real / 2)
