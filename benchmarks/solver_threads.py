"""A solve and its phases, on one thread and on all that torch has.

python benchmarks/solver_threads.py GRAPH_FILE...
"""

import sys
from pathlib import Path

import torch
from pose_graphs import PHASES, timed

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine

ROUNDS = 5


def compare(path: Path, most: int) -> None:
    factor.read(path).optimize()
    runs = {1: [], most: []}
    for _ in range(ROUNDS):
        for threads, own in runs.items():
            torch.set_num_threads(threads)
            own.append(timed(factor.read(path).optimize))
    for threads, own in runs.items():
        seconds, result = sorted(own, key=lambda pair: pair[0])[ROUNDS // 2]
        cells = (f"{x * 1e3:,.0f}" for x in [seconds, *(result.seconds[name] for name in PHASES)])
        print(f"| {path.stem} | {threads} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    print(f"{machine()}. Milliseconds, medians of {ROUNDS}.\n")
    print(f"| graph | threads | solve | {' | '.join(PHASES)} |\n{'| --- ' * (len(PHASES) + 3)}|")
    most = torch.get_num_threads()
    for name in sys.argv[1:]:
        compare(Path(name), most)
