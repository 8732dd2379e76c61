"""The time of one optimizer step on the benchmark's model, on one thread."""

import math
import statistics
import time

import torch

from asr_core.optim import Madam
from asr_core.run.memory import Memory
from asr_core.system.tables import format_table

from benchmark_loops import CLASSES, MODEL, recipe


def main() -> None:
    torch.set_num_threads(1)
    Memory(torch.device("cpu"), None).apply_cap()  # the trainer's allocator settings
    params = list(recipe.build_model(recipe.ModelConfig(**MODEL), 80, CLASSES).parameters())
    optimizers = {
        "Adam": torch.optim.Adam(params),
        "Adam, fused": torch.optim.Adam(params, fused=True),
        "Madam": Madam(params, limit_grad_factor=math.inf),
        "Madam, l2_period=2": Madam(params, limit_grad_factor=math.inf, l2_period=2),
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(8):
        for param in params:
            param.grad = torch.randn_like(param)
        for name, optimizer in optimizers.items():
            started = time.perf_counter()
            optimizer.step()
            times[name].append(time.perf_counter() - started)
    means = {name: statistics.mean(each[2:]) for name, each in times.items()}
    rows = [(name, f"{1000 * x:.0f}", f"{x / means['Adam']:.1f}") for name, x in means.items()]
    print(format_table(("optimizer", "ms", "times Adam"), rows))


if __name__ == "__main__":
    main()
