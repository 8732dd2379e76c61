#!/usr/bin/env bash
# Create .venv with all that the demo and the tests need. Quick when that is done already.
# TORCH_INDEX_URL chooses a build of torch other than the default, for an older GPU or driver or
# for no GPU: see docs/guides/install.md. Later calls without it keep that build.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

refuse() {
  echo "Refused: $1" >&2
  exit 2
}

system=$(uname -s)
[[ $system == Linux ]] ||
  refuse "asr-core needs Linux, not $system: use a container or a virtual machine."

index=${TORCH_INDEX_URL:-}
if [[ -n $index && $index != "$(cat .venv/torch-index 2>/dev/null)" ]]; then
  # pip would take the installed build for good enough, and two builds' CUDA libraries collide.
  ! compgen -G '.venv/lib/*/site-packages/torch-*.dist-info' >/dev/null ||
    refuse ".venv has a torch that is not from TORCH_INDEX_URL. Delete .venv, and run this again."
fi

wanted=$({ pwd; cat setup.py tools/setup.sh; } | sha256sum)
[[ -x .venv/bin/asr && $(cat .venv/installed 2>/dev/null) == "$wanted" ]] && exit

[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
[[ -z $index ]] || echo "$index" > .venv/torch-index
index=$(cat .venv/torch-index 2>/dev/null || true)
.venv/bin/python -m pip install --quiet torch==2.13.0 ${index:+--index-url "$index"}
.venv/bin/python -m pip install --quiet --editable \
  '.[demo,dev,faster-whisper,lora,normalizer,onnx,sweeps,wav2vec2,whisper]'
echo "$wanted" > .venv/installed
