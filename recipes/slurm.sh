#!/usr/bin/env bash
# Trains under SLURM, and requeues itself until the run has finished.
# Usage: sbatch [sbatch's options] slurm.sh TRAIN_PY exp_dir=FOLDER [overrides]
#
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4
#SBATCH --cpus-per-task=8 --mem=128G --time=4:00:00
#SBATCH --requeue --open-mode=append --signal=B:USR1@300
set -u

python=${PYTHON:-python3}
torchrun_ranks=${TORCHRUN_RANKS:-}  # for each node, with --ntasks-per-node=1; else a task is a rank
# Attempts in a row that may end without a new checkpoint. A run needs up to seven to get past a
# validation that always dies, so do not go below that.
most_idle=${MAX_IDLE_ATTEMPTS:-10}
# How long a task may outlive another, as a frozen one would. The survivors of a dead one need
# distributed.timeout_seconds at worst to notice, and then the time for a save.
linger_seconds=${LINGER_SECONDS:-600}

say() { echo "slurm.sh: $*" >&2; }

exp_dir=
for argument in "$@"; do
  [[ $argument == exp_dir=* ]] && exp_dir=${argument#exp_dir=}
done
exp_dir=${exp_dir#[\'\"]} && exp_dir=${exp_dir%[\'\"]}  # quotes that are meant for Hydra
exp_dir=${exp_dir/#\~\//$HOME/}
if [[ -z ${SLURM_JOB_ID:-} || -z $exp_dir || $exp_dir == *\$* ]]; then
  say "Usage: sbatch slurm.sh TRAIN_PY exp_dir=FOLDER [overrides], with FOLDER written out."
  exit 2
fi
if [[ -n $torchrun_ranks && ${SLURM_NTASKS_PER_NODE:-1} != 1 ]]; then
  say "TORCHRUN_RANKS needs --ntasks-per-node=1, since torchrun starts the ranks of its node."
  exit 2
fi
attempt=${SLURM_RESTART_COUNT:-0}

# Sets $idle_since to the first attempt that began at the newest checkpoint, taking $1 if that is
# new. It is kept in a file, since SLURM also requeues a job itself, as when a node fails.
note_progress() {
  local file=$exp_dir/.slurm-attempts known= steps=("$exp_dir"/checkpoints/step-????????)
  local now=$SLURM_JOB_ID:${steps[-1]##*/}
  [[ -f $file ]] && read -r known idle_since <"$file"
  [[ $known == "$now" ]] && return
  idle_since=$1
  mkdir -p "$exp_dir" && echo "$now $idle_since" >"$file" && return
  say "Cannot write to $exp_dir."
  exit 1
}

read_status() { cat "$exp_dir/status.json" 2>/dev/null; }

command=("$python")
if [[ -n $torchrun_ranks ]]; then
  host=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
  command+=(
    -m torch.distributed.run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$torchrun_ranks"
    --rdzv-backend=c10d --rdzv-endpoint="$host:${MASTER_PORT:-$((29000 + SLURM_JOB_ID % 1000))}"
    --rdzv-id="$SLURM_JOB_ID" --max-restarts=3
    --signals-to-handle=SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout=240
  )
fi

is_warned= is_cancelled=
trap 'is_warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'is_cancelled=1' TERM
note_progress "$attempt"
earlier_status=$(read_status)

# Some versions of srun do not take --cpus-per-task from the job. And a task that exits 75 must
# not have the others killed, which may still be saving.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait="$linger_seconds" \
  "${command[@]}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # each signal interrupts a wait
wait "$step"
code=$?

# srun and torchrun blur the ranks' exit status, so status.json decides. It holds the time of its
# writing: if it is as it was, it tells of an earlier attempt.
status=$(read_status)
pattern='"status": *"([a-z]+)"'
if [[ $status != "$earlier_status" && $status =~ $pattern ]]; then
  ending=${BASH_REMATCH[1]}
elif [[ -n $is_warned ]] || ((code > 128)); then
  ending=interrupted
else
  say "srun exited with $code, and no rank wrote to $exp_dir/status.json. The cause is above."
  exit 1
fi
case $ending in
  finished) exit 0 ;;
  refused) exit 2 ;;
  running) ending=killed ;;
esac
[[ -n $is_cancelled ]] && exit 75

# A failure is requeued too: a dead rank or node is one, and the next attempt gets past it.
note_progress $((attempt + 1))
if ((attempt + 1 - idle_since >= most_idle)); then
  say "Giving up ($ending): $most_idle attempts in a row have saved no new checkpoint."
  exit 1
fi
say "Requeueing after attempt $((attempt + 1)) ($ending)."
scontrol requeue "$SLURM_JOB_ID"
