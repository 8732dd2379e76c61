"""The wheel, built offline and installed where the checkout cannot be imported."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.support import ENVIRONMENT, ROOT, Run

FOLDERS = {"asr_core": "asr_core", "conf": "asr_core/conf", "recipes": "asr_core/recipes"}
SHIPPED_SUFFIXES = (".py", ".yaml", ".sh", ".md", ".typed")


def call(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def list_files(folder):
    paths = (path for path in folder.rglob("*") if path.suffix in SHIPPED_SUFFIXES)
    return {path.relative_to(folder) for path in paths}


def ignore_outputs(folder, names):
    """Leave out bytecode, and whatever a run has written into a recipe's folder."""
    is_recipe = os.path.dirname(folder) == str(ROOT / "recipes")
    return {"__pycache__", "data", "exp"} if is_recipe else {"__pycache__"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, since setuptools writes into the folder that it builds."""
    folder = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=ignore_outputs)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def installed(tmp_path_factory, source):
    """The folder into which pip has installed the wheel, without its dependencies."""
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    call(sys.executable, "-c", build, cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    target = tmp_path_factory.mktemp("installed")
    options = ["--no-deps", "--no-index", "--no-compile", "--disable-pip-version-check"]
    call(sys.executable, "-m", "pip", "install", *options, "--target", target, wheel, cwd=target)
    return target


@pytest.fixture(scope="module")
def environment(tmp_path_factory, installed):
    """Variables in which PYTHON finds the installed wheel and the dependencies, and no more.

    That interpreter has an empty virtual environment. A folder on PYTHONPATH is searched without
    its `.pth` files, so an editable install of the checkout stays out of reach.
    """
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    search_path = os.pathsep.join([str(installed), *site.getsitepackages()])
    variables = {"PYTHON": str(folder / "bin/python"), "PYTHONPATH": search_path}
    return os.environ | ENVIRONMENT | variables


def test_the_wheel_has_every_module_config_and_recipe_and_nothing_beside_them(source, installed):
    expected = {
        os.path.join(destination, path)
        for name, destination in FOLDERS.items()
        for path in list_files(source / name)
    }
    assert set(map(str, list_files(installed))) == expected
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"asr_core", "bin"}


def test_the_installed_command_gives_a_recipe_that_trains(tmp_path, corpus, installed, environment):
    place = {"cwd": tmp_path, "env": environment}
    python = environment["PYTHON"]
    probe = "import sys; from asr_core.system.resources import CONF; print(CONF, *sys.modules)"
    conf, _, modules = call(python, "-c", probe, **place).rpartition("/conf ")
    assert conf == str(installed / "asr_core") and "__editable__" not in modules

    call(python, installed / "bin/asr", "new", "librispeech", "fork", **place)
    model = tmp_path / "fork/model.py"
    model.write_text(model.read_text().replace("0.5 * self", "0.25 * self"))
    run = Run(tmp_path, corpus, train__max_steps=3)
    call(tmp_path / "fork/run.sh", "--stage", "2", "--stop-stage", "2", *run.arguments(), **place)
    assert run.column("step") == [1, 2, 3] and run.status["status"] == "finished"
    assert "0.25 * self" in (run.checkpoint() / "model.py").read_text()


@pytest.mark.long
def test_the_installed_command_runs_the_demo(tmp_path, installed, environment):
    command = [environment["PYTHON"], installed / "bin/asr", "demo", "train.max_steps=2"]
    assert "WER on synthetic speech" in call(*command, cwd=tmp_path, env=environment)
    result = json.loads((tmp_path / "demo/exp/decode/test-synthetic/greedy/wer.json").read_text())
    assert result["utterances"] == 120
