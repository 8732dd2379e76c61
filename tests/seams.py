"""The LibriSpeech recipe, run in this process with more arguments to `start_training`."""

import pytest

import asr_core.trainer
from asr_core.trainer import Trainer, start_training


def train_with(run, *, loss=None, after_step=None, model=None, expect=0, overrides=None, **seams):
    """`loss(loss, model, batch, **state)` and `model(model)` edit what the recipe has made.

    `after_step(trainer, metrics)` stands for lines in the loop.
    """

    def start(cfg, *, build_loss, build_model, **arguments):
        def edited_loss(data):
            def compute(model, batch, **state):
                result = plain(model, batch)
                return (loss and loss(result, model, batch, **state)) or result

            plain = build_loss(data)
            return compute

        def edited_model(size):
            built = build_model(size)
            return (model and model(built)) or built

        built = {"build_loss": edited_loss, "build_model": edited_model if model else build_model}
        return start_training(cfg, **built, **arguments | seams)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asr_core.trainer, "start_training", start)
        if after_step:
            step = Trainer.step
            patch.setattr(
                Trainer, "step", lambda self, update: after_step(self, step(self, update))
            )
        return run.here(expect=expect, **overrides or {})
