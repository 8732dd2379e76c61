"""The tests. Every process of theirs imports this package before it imports torch."""

import os

if os.environ.get("ASR_SIMULATED_GPUS"):
    from tests import simulated_gpu

    simulated_gpu.install(int(os.environ["ASR_SIMULATED_GPUS"]))
