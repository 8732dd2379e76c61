#!/usr/bin/env bash
# Run the CUDA tests on simulated GPUs, in the active environment. Arguments go to pytest.
# This needs g++, and a torch that was built without CUDA.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ASR_SIMULATED_GPUS=3 exec python -m pytest -p tests.skips -p no:cacheprovider \
  tests/trainer/test_cuda.py tests/simulated_gpu "$@"
