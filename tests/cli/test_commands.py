import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from asr_core.cli.inspection import inspect_path
from asr_core.cli.new import copy_recipe
from asr_core.cli.synthesis import PARTS
from asr_core.errors import Refused
from tests.support import ENVIRONMENT, ROOT, Run


@pytest.mark.long
def test_the_wheel_runs_the_demo_and_gives_a_recipe_that_trains(tmp_path, corpus, monkeypatch):
    source = tmp_path / "source"
    for name in ("asr_core", "conf", "recipes"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"asr_core"}
        wheel.extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def python(*arguments):
        command, environment = [sys.executable, *arguments], os.environ | ENVIRONMENT
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert str(tmp_path) in python("-c", "from asr_core.system.resources import CONF; print(CONF)")
    assert "WER on synthetic speech" in python("-m", "asr_core.cli", "demo", "train.max_steps=2")
    result = json.loads((tmp_path / "demo/exp/decode/test-synthetic/greedy/wer.json").read_text())
    assert result["utterances"] == 120

    python("-m", "asr_core.cli", "new", "librispeech", "fork")
    model = tmp_path / "fork/model.py"
    model.write_text(model.read_text().replace("0.5 * self", "0.25 * self"))
    run = Run(tmp_path, corpus, train__max_steps=1).train(script=tmp_path / "fork/train.py")
    assert "0.25 * self" in (run.checkpoint() / "model.py").read_text()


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


def test_inspect_shows_contents_health_and_history(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path)
    inspect_path(run.checkpoint(8))
    assert "adam: exp_avg, exp_avg_sq, step" in capsys.readouterr().out
    (run.checkpoint(7) / "tokenizer.model").unlink()
    with pytest.raises(Refused, match="step-00000007"):
        inspect_path(run.exp_dir)
    output = capsys.readouterr().out
    for words in (
        "finished",
        "DAMAGED: tokenizer.model is missing",
        "step-00000008  whole",
        "validation",
    ):
        assert words in output
    with pytest.raises(Refused, match="neither"):
        inspect_path(tmp_path / "nothing")


@pytest.mark.parametrize("name", ["an4", "custom", "librispeech"])
def test_a_copied_recipes_page_has_no_dead_link_and_runs_the_copy(tmp_path, name):
    copy_recipe(name, tmp_path / "my fork")
    page = (tmp_path / "my fork/README.md").read_text()
    assert not re.findall(r"\]\((?!https://)", page) and f"recipes/{name}/" not in page
    assert f"'{tmp_path}/my fork/run.sh'" in page
    assert all((ROOT / each).exists() for each in re.findall(r"asr-core's `(.+?)`", page))
