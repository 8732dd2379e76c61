#!/usr/bin/env bash
# Do our promises hold on this machine's GPUs? --help lists the options. It installs nothing, and
# uses $PYTHON, else the Python on the path, else, if that has no torch, the checkout's .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

python=${PYTHON:-python3}
has_torch='import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
if [[ -z ${PYTHON:-} && -x $root/.venv/bin/python ]] && ! python3 -c "$has_torch"; then
  python=$root/.venv/bin/python
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
unset PYTHONDONTWRITEBYTECODE  # Python starts some twenty times

if ! problem=$("$python" -c 'import asr_core.launcher.main' 2>&1); then
  echo "$python cannot import asr-core: ${problem##*$'\n'}. Run tools/setup.sh, or set PYTHON." >&2
  exit 2
fi
exec "$python" "$root/tools/gpu_check.py" "$@"
