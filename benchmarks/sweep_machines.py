"""Sweeps over a 200 MB array beside joblib, on two worker processes.

python benchmarks/sweep_machines.py [PEER ...]

Each of 40 cells sums the whole array. A peer has a process of its own, and they take turns.
"""

import contextlib
import gc
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

MEGABYTES, CELLS, WORKERS, ROUNDS = 200, 40, 2, 5


def load(seed):
    return np.full(MEGABYTES * 10**6 // 8, float(seed))


def score(data, k):
    return float(data.sum()) + k


def with_joblib(stack):
    from joblib import Parallel, delayed

    return lambda data: Parallel(WORKERS)(delayed(score)(data, k) for k in range(CELLS))


def with_ours(executor, stack):
    from torch_mlu_cross import tensor_orch as orch

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    runtime = stack.enter_context(orch.Runtime(folder, executor, workers=WORKERS))
    cells = orch.Dim("k", range(CELLS))
    return lambda data: runtime.run(orch.define(score)(data, cells)).tensor.tolist()


PEERS = {
    "joblib": with_joblib,
    "processes": lambda stack: with_ours("processes", stack),
    "dask": lambda stack: with_ours("dask", stack),
}


def held():
    """Bytes that this process and its workers have, with each shared page counted once."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    own = sum(info.rss - info.shared for info in (x.memory_info() for x in family))
    return own + psutil.disk_usage("/dev/shm").used


def extra_copies(work):
    gc.collect()
    time.sleep(2)  # Idle workers let go of the last array.
    peaks, done = [held()], threading.Event()

    def watch():
        while not done.wait(0.01):
            peaks.append(held())

    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return (max(peaks) - peaks[0]) / (MEGABYTES * 1e6)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def serve(peer):
    """Take the measure that each line of input names, on an array that no earlier sweep has seen."""
    with contextlib.ExitStack() as stack:
        sweep = PEERS[peer](stack)
        for seed, measure in enumerate(sys.stdin, 1):
            data = load(seed)

            def work(data=data, seed=seed):
                assert sweep(data) == [seed * len(data) + k for k in range(CELLS)]

            print(globals()[measure.strip()](work), flush=True)


def main(peers):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(subprocess.Popen([sys.executable, __file__, "serve", x], **pipes))
            for x in peers
        ]

        def ask(server, measure):
            print(measure.__name__, file=server.stdin, flush=True)
            return float(server.stdout.readline())

        first, _, *later = ([ask(x, seconds) for x in servers] for _ in range(ROUNDS + 2))
        copies = [ask(server, extra_copies) for server in servers]
    print(
        "| | seconds | with the workers' start | more copies in memory |\n| --- | --- | --- | --- |"
    )
    medians = map(statistics.median, zip(*later, strict=True))
    for row in zip(peers, medians, first, copies, strict=True):
        print("| {} | {:.2f} | {:.1f} | {:.2f} |".format(*row))


if __name__ == "__main__" and sys.argv[1:2] == ["serve"]:
    serve(sys.argv[2])
elif __name__ == "__main__":
    main(sys.argv[1:] or list(PEERS))
