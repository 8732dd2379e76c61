"""A check that k2 is usable, and advice on installing a build that is."""

import importlib
import importlib.util
import shlex
import sys

import torch

from asr_core.errors import Refused

_PAGES = "https://k2-fsa.github.io/k2"


def k2_problem() -> str | None:
    """Return why k2 cannot be used, in words that follow "k2", or None if it loads."""
    if importlib.util.find_spec("k2") is None:
        return "is not installed"
    try:
        importlib.import_module("k2")
    except Exception as error:  # A build for another torch fails in many ways.
        cause = " ".join(str(error).split())[:200]
        return f"does not load beside torch {torch.__version__} ({cause})"
    return None


def install_advice() -> str:
    """Return instructions, with a shell command, for installing the k2 that suits this torch.

    Builds differ only after the `+` of their version, and pip would take the highest. It can be
    held to one build only by a full version, which has a date, so the command looks that up.
    """
    version = torch.__version__.partition("+")[0]
    cuda = torch.version.cuda
    page = f"{_PAGES}/{'cuda' if cuda else 'cpu'}.html"
    build = f"+cuda{cuda}.torch{version}" if cuda else f"+cpu.torch{version}"
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return (
        f"Each k2 is built for one torch and one CUDA. This installs the newest {build}:\n"
        f"  k2=$({pip} index versions k2 --pre --no-index -f {page} |\n"
        f"    grep -ow '[0-9][^ ]*{build}' | head -n 1)\n"
        f'  {pip} install "k2==${{k2:?there is no such build}}" torch=={version} -f {page}\n'
        "If there is none, build k2 from source. A plain `pip install k2` would replace your "
        "torch with 1.13."
    )


def require_k2(setting: str, device: str = "cpu") -> None:
    """Refuse a setting that needs k2, unless a suitable k2 loads.

    Args:
        setting: What the message blames, such as `loss.kind=mmi`.
        device: The run's `device`. Unless it is `cpu`, a machine with a GPU needs a CUDA build.
    """
    problem = k2_problem()
    wants_cuda = device != "cpu" and not problem and torch.cuda.is_available()
    if wants_cuda and not importlib.import_module("k2").with_cuda:
        problem = "was built without CUDA"
    if problem:
        raise Refused(f"{setting} needs k2, which {problem}. {install_advice()}")
