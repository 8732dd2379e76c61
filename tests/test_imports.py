import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

from asr_core import layers, losses
from asr_core.models import whisper
from tests.support import ROOT


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_the_import_check_catches_a_cycle_within_a_layer_and_an_import_that_goes_up(tmp_path):
    package = shutil.copytree(ROOT / "asr_core", tmp_path / "asr_core")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # The import that goes up closes no cycle, so that each fault breaks one contract by itself.
    planted = {"lm": "asr_core.lattices.fsa", "kernels": "asr_core.text.case, hydra"}
    planted["evaluation"] = "asr_core.models.encoders.ctc"
    for folder, names in planted.items():
        (package / folder / "planted.py").write_text(f"import {names}")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "3 kept, 4 broken" in done.stdout, done.stdout
    assert re.search(r"\.lm -> \.lattices|\.lattices -> \.lm", done.stdout)
    assert "asr_core.kernels is not allowed to import asr_core.text" in done.stdout


def test_recipes_use_the_public_modules_alone():
    public = {
        "corpora",
        "data",
        "errors",
        "features",
        "inference",
        "launcher",
        "layers",
        "losses",
        "models",
        "optim",
        "tokenizer",
        "trainer",
    }
    for path in [*ROOT.glob("recipes/*/*.py"), *ROOT.glob("examples/*/*.py")]:
        for top, *rest in imports(path):
            if rest[:2] == ["models", "whisper"]:  # It has a page of its own in the reference.
                assert rest[2] in whisper.__all__, path
            else:
                assert top != "asr_core" or (rest[0] in public and len(rest) <= 2), path


def test_the_library_takes_no_family_by_way_of_the_packages_that_show_them_to_recipes():
    """import-linter would not see such an import, since the name is looked up when it runs."""
    shown = {
        (package.__name__, name)
        for package in (layers, losses)
        for name in package.__all__
        if getattr(package, name).__module__.startswith("asr_core.models.")
    }
    assert ("asr_core.layers", "Wav2Vec2") in shown
    for path in (ROOT / "asr_core").rglob("*.py"):
        assert not shown & {(".".join(parts[:-1]), parts[-1]) for parts in imports(path)}, path
