#!/usr/bin/env bash
# Lint, type-check and test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/setup.sh
source .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE  # the tests start Python some dozens of times

ruff check .
ruff format --check .
lint-imports --no-cache
mypy asr_core tools/*.py setup.py
mypy --package tools.campaign
for recipe in recipes/*/ examples/*/; do  # one at a time, as their modules have the same names
  mypy "$recipe"*.py
done
# One more than two cores, since some tests wait for a timeout.
pytest --numprocesses 3 --dist worksteal "$@"
