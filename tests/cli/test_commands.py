import re

import pytest

from asr_core.cli.new import copy_recipe
from asr_core.cli.synthesis import PARTS
from asr_core.errors import Refused
from tests.support import ROOT


def test_no_voice_of_the_demo_is_in_two_parts():
    voices = [voice for names, _ in PARTS.values() for voice in names.split()]
    assert len(set(voices)) == len(voices)


def test_new_refuses_an_unknown_recipe_and_a_folder_in_use(tmp_path):
    with pytest.raises(Refused, match="an4, custom, librispeech"):
        copy_recipe("timit", tmp_path)
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(Refused, match="in use"):
        copy_recipe("an4", tmp_path)
    assert (tmp_path / "train.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["an4", "custom", "librispeech"])
def test_a_copied_recipes_page_has_no_dead_link_and_runs_the_copy(tmp_path, name):
    copy_recipe(name, tmp_path / "my fork")
    page = (tmp_path / "my fork/README.md").read_text()
    assert not re.findall(r"\]\((?!https://)", page) and f"recipes/{name}/" not in page
    assert f"'{tmp_path}/my fork/run.sh'" in page
    assert all((ROOT / each).exists() for each in re.findall(r"asr-core's `(.+?)`", page))


def test_a_copied_recipe_has_the_script_for_slurm(tmp_path):
    copy_recipe("custom", tmp_path)
    assert (tmp_path / "slurm.sh").read_text() == (ROOT / "recipes/slurm.sh").read_text()
