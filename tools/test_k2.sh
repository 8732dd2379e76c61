#!/usr/bin/env bash
# Test the modules that touch k2 against PyPI's k2, in .venv-k2. Arguments go to pytest.
# That k2 is built for torch 1.13.1, so this needs x86-64 Linux and Python 3.11.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=.venv-k2/bin/python wheel=.venv-k2/k2-1.23.4-py3-none-any.whl
wanted=$({ pwd; cat tools/test_k2.sh; } | sha256sum)
if [[ $(cat .venv-k2/installed 2>/dev/null) != "$wanted" ]]; then
  "${PYTHON:-python3}" -m venv .venv-k2
  $python -m pip install --quiet torch==1.13.1 'numpy<2' graphviz 'pytest>=9' \
    regex sentencepiece xopen
  # The wheels' tags are malformed, so pip must be told which file to take, and given a new name.
  $python -m pip download --quiet --dest .venv-k2 --no-deps --only-binary=:all: \
    --implementation 1 --python-version 1 --abi none --platform any \
    --ignore-requires-python k2==1.23.4
  mv .venv-k2/k2-1.23.4-py3.11-none-any.whl "$wheel"
  $python -m pip install --quiet --no-deps --ignore-requires-python "$wheel"
  rm "$wheel"
  echo "$wanted" > .venv-k2/installed
fi

unset PYTHONDONTWRITEBYTECODE
$python -m pytest --noconftest -p tests.old_torch -p tests.skips --no-skips \
  tests/lattices tests/decoding/test_hlg.py tests/losses/test_pruned.py "$@"
