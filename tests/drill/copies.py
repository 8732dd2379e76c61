"""Copies of the LibriSpeech recipe, each with one edit: its file, the old text and the new."""

import shutil

from tests.support import RECIPE

_RETURN = "    return loss\n"
_AUGMENT = "features=cfg.spec_augment.apply"
_NORM = "        hidden = self.norm(x)\n"
_INIT = "        self.norm = nn.LayerNorm(cfg.dim)\n"
_TOP = "@dataclass\nclass LossConfig(conformer.LossOptions):"


def _in_the_loss(line, setup=""):
    top = f"import torch\n{setup}\n{_TOP}"
    return [("train.py", _TOP, top), ("train.py", _RETURN, f"    {line}\n{_RETURN}")]


def _augmented_by(draw, setup=""):
    return [
        ("data.py", "_HELD_OUT = ", f"import numpy as np\n{setup}\n_HELD_OUT = "),
        ("data.py", _AUGMENT, f"features=lambda x: x * {draw}.uniform(0.9, 1.1)"),
    ]


EDITS = {
    "unseeded": _augmented_by("np.random.default_rng()"),
    "own_generator": _augmented_by("OWN", "OWN = np.random.default_rng(0)"),
    "batch_norm": [
        ("model.py", _INIT, f"{_INIT}        self.whiten = nn.BatchNorm1d(cfg.dim)\n"),
        ("model.py", _NORM, "        hidden = self.whiten(x.mT).mT\n"),
    ],
    "stateful": _in_the_loss(
        "SEEN.append(1); loss.total = loss.total * (1 - 0.5 / len(SEEN))", "SEEN = []"
    ),
    "divided": _in_the_loss("loss.total = loss.total / len(batch.ids)"),
    # As on a GPU, no two backward passes round alike.
    "rounding": _in_the_loss(
        "loss.total.requires_grad and loss.total.register_hook(lambda x: x * (1 + GPU(0, 1e-6)))",
        "import random\nGPU = random.SystemRandom().gauss",
    ),
    "own_exp_dir": [
        (
            "train.py",
            "    with start_training(",
            "    cfg.exp_dir = 'mine'\n    with start_training(",
        )
    ],
    "importing": [("model.py", _INIT, f"{_INIT}        import library\n")],
    "endless": _in_the_loss(
        "batch.step == 2 and (open('begun', 'w'), time.sleep(600))", "import time"
    ),
}


def copy_with(folder, *names):
    """Returns the copy's train.py."""
    shutil.copytree(RECIPE, folder)
    for file, old, new in (edit for name in names for edit in EDITS[name]):
        text = (folder / file).read_text()
        assert text.count(old) == 1, old
        (folder / file).write_text(text.replace(old, new))
    return folder / "train.py"
