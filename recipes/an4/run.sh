#!/usr/bin/env bash
# Usage: run.sh [--stage N] [--stop-stage M] [overrides]
set -euo pipefail

recipe=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-python3}
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x $recipe/../../.venv/bin/python ]]; then
  python=$recipe/../../.venv/bin/python
fi

stages=(0=download.py 1=prepare.py 2=train.py 3=decode.py)
exec "$python" -m asr_core.cli.stages "$recipe" "${stages[@]}" -- "$@"
