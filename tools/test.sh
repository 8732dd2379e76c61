#!/usr/bin/env bash
# Lint, type-check, build the manual and test. Arguments go to pytest.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools/setup.sh
source .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE  # the tests start Python some dozens of times
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1  # Huge pages spare the many processes their page faults.

ruff check .
ruff format --check .

check_imports_types_and_manual() {
  local status=0
  lint-imports --no-cache || status=$?
  mypy asr_core setup.py tools/*.py benchmarks/*.py || status=$?
  mypy --explicit-package-bases tools/manual || status=$?
  for recipe in recipes/*/ examples/*/; do  # one at a time, as their modules have the same names
    mypy "$recipe"*.py || status=$?
  done
  python -m tools.manual --check || status=$?
  return $status
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
log=$scratch/checks.txt gpu_log=$scratch/gpu.txt
export ASR_TEST_MODELS=$scratch  # Both runs of pytest use the same trained models.

# These checks use one core, so they run beside the tests, and are shown after them.
check_imports_types_and_manual >"$log" 2>&1 &
checks=$!

# torch finds a simulated GPU only as it is imported, so those tests need a process of their own.
# pytest's status 5 means that the arguments select none of them.
{ tools/test_simulated_gpu.sh --quiet "$@" || (($? == 5)); } >"$gpu_log" 2>&1 &
gpu_tests=$!

status=0
# One worker more than two cores, since some tests wait for a timeout. Each takes whole files,
# whose fixtures are then made once, in the order that tests/conftest.py gives them.
pytest -p tests.skips --numprocesses 3 --dist loadfile --no-loadscope-reorder "$@" || status=$?
wait $gpu_tests || status=$?
sed 's/^/simulated GPU: /' "$gpu_log"
if wait $checks; then
  echo "import-linter, mypy and the manual's build have passed."
else
  status=$?
  cat "$log"
  echo "import-linter, mypy or the manual's build has failed: see above."
fi
exit $status
