"""The tests' shortcuts through Hydra and lhotse change no result."""

import copy

from omegaconf import OmegaConf

from tests import shortcuts, support
from tests.quick_hydra import speed_up_hydra
from tests.support import Run, assert_identical


def test_a_command_gives_the_same_config_without_the_shortcuts(tmp_path, corpus, monkeypatch):
    def stored_config():
        run = Run(tmp_path, corpus, optim="muon", train__max_steps=1).here()
        text = (run.exp_dir / "config.yaml").read_text()
        run.exp_dir.rename(tmp_path / f"run-{len(list(tmp_path.iterdir()))}")
        return text

    quick = stored_config()
    monkeypatch.setattr(support, "speed_up_hydra", lambda patch: None)
    assert stored_config() == quick


def test_a_copy_shares_nothing_with_its_original(monkeypatch):
    speed_up_hydra(monkeypatch.setattr)
    original = OmegaConf.create({"a": {"b": [1, {"c": "${d}"}]}, "d": 2})
    clone = copy.deepcopy(original)
    clone.d = 3
    clone.a.b.append(4)
    OmegaConf.set_readonly(clone.a, True)
    assert OmegaConf.to_object(clone) == {"a": {"b": [1, {"c": 3}, 4]}, "d": 3}
    assert OmegaConf.to_object(original) == {"a": {"b": [1, {"c": 2}]}, "d": 2}
    assert not OmegaConf.is_readonly(original.a)


def test_a_run_makes_the_same_updates_without_remembered_features(
    tmp_path, corpus, unbroken, monkeypatch
):
    monkeypatch.setattr(shortcuts, "remember", lambda settings, samples, compute: compute())
    assert_identical(Run(tmp_path, corpus).here(), unbroken)
