#!/usr/bin/env bash
# Create .venv with all that the demo and the tests need. Quick when that is done already.
# TORCH_INDEX_URL chooses a build of torch other than the default, for an older GPU or driver or
# for no GPU: see docs/guides/install.md. Later calls without it keep that build. PYTHON chooses the
# interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

refuse() {
  echo "Refused: $1" >&2
  exit 2
}

# pyenv builds Python without optimisation, which slows the tests and each update of a small model.
# So a later python3 on the PATH is preferred if it is optimised, complete and of the same version.
choose_python() {
  local version candidate
  local print_version='import sys; print(sys.version_info[:2])'
  local must_be_fit='
import ensurepip, os, sys, sysconfig
options = sysconfig.get_config_var("CONFIG_ARGS")
assert "--enable-optimizations" in options or sys.base_prefix == "/usr"  # Debian does not say so.
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")  # Triton compiles against it.
'
  version=$(python3 -c "$print_version")
  while read -r candidate; do
    if [[ $("$candidate" -c "$must_be_fit$print_version" 2>/dev/null) == "$version" ]]; then
      echo "$candidate"
      return
    fi
  done < <(type -ap python3)
  echo python3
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

[[ -x .venv/bin/python ]] || "${PYTHON:-$(choose_python)}" -m venv .venv
[[ -z $index ]] || echo "$index" > .venv/torch-index
index=$(cat .venv/torch-index 2>/dev/null || true)
.venv/bin/python -m pip install --quiet torch==2.13.0 ${index:+--index-url "$index"}
.venv/bin/python -m pip install --quiet --editable \
  '.[demo,dev,faster-whisper,lora,mlflow,normalizer,onnx,sweeps,wandb,wav2vec2,whisper]'
echo "$wanted" > .venv/installed
