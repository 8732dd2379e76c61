"""What of the tutorials is quick to check. `python -m tests.docs.tutorials` runs them whole."""

import runpy

import pytest
import torch
import yaml

from asr_core.cli.new import copy_recipe
from tests.docs.pages import DOCS, apply_edit, find_blocks
from tests.docs.tutorials import TUTORIALS, Shell, find_unprinted


def edits_of(name):
    blocks = find_blocks((DOCS / f"tutorials/{name}.md").read_text())
    return [block for block in blocks if block.language == "diff"]


def test_the_runner_knows_every_tutorial():
    assert sorted(TUTORIALS) == sorted(path.stem for path in DOCS.glob("tutorials/*.md"))


def test_the_edits_for_your_recordings_fit_the_recipe(tmp_path):
    copy_recipe("custom", tmp_path)
    for edit in edits_of("your-recordings"):
        apply_edit(edit, tmp_path)
    defaults = yaml.safe_load((tmp_path / "defaults.yaml").read_text())
    assert defaults["data"]["train"] == ["~/recordings/train.csv"]
    assert defaults["text"] == {"punctuation": "remove", "replace": "spoken.tsv"}


def test_the_gru_sees_its_padding_until_it_is_repaired(tmp_path):
    copy_recipe("librispeech", tmp_path)
    torch.manual_seed(0)
    features = torch.randn(2, 60, 80)
    differences = []
    for edit in edits_of("your-architecture"):
        apply_edit(edit, tmp_path)
        scope = runpy.run_path(str(tmp_path / "model.py"))
        config = scope["ModelConfig"](dim=16, layers=1, subsampling_channels=4)
        model = scope["build_model"](config, 80, 10)
        alone = model(features[:1, :30], torch.tensor([30])).log_probs[0]
        padded = model(features, torch.tensor([30, 60])).log_probs[0, : len(alone)]
        differences.append((alone - padded).abs().max().item())
    assert differences[0] > 0.01 and differences[1] < 1e-5


@pytest.mark.parametrize(
    ("shown", "is_printed"),
    [
        ("step 7/20  loss 1.5", True),
        ("step ... 00:02 left", True),
        ("step 7/20  WER 1.5", False),
        ("left ... step", False),
    ],
)
def test_a_shown_line_may_differ_in_its_numbers_and_where_it_is_shortened(shown, is_printed):
    output = "12:00:01 step 100/1800 loss 0.0312  lr 1e-03  03:10 left\nDone.\n"
    assert find_unprinted(shown, output) == ([] if is_printed else [shown])


def test_the_shell_keeps_its_folder_and_notices_a_failure_that_is_not_the_last(tmp_path):
    shell = Shell(tmp_path, "/")
    assert shell.run("mkdir ~/new && cd ~/new\n", tmp_path / "log") == 0
    assert shell.folder == tmp_path / "new"
    assert shell.run("(exit 75)\necho next\n", tmp_path / "log") == 75
    assert (tmp_path / "log").read_text() == "next\n"
    shell.close()
