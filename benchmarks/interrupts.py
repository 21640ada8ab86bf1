"""How long a signal handler, such as that of Ctrl-C, waits during long eliminations.

python benchmarks/interrupts.py

The graphs are random, with 3-wide variables and three edges for each, so any order fills in much.
"""

import contextlib
import signal
import time
from collections.abc import Callable

import numpy as np

from torch_mlu_cross.benchmark.timing import machine
from torch_mlu_cross.factor import GraphError
from torch_mlu_cross.factor.sparse import cholesky, ordering, qr
from torch_mlu_cross.factor.sparse.analysis import Analysis
from torch_mlu_cross.factor.sparse.block_rows import Pattern
from torch_mlu_cross.factor.sparse.inverse import SelectedInverse
from torch_mlu_cross.factor.sparse.triangle import Damping

PERIOD, PATIENCE = 0.01, 3.0
DAMPING = Damping(np.ones((1, 1)), np.zeros((1, 1)))
RNG = np.random.default_rng(0)


def random_pattern(count: int) -> Pattern:
    pairs = np.stack([np.arange(3 * count) % count, RNG.integers(count, size=3 * count)], 1)
    return Pattern.of_rows([pairs], [3], np.full(count, 3))


def analysed(pattern: Pattern) -> Analysis:
    neighbours, free = ordering.adjacency(pattern), np.ones(len(pattern.widths), bool)
    order = ordering.fill_reducing(neighbours, pattern.widths, free, ~free)
    return Analysis(pattern, neighbours, order)


def eliminations(count: int) -> dict[str, Callable[[], object]]:
    analysis = analysed(random_pattern(count))
    values, residuals = RNG.standard_normal((1, 54 * count)), RNG.standard_normal((1, 9 * count))
    triangle = cholesky.factorize(analysis, values, DAMPING)
    return {
        f"Cholesky of {count:,} variables": lambda: cholesky.factorize(analysis, values, DAMPING),
        "its covariances": lambda: SelectedInverse(triangle),
        "its QR": lambda: qr.factorize(analysis, values, residuals, DAMPING),
    }


def report(name: str, work: Callable[[], object]) -> None:
    heard = [time.perf_counter()]

    def handle(*_: object) -> None:
        heard.append(time.perf_counter())
        if heard[-1] - heard[0] > PATIENCE:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, PERIOD, PERIOD)
    with contextlib.suppress(TimeoutError, GraphError):
        work()
    signal.setitimer(signal.ITIMER_REAL, 0)
    heard.append(time.perf_counter())
    print(f"| {name} | {heard[-1] - heard[0]:.1f} | {np.diff(heard).max():.2f} |", flush=True)


def main() -> None:
    for compile_first in eliminations(20).values():
        compile_first()
    print(f"{machine()}\n\n| work | watched for, s | longest wait, s |\n| --- | --- | --- |")
    too_large = random_pattern(100_000)
    report("refusing 100,000 variables", lambda: analysed(too_large))
    for name, work in eliminations(6000).items():
        report(name, work)


if __name__ == "__main__":
    main()
