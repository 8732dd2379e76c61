"""Where each job of a sweep writes."""

import hashlib
import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

_MAX_NAME_LENGTH = 120


def override_key(override: str) -> str:
    """Return the key that `override` sets, without Hydra's prefixes."""
    return override.partition("=")[0].lstrip("+~")


def swept_overrides(overrides: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return those of a job's `overrides` that the sweep's `command` does not fix.

    They alone name the job, so it keeps its folder when `train.max_steps` is raised.
    """
    arguments = [word for word in command if "=" in word and not word.startswith("-")]
    parsed = OverridesParser.create().parse_overrides(arguments)
    fixed = {override.key_or_group for override in parsed if not override.is_sweep_override()}
    fixed.add("exp_dir")
    return [override for override in overrides if override_key(override) not in fixed]


def job_name(overrides: Sequence[str]) -> str:
    """Return a folder's name for the swept `overrides`, such as `optim-adam__seed-1`.

    A name that must be shortened or stripped of unsafe characters gets a digest, to stay unique.
    """
    name = "__".join(sorted(override.lstrip("+") for override in overrides)).replace("=", "-")
    safe = re.sub(r"[^\w.+-]", "_", name)[:_MAX_NAME_LENGTH]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def find_run(exp_dir: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """Return the run in `exp_dir` that most of the swept `overrides` name, and the others.

    A sweep of decoding may vary both the run and the settings of its search.
    """
    for count in range(len(overrides), -1, -1):
        for chosen in combinations(overrides, count):
            run = exp_dir / job_name(chosen)
            if (run.expanduser() / "config.yaml").is_file():
                return run, [override for override in overrides if override not in chosen]
    return exp_dir / job_name(overrides), []
