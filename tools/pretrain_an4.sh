#!/usr/bin/env bash
# Usage: pretrain_an4.sh AN4 DIR [overrides for every run]
# Pretrain a small wav2vec 2.0 on AN4's audio. Fine-tune it, and its random initial weights too,
# on a tenth of the transcripts.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python
folder=$(realpath -m "$2")
"$python" "$root/tools/an4_tables.py" "$1" "$folder"
shift 2
common=("data.corpus_dir=$folder" "data.prepared_dir=$folder/prepared" 'data.dev=[dev.csv]' "$@")

pretrain=("$python" "$root/recipes/custom/pretrain.py" +exp=tiny_pretrain 'data.train=[audio.csv]')
"${pretrain[@]}" "${common[@]}" "exp_dir=$folder/random" train.max_steps=0
"${pretrain[@]}" "${common[@]}" "exp_dir=$folder/pretrained"

fine_tune() {
  "$root/recipes/custom/run.sh" +exp=tiny_finetune 'data.train=[tenth.csv]' 'data.test=[test.csv]' \
    "${common[@]}" "model.pretrained=$folder/$1" "exp_dir=$folder/$1-tuned" "${@:2}"
}
fine_tune pretrained
fine_tune random model.freeze_feature_extractor=false
