"""Simulated memory traffic of the BANGPy kernel, beside its original design's scheme.

python benchmarks/bangpy_traffic.py                 # the table of layouts
python benchmarks/bangpy_traffic.py --steps 1 256   # the worst of all those steps
"""

import argparse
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
    **{f"(N, 3, {step})": (VECTORS // step, 3, step) for step in [2, 3, 8, 13, 14, 17, 49, 215]},
    "(B, 3, 14, 14)": (VECTORS // 196, 3, 196),
    "(N, 3, 427)": (VECTORS // 427, 3, 427),
}
BASELINE = facade.load(Path(__file__).with_name("group_sharing_kernel.py")).GroupSharing
DTYPES = ("float16", "float32")
# Of each size of NRAM, the target whose cores get the smallest shares.
MOST_CORES = ("mlu290", "mlu370-m8")
Shape = tuple[int, int, int]


def ours(target: str, dtype: str, shape: Shape) -> bangpy_sim.Launch:
    data = torch.from_numpy(np.zeros(shape, dtype))
    with bangpy_sim.card(target) as launches, torch_mlu_cross.use_backend("bangpy-sim"):
        torch.ops.mlu.cross(data, data, 1)
    return launches[0]


def original(target: str, dtype: str, shape: Shape) -> bangpy_sim.Launch:
    buffer_bytes = (cards.TARGETS[target].nram_size - 30 * 1024) // (18 * 128) * 128
    kernel = BASELINE(dtype, buffer_bytes // np.dtype(dtype).itemsize)
    arrays = [facade.bangpy.Array(np.zeros(shape, dtype), 0) for _ in range(3)]
    with bangpy_sim.card(target) as launches:
        facade.script.build_module.build(kernel, target, "original")(*arrays, shape[0], shape[2])
    return launches[0]


def bytes_a_call(launch: bangpy_sim.Launch) -> float:
    return launch.total.gdram_bytes / launch.total.intrinsic_calls


def print_layouts() -> None:
    print(
        "| layout | bus, float16 | original | bus, float32 | original "
        "| busiest core | original | on-chip segments | bytes a call |"
    )
    print("| --- " * 9 + "|")
    for name, shape in LAYOUTS.items():
        runs = {
            (scheme, dtype): [scheme(target, dtype, shape) for target in cards.TARGETS]
            for dtype in DTYPES
            for scheme in (ours, original)
        }
        new, old = ([x for d in DTYPES for x in runs[scheme, d]] for scheme in (ours, original))
        cells = [
            name,
            *(f"{min(x.bus_efficiency for x in launches):.1%}" for launches in runs.values()),
            *(f"{max(x.imbalance for x in launches):.3f}" for launches in (new, old)),
            str(max(x.total.on_chip_segments for x in new)),
            f"{min(map(bytes_a_call, new)):,.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_worst(steps: range) -> None:
    print("| dtype | bus | at step | busiest core | on-chip segments | bytes a call |")
    print("| --- " * 6 + "|")
    for dtype in DTYPES:
        runs = [
            (step, ours(target, dtype, (VECTORS // step, 3, step)))
            for step in steps
            for target in MOST_CORES
        ]
        bus, step = min((x.bus_efficiency, step) for step, x in runs)
        print(
            f"| {dtype} | {bus:.1%} | {step} | {max(x.imbalance for _, x in runs):.3f} "
            f"| {max(x.total.on_chip_segments for _, x in runs)} "
            f"| {min(bytes_a_call(x) for _, x in runs):,.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs=2, type=int, metavar=("FIRST", "LAST"))
    if steps := parser.parse_args().steps:
        print_worst(range(steps[0], steps[1] + 1))
    else:
        print_layouts()


if __name__ == "__main__":
    main()
