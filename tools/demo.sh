#!/usr/bin/env bash
# Train and score a small model on synthetic speech, under ./demo. Arguments go to `asr demo`.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/tools/setup.sh"
exec "$root/.venv/bin/asr" demo "$@"
