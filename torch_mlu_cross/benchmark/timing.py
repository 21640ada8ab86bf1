"""Side-by-side timing on a noisy machine."""

import platform
import re
import statistics
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

_SAMPLE_SECONDS = 0.005


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's median time. The calls take turns, so that a slow spell hits them alike."""
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(_SAMPLE_SECONDS / min(timeit.repeat(call, number=1, repeat=2))))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The first run pays for the caches and sleeping threads that the last contestant left.
            _, seconds = timeit.repeat(call, number=repeats[name], repeat=2)
            samples[name].append(seconds / repeats[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def machine() -> str:
    """One line on the hardware and torch."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
