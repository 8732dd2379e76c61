"""Write the manifests and the tokenizer. train.py and decode.py also do, for what they need."""

from asr_core.launcher import launch

from data import training_data
from train import Config


def prepare(cfg: Config) -> None:
    training_data(cfg.data, cfg.text, cfg.tokenizer, cfg.model.frame_rate)


if __name__ == "__main__":
    launch(prepare, Config, stage="prepare")
