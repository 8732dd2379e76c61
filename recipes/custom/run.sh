#!/usr/bin/env bash
# Usage: run.sh [--stage N] [--stop-stage M] [overrides]
# Stages: 1 prepare, 2 train, 3 decode and score. Each skips what is done already.
# Stage 3 first makes what its method needs of the stages lm, lexicon and graph, in that order.
set -euo pipefail

recipe=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-python3}
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x $recipe/../../.venv/bin/python ]]; then
  python=$recipe/../../.venv/bin/python
fi

first=0 last=3 overrides=() part=()
while (($#)); do
  case $1 in
    --stage | --stop-stage)
      case ${2:-} in
        [0-9]) number=$2 ;;
        lm | lexicon | graph) number=3; [[ $1 == --stage ]] || part=("decode.stop_after=$2") ;;
        *) echo "Refused: $1 takes a stage from 0 to 3, or lm, lexicon or graph." >&2; exit 2 ;;
      esac
      if [[ $1 == --stage ]]; then first=$number; else last=$number; fi
      shift 2 ;;
    -h | --help) sed -n '2,4s/^# //p' "$0"; exit ;;
    *) overrides+=("$1"); shift ;;
  esac
done

# The script runs in the background so that a stop signal to this shell can be passed on to it.
# ASR_RUN_SH tells it to die with this shell, should that be killed outright.
stage() {
  ((first <= $1 && $1 <= last)) || return 0
  echo "Stage $1: $2" >&2
  ASR_RUN_SH=1 "$python" "$recipe/$2" "${overrides[@]}" "${@:3}" &
  local job=$! stopped=
  trap 'stopped=1; kill -TERM $job 2>/dev/null || true' TERM INT USR1
  while kill -0 $job 2>/dev/null; do wait $job || true; done
  wait $job
  [[ -z $stopped ]] || exit 75
}

stage 1 prepare.py
stage 2 train.py
stage 3 decode.py "${part[@]}"
