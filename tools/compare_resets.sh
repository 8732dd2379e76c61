#!/usr/bin/env bash
# Usage: compare_resets.sh DIR data.corpus_dir=AN4 [overrides]
# Train the tiny model with Madam for 1,000 updates, then for 300 more after each kind of reset.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
folder=$1
shift
train=("$root/.venv/bin/python" "$root/recipes/an4/train.py" +exp=tiny optim=madam schedule=gloam
  schedule.decay_per_epoch=1 optim.lr=2e-3 train.batch_seconds=12 train.validate_every_steps=100
  "data.prepared_dir=$folder/prepared" "$@")
"${train[@]}" "exp_dir=$folder/base" train.max_steps=1000 2>/dev/null

go_on() {
  echo "$1"
  "${train[@]}" "exp_dir=$folder/$1" "${@:2}" 2>&1 | grep -o 'step [0-9]*  dev: [^(]*'
}
restore=("checkpoint.restore_file=$folder/base" train.max_steps=1300)
go_on no_reset "${restore[@]}"
for flag in reset_optimizer reset_lr_scheduler reset_dataloader; do
  go_on $flag "${restore[@]}" checkpoint.$flag=true
done
go_on finetune_from_model "checkpoint.finetune_from_model=$folder/base" train.max_steps=300
