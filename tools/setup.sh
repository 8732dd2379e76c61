#!/usr/bin/env bash
# Create .venv with all that the demo and the tests need. Quick when that is done already.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

wanted=$({ pwd; cat setup.py tools/setup.sh; } | sha256sum)
[[ -x .venv/bin/asr && $(cat .venv/installed 2>/dev/null) == "$wanted" ]] && exit

[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet torch==2.13.0
.venv/bin/python -m pip install --quiet --editable '.[demo,dev,sweeps,wav2vec2]'
echo "$wanted" > .venv/installed
