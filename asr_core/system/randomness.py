"""Seeding the global generators, from which a recipe's code may draw."""

import random

import numpy as np
import torch


def seed_all(seed: int, device: torch.device) -> None:
    """Seed Python, NumPy and torch with `seed`, and CUDA if `device` is a GPU."""
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
