"""The skips that are allowed, and a plugin (`-p tests.skips`) that makes any other a failure.

A test that skips guards nothing, and nobody would notice. This file imports nothing heavy, since
it is also loaded by xdist's controller and beside k2's old torch.
"""

import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import pytest

_SHARED = Path(__file__).resolve().parents[2] / "shared"
_SPEECH = Path(os.environ.get("ASR_TEST_DATA", _SHARED / "data"))
_IS_SIMULATED = bool(os.environ.get("ASR_SIMULATED_GPUS"))
_FAIRSEQ = Path(os.environ.get("ASR_TEST_FAIRSEQ", _SPEECH.parent / "fairseq"))
_ICEFALL = Path(os.environ.get("ASR_TEST_ICEFALL", _SPEECH.parent / "icefall"))


@dataclass(frozen=True)
class AllowedSkip:
    reason: str  # a shell pattern for the reason that the test gives
    tests: list[str]  # shell patterns for the files that may give it
    why: str
    applies: bool = True


ALLOWED = [
    AllowedSkip(
        "needs a GPU",
        ["tests/kernels/test_on_a_gpu.py", "tests/trainer/test_cuda.py"],
        "tools/test_simulated_gpu.sh runs the second, and Triton's interpreter checks the kernels.",
        applies=not _IS_SIMULATED,
    ),
    AllowedSkip(
        "needs two GPUs",
        ["tests/trainer/test_cuda.py"],
        "tools/test_simulated_gpu.sh runs these.",
        applies=not _IS_SIMULATED,
    ),
    AllowedSkip(
        "needs a real GPU",
        ["tests/trainer/test_cuda.py"],
        "The simulated one has no timing, and counts its waits in tests/simulated_gpu.",
    ),
    AllowedSkip("needs bf16", ["tests/trainer/test_cuda.py"], "GPUs before Ampere lack it."),
    AllowedSkip(
        "needs a machine without a GPU",
        ["tests/tools/test_gpu_check.py"],
        "It tests the refusal on such a machine, which CI is.",
    ),
    AllowedSkip(
        "could not import 'k2'*",
        ["tests/lattices/*", "tests/decoding/test_hlg.py", "tests/losses/test_pruned.py"],
        "PyPI has no k2 for this torch. tools/test_k2.sh runs these, and allows no skip.",
    ),
    AllowedSkip(
        "needs a k2 that is built for this torch",
        ["tests/trainer/test_k2.py"],
        "Whole runs need today's torch. tools/test_k2.sh runs small forms of them.",
    ),
    AllowedSkip(
        "needs real speech*",
        ["tests/*"],
        "The corpora are not in the repository.",
        applies=not (_SPEECH / "an4").exists(),
    ),
    AllowedSkip(
        "needs fairseq's files*",
        ["tests/*"],
        "fairseq's checkpoints are not in the repository.",
        applies=not _FAIRSEQ.exists(),
    ),
    AllowedSkip(
        "needs icefall's files*",
        ["tests/models/zipformer/test_reference.py"],
        "The values that icefall has computed are not in the repository.",
        applies=not _ICEFALL.exists(),
    ),
    AllowedSkip(
        "needs sclite*",
        ["tests/scoring/test_sclite.py"],
        "It is a system package. .ci/run installs it, and allows no such skip.",
        applies=not os.environ.get("ASR_TESTS_NEED_SCLITE"),
    ),
    AllowedSkip(
        "needs the right to mount a tmpfs*",
        ["tests/records/test_full_disk.py", "tests/storage/test_cache.py"],
        "A disk that is really full needs a privilege that not every container has.",
    ),
    AllowedSkip(
        "needs two cores",
        ["tests/run/*"],
        "Contention between cores cannot be shown on one.",
        applies=len(os.sched_getaffinity(0)) < 2,
    ),
]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail on the listed skips as well")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_unlisted_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_unlisted_skip((yield), collector.config)


def _is_listed(path, reason):
    for skip in ALLOWED:
        covers_file = any(fnmatch(path, pattern) for pattern in skip.tests)
        if skip.applies and covers_file and fnmatch(reason, skip.reason):
            return True
    return False


def _fail_unlisted_skip(report, config):
    if not report.skipped:
        return report
    if hasattr(report, "wasxfail"):  # An expected failure guards as little as a skip.
        reason = f"xfail: {report.wasxfail}"
        del report.wasxfail
    else:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    if config.getoption("no_skips") or not _is_listed(report.nodeid.partition("::")[0], reason):
        report.outcome = "failed"
        report.longrepr = f"This skip is not allowed here (see tests/skips.py): {reason}"
    return report
