"""The `distributed` settings."""

from dataclasses import dataclass

from asr_core.errors import require_choice, require_not_negative, require_positive


@dataclass
class DistributedConfig:
    """Training on several GPUs. A rank is one training process, with one GPU.

    Attributes:
        nproc (ranks): How many ranks to start on this machine. Leave it out under torchrun, or with
            several tasks of srun.
        threads (threads for each rank): torch's CPU threads. With `null` it is `OMP_NUM_THREADS` if
            that is set; else 1 beside a GPU, and on a CPU the rank's cores, up to 16.
        timeout_seconds (seconds): How long a rank or a loader worker may show no sign of life
            before it counts as hung.
        join_seconds (seconds): How long the ranks wait for each other at the start, from the latest
            arrival. It also bounds their wait for rank 0 to lock `exp_dir`, or to verify the
            checkpoint to decode. With `null` it is `distributed.timeout_seconds`.
        shard_optimizer: Whether to divide the optimizer's state among the ranks, as ZeRO's first
            stage does. A lost rank then takes the run back to its last checkpoint.
        max_restarts (restarts): How often in a row the ranks of `distributed.nproc` are started
            again after one is lost, without a new checkpoint in between. With 0 the others still
            save, and the job fails.
        min_ranks (ranks): The fewest ranks with which `distributed.nproc` goes on, when it leaves
            out one that is lost twice without an update in between.
        reduce_dtype: The type in which the ranks add their gradients: `fp32`, or `bf16`, which
            halves the traffic between nodes and rounds each gradient to about three digits.
    """

    nproc: int = 1
    threads: int | None = None
    timeout_seconds: float = 300.0
    join_seconds: float | None = None
    shard_optimizer: bool = False
    max_restarts: int = 3
    min_ranks: int = 1
    reduce_dtype: str = "fp32"

    def __post_init__(self) -> None:
        require_positive("distributed", self, "nproc", "threads", "timeout_seconds", "join_seconds")
        require_positive("distributed", self, "min_ranks")
        require_not_negative("distributed", self, "max_restarts")
        require_choice("distributed.reduce_dtype", self.reduce_dtype, ("fp32", "bf16"))
