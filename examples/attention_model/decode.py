"""Decode and score the dev and test sets with the run in exp_dir."""

from functools import partial

from asr_core.data import Manifest, prepare_set
from asr_core.launcher import launch
from asr_core.trainer import decode_sets

from model import build_features, build_model
from train import Config, read


def prepare_sets(cfg: Config) -> dict[str, Manifest]:
    sets = {"dev": cfg.data.dev, "test": cfg.data.test}
    return {name: prepare_set(cfg.data, name, read(cfg, x)) for name, x in sets.items() if x}


def decode(cfg: Config) -> float:
    return decode_sets(
        cfg,
        prepare_sets=partial(prepare_sets, cfg),
        build_features=partial(build_features, cfg.model, cfg.features),
        build_model=partial(build_model, cfg.model, cfg.features.num_bins),
    )["dev"]


if __name__ == "__main__":
    launch(decode, Config, stage="decode")
