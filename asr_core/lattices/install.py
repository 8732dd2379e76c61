"""Whether k2 is usable, and how to get one that is."""

import importlib
import importlib.util

import torch

from asr_core.errors import Refused


def k2_problem() -> str | None:
    if importlib.util.find_spec("k2") is None:
        return "is not installed"
    try:
        importlib.import_module("k2")
    except Exception as error:  # one that was built for another torch fails in many ways
        cause = " ".join(str(error).split())[:200]
        return f"does not load beside torch {torch.__version__} ({cause})"
    return None


def install_advice() -> str:
    version, cuda = torch.__version__.partition("+")[0], torch.version.cuda
    page, build = ("cuda", f"cuda{cuda}") if cuda else ("cpu", "cpu")
    return (
        f"Each k2 is built for one torch. Install the build +{build}.torch{version}:\n"
        f"  pip install --pre --upgrade k2 torch=={version} "
        f"-f https://k2-fsa.github.io/k2/{page}.html\n"
        "If that page lists none, build k2 from source. A plain `pip install k2` would replace "
        "your torch with 1.13."
    )


def require_k2(setting: str, device: str = "cpu") -> None:
    """Refuse `setting`, such as loss.kind=mmi, unless k2 can serve it on `device`."""
    problem = k2_problem()
    wants_cuda = device != "cpu" and not problem and torch.cuda.is_available()
    if wants_cuda and not importlib.import_module("k2").with_cuda:
        problem = "was built without CUDA"
    if problem:
        raise Refused(f"{setting} needs k2, which {problem}. {install_advice()}")
