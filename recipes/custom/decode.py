"""Decode and score the dev and test sets with the run in exp_dir."""

from functools import partial

from asr_core.launcher import launch
from asr_core.trainer import decode_sets

from data import scored_sets, set_names, training_data
from model import build_features, build_model, build_tokenizer
from train import Config


def decode(cfg: Config) -> float | None:
    dev_sets = set_names("dev", cfg.data.dev)
    wers = decode_sets(
        cfg,
        prepare_sets=partial(scored_sets, cfg.data, cfg.text),
        build_model=partial(build_model, cfg.model, cfg.features.num_bins),
        build_tokenizer=partial(build_tokenizer, cfg.model, cfg.text),
        build_features=partial(build_features, cfg.model, cfg.features),
        prepare_train=lambda: (
            training_data(cfg.data, cfg.text, cfg.tokenizer, cfg.model.frame_rate).train
        ),
        dev_sets=dev_sets,
    )
    return wers.get(dev_sets[0])  # a sweeper must never see a test figure


if __name__ == "__main__":
    launch(decode, Config, stage="decode")
