"""`tensor_orch` beside joblib and pipefunc, then on two processes, then on a million cells.

python benchmarks/sweeps.py

The sweep is f(a, b) on a grid, g on each cell, and one sum. Each timing has a new process.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time


def f(a, b):
    return a * 0.5 + b


def g(x):
    return x * x


def total(y):
    return float(y.sum() if hasattr(y, "sum") else sum(y))


def with_ours(folder):
    from torch_mlu_cross import tensor_orch as orch

    def sweep(rows, columns):
        cells = orch.define(f)(orch.Dim("a", range(rows)), orch.Dim("b", range(columns)))
        summed = orch.define(reduce=["a", "b"])(total)(orch.define(g)(cells))
        return orch.Runtime(folder).run(summed).sel()

    return sweep


def with_joblib(folder):
    import joblib

    first, second, last = map(joblib.Memory(folder, verbose=0).cache, (f, g, total))
    return lambda rows, columns: last(
        [second(first(a, b)) for a in range(rows) for b in range(columns)]
    )


def with_pipefunc(folder):
    from pipefunc import PipeFunc, Pipeline

    steps = [
        PipeFunc(f, "x", mapspec="a[i], b[j] -> x[i, j]", cache=True),
        PipeFunc(g, "y", mapspec="x[i, j] -> y[i, j]", cache=True),
        PipeFunc(total, "z", cache=True),
    ]
    pipeline = Pipeline(
        steps, cache_type="disk", cache_kwargs={"cache_dir": folder, "lru_shared": False}
    )

    def sweep(rows, columns):
        inputs = {"a": list(range(rows)), "b": list(range(columns))}
        return pipeline.map(inputs, parallel=False, storage="dict", show_progress=False)["z"].output

    return sweep


PEERS = {"ours": with_ours, "joblib": with_joblib, "pipefunc": with_pipefunc}


def in_new_process(peer, folder, rows, columns):
    """Seconds, without the imports, and peak GiB."""
    command = [sys.executable, __file__, peer, folder, str(rows), str(columns)]
    return [
        float(x) for x in subprocess.run(command, capture_output=True, check=True).stdout.split()
    ]


def spin(k):
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass
    return k


def seconds_on(workers):
    from torch_mlu_cross import tensor_orch as orch

    with orch.Runtime(None, "processes", workers=workers) as runtime:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            runtime.run(orch.define(spin)(orch.Dim("k", range(40))))
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main():
    rounds = {peer: [] for peer in PEERS}
    for _ in range(3):
        for peer, times in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                times.append(
                    [in_new_process(peer, folder, rows, 100)[0] for rows in (100, 100, 101)]
                )
    print("| microseconds a task | cold | warm | one more coordinate |\n| --- | --- | --- | --- |")
    for peer, times in rounds.items():
        cells = [
            f"{statistics.median(column) / 20_001 * 1e6:.0f}" for column in zip(*times, strict=True)
        ]
        print(f"| {peer} | {' | '.join(cells)} |")
    one, two = seconds_on(1), seconds_on(2)
    print(
        f"\nWith cells of 50 ms of Python and workers started, two processes give {one / two:.2f} times one."
    )
    print("\n| cells, cold | seconds | peak GiB |\n| --- | --- | --- |")
    for rows in (50, 500):
        with tempfile.TemporaryDirectory() as folder:
            seconds, memory = in_new_process("ours", folder, rows, 1000)
        print(f"| {2000 * rows:,} | {seconds:.1f} | {memory:.2f} |")


if __name__ == "__main__" and len(sys.argv) == 1:
    main()
elif __name__ == "__main__":
    sweep, (rows, columns) = PEERS[sys.argv[1]](sys.argv[2]), map(int, sys.argv[3:])
    start = time.perf_counter()
    answer = sweep(rows, columns)
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
    assert answer == sum(g(f(a, b)) for a in range(rows) for b in range(columns))
