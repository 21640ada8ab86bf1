"""`tensor_orch` beside joblib and pipefunc, on two processes, on a million cells, and its guards.

python benchmarks/sweeps.py [peers] [workers] [large] [guards] [--against CHECKOUT]

The sweep is f(a, b) on a grid, g on each cell, and one sum. Each timing has a new process.
"""

import argparse
import os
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
    """Seconds, without the imports, and peak GiB. A peer may be another checkout of ours."""
    variables = os.environ if peer in PEERS else {**os.environ, "PYTHONPATH": peer}
    arguments = [peer if peer in PEERS else "ours", folder, str(rows), str(columns)]
    command = [sys.executable, __file__, "--one", *arguments]
    printed = subprocess.run(command, capture_output=True, check=True, env=variables).stdout
    return [float(x) for x in printed.split()]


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


def beside(peers, sizes=(100, 100, 101)):
    rounds = {peer: [] for peer in peers}
    for _ in range(3):
        for peer, times in rounds.items():
            with tempfile.TemporaryDirectory() as folder:
                times.append([in_new_process(peer, folder, rows, 100)[0] for rows in sizes])
    heads = ["microseconds a task", "cold", "warm", "one more coordinate"][: 1 + len(sizes)]
    print(f"| {' | '.join(heads)} |\n|{' --- |' * len(heads)}")
    for peer, times in rounds.items():
        medians = map(statistics.median, zip(*times, strict=True))
        print(f"| {peer} | {' | '.join(f'{x / 20_001 * 1e6:.1f}' for x in medians)} |")


def workers():
    print(f"With cells of 50 ms, two processes give {seconds_on(1) / seconds_on(2):.2f} times one.")


def large():
    print("| cells, cold | seconds | peak GiB |\n| --- | --- | --- |")
    for rows in (50, 500):
        with tempfile.TemporaryDirectory() as folder:
            seconds, memory = in_new_process("ours", folder, rows, 1000)
        print(f"| {2000 * rows:,} | {seconds:.1f} | {memory:.2f} |")


def tiny_calls(data, k):
    return sum(g(x) for x in range(100_000))


def training(data, k):
    import torch

    layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
    net, batch = torch.nn.Sequential(*layers), torch.ones(128, 256)
    optimiser = torch.optim.Adam(net.parameters())
    for _ in range(30):
        optimiser.zero_grad()
        net(batch).square().mean().backward()
        optimiser.step()


def summed(data, k):
    return float(data.sum())


def guards():
    """What it costs to record the code that cells run, and to watch what they share."""
    import numpy as np

    from torch_mlu_cross import tensor_orch as orch

    print("| cells | plain calls, ms a cell | cold sweep | ratio |\n| --- | --- | --- | --- |")
    for name, function, data, count in [
        ("30 Adam steps of a small network", training, None, 10),
        ("100,000 calls of a one-line Python function", tiny_calls, None, 10),
        ("the sum of a shared array of 200 MB", summed, np.ones(25_000_000), 100),
    ]:
        plain, swept = [], []
        for _ in range(3):
            start = time.perf_counter()
            for k in range(count):
                function(data, k)
            plain.append(time.perf_counter() - start)
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                orch.Runtime(folder).run(orch.define(function)(data, orch.Dim("k", range(count))))
                swept.append(time.perf_counter() - start)
        one, other = (statistics.median(times) / count * 1e3 for times in (plain, swept))
        print(f"| {name} | {one:.0f} | {other:.0f} | {other / one:.2f} |")


def one(peer, folder, rows, columns):
    sweep, rows, columns = PEERS[peer](folder), int(rows), int(columns)
    start = time.perf_counter()
    answer = sweep(rows, columns)
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
    assert answer == sum(g(f(a, b)) for a in range(rows) for b in range(columns))


def main():
    parts = {"peers": lambda: beside(PEERS), "workers": workers, "large": large, "guards": guards}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--against", help="time only this checkout of the package beside ours")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        one(*given.one)
    elif given.against:
        beside(["ours", os.path.abspath(given.against)], sizes=(100, 100))
    else:
        for part in given.parts or parts:
            parts[part]()


if __name__ == "__main__":
    main()
