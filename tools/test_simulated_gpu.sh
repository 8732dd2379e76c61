#!/usr/bin/env bash
# Run the CUDA tests on simulated GPUs, in .venv. Arguments go to pytest.
# This needs g++, and a torch that was built without CUDA.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! grep --quiet '^cuda.* = None' .venv/lib/*/site-packages/torch/version.py; then
  echo "No GPU is simulated, since .venv's torch is built for CUDA. See CONTRIBUTING.md." >&2
  [[ -z ${ASR_TESTS_NEED_SIMULATED_GPU:-} ]]
  exit
fi

ASR_SIMULATED_GPUS=3 exec .venv/bin/python -m pytest -p tests.skips -p no:cacheprovider \
  -o testpaths="tests/trainer/test_cuda.py tests/simulated_gpu" "$@"
