"""Simulated memory traffic of the BANGPy kernel, beside its original design's scheme.

python benchmarks/bangpy_traffic.py
"""

from pathlib import Path

import numpy as np
import torch

import torch_mlu_cross
from torch_mlu_cross import bangpy_sim
from torch_mlu_cross.bangpy_sim import cards, facade

VECTORS = 4_000_000 // 3
LAYOUTS = {
    "(N, 3)": (VECTORS, 3, 1),
    "(3, N)": (1, 3, VECTORS),
    "(27, 3, 224, 224)": (27, 3, 224 * 224),
    "(65, 3, 143, 143)": (65, 3, 143 * 143),
    **{f"(N, 3, {step})": (VECTORS // step, 3, step) for step in [*range(2, 10), 17, 49]},
    "(B, 3, 14, 14)": (VECTORS // 196, 3, 196),
}
BASELINE = facade.load(Path(__file__).with_name("group_sharing_kernel.py")).GroupSharing


def launch_both(target: str, data: np.ndarray) -> list[bangpy_sim.Launch]:
    group, _, step = data.shape
    buffer_bytes = (cards.TARGETS[target].nram_size - 30 * 1024) // (18 * 128) * 128
    baseline = BASELINE(data.dtype.name, buffer_bytes // data.itemsize)
    arrays = [facade.bangpy.Array(data.reshape(-1, step), 0) for _ in range(3)]
    with bangpy_sim.card(target) as launches, torch_mlu_cross.use_backend("bangpy-sim"):
        torch.ops.mlu.cross(torch.from_numpy(data), torch.from_numpy(data), 1)
        facade.script.build_module.build(baseline, target, "baseline")(*arrays, 3 * group, step)
    return launches


def main() -> None:
    print(
        "| layout | bus, float16 | original | bus, float32 | original "
        "| busiest core | original | on-chip segments |"
    )
    print("| --- " * 8 + "|")
    for name, shape in LAYOUTS.items():
        cells, every = [name], []
        for dtype in ("float16", "float32"):
            pairs = [launch_both(target, np.zeros(shape, dtype)) for target in cards.TARGETS]
            cells += [f"{min(pair[k].bus_efficiency for pair in pairs):.1%}" for k in (0, 1)]
            every += pairs
        cells += [f"{max(pair[k].imbalance for pair in every):.3f}" for k in (0, 1)]
        cells.append(str(max(ours.total.on_chip_segments for ours, _ in every)))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
