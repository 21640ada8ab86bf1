"""The `solve` command with an empty cache and then with a full one, beside another checkout's.

python benchmarks/first_solve.py GRAPH [CHECKOUT]

The two run at the same time, a core each, so that a drift in the machine's speed reaches both.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COMMAND = "import sys; from torch_mlu_cross.cli import main; sys.exit(main())"


def cold_and_warm(checkout: Path) -> str:
    graph, seconds = Path(sys.argv[1]).resolve(), []
    with tempfile.TemporaryDirectory() as cache:
        settings = {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", COMMAND, "solve", graph],
                cwd=cache,
                env=os.environ | settings,
                capture_output=True,
                check=True,
            )
            seconds.append(time.perf_counter() - start)
    return f"| {checkout.name} | {seconds[0]:.1f} | {seconds[1]:.1f} |"


if __name__ == "__main__":
    checkouts = [Path(__file__).resolve().parents[1], *(Path(x).resolve() for x in sys.argv[2:])]
    with ThreadPoolExecutor() as pool:
        print("| seconds | empty cache | full cache |\n| --- | --- | --- |")
        print(*pool.map(cold_and_warm, checkouts), sep="\n")
