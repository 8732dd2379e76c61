"""Where each job of a sweep writes."""

import hashlib
import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

_LONGEST_NAME = 120


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def swept(overrides: Sequence[str], command: Sequence[str]) -> list[str]:
    """Those of a job's `overrides` that the sweep's `command` does not fix.

    They alone name the job, so it keeps its folder when `train.max_steps` is raised.
    """
    arguments = [each for each in command if "=" in each and not each.startswith("-")]
    parsed = OverridesParser.create().parse_overrides(arguments)
    fixed = {each.key_or_group for each in parsed if not each.is_sweep_override()}
    return [each for each in overrides if key_of(each) not in {*fixed, "exp_dir"}]


def job_name(overrides: Sequence[str]) -> str:
    name = "__".join(sorted(each.lstrip("+") for each in overrides)).replace("=", "-")
    safe = re.sub(r"[^\w.+-]", "_", name)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def find_run(exp_dir: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """For decoding: the run that most of the swept `overrides` name, and the others of them."""
    for count in range(len(overrides), -1, -1):
        for chosen in combinations(overrides, count):
            if ((run := exp_dir / job_name(chosen)).expanduser() / "config.yaml").is_file():
                return run, [each for each in overrides if each not in chosen]
    return exp_dir / job_name(overrides), []
