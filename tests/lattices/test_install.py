"""The printed command is run, by a real pip, on a page of empty wheels."""

import os
import re
import subprocess
import zipfile

import pytest
import torch

from asr_core.lattices import install

VERSION = torch.__version__.partition("+")[0]
BUILDS = [
    f"1.24.4.dev20250101+cuda12.8.torch{VERSION}",
    f"1.24.4.dev20250202+cuda12.6.torch{VERSION}",
    f"1.24.4.dev20250202+cuda12.8.torch{VERSION}",
    f"1.24.4.dev20250202+cuda13.0.torch{VERSION}",
    f"1.24.4.dev20250303+cuda12.8.torch{VERSION}1",
]


@pytest.mark.parametrize(("cuda", "expected"), [("12.8", BUILDS[2]), ("12.9", None)])
def test_the_advice_installs_the_build_for_this_cuda_or_none(tmp_path, monkeypatch, cuda, expected):
    for build in BUILDS:
        with zipfile.ZipFile(tmp_path / f"k2-{build}-py3-none-any.whl", "w") as wheel:
            info = f"k2-{build}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: k2\nVersion: {build}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    links = (f'<a href="{path.name}">k2</a>' for path in tmp_path.glob("*.whl"))
    (tmp_path / "cuda.html").write_text("<!DOCTYPE html>" + "".join(links))
    monkeypatch.setattr(install, "_PAGES", tmp_path.as_uri())
    monkeypatch.setattr(torch.version, "cuda", cuda)
    command = "\n".join(re.findall(r"^  .*", install.install_advice(), re.MULTILINE))
    environment = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
    environment |= {"PIP_DRY_RUN": "1", "PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1"}
    done = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True)
    if expected:
        assert f"Would install k2-{expected}\n" in done.stdout, done.stderr
    else:
        assert done.returncode and "there is no such build" in done.stderr
