"""The vendor's acceptance figures, for whoever has a card. It has never run on one."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from ..backends import BackendError, bangpy, bangpy_host, use_backend, vendor
from .timing import median_seconds

_STANDARD = 0.6
_ROUNDS = 5


def diff3(result: np.ndarray, baseline: np.ndarray) -> tuple[float, float]:
    """The largest relative error where the baseline is not tiny, and absolute error elsewhere."""
    threshold = 1e-4 if baseline.dtype == np.float16 else 1e-6
    size = np.abs(baseline.astype(np.float64))
    error = np.abs(result.astype(np.float64) - baseline)
    large = size > threshold
    return float((error[large] / size[large]).max(initial=0)), float(error[~large].max(initial=0))


def report(vectors: int, quick: bool) -> bool:
    """Print the table for card 0, and return whether diff3 was 0 throughout."""
    with use_backend("bangpy"):
        print(f"{vendor.card_name(0)}, {vectors:,} vectors, against numpy.cross.")
    print("IO efficiency is the kernel's alone; the op's time includes the copies.\n")
    print(f"| case | diff3 | kernel, us | IO efficiency | {_STANDARD:.0%} | op, us | aten, us |")
    print("| --- " * 7 + "|")
    exact = [
        _measure(name, shape, dtype)
        for dtype in bangpy_host.DTYPES
        for name, shape in _layouts(vectors, quick)
    ]
    return all(exact)


def _layouts(vectors: int, quick: bool) -> Iterator[tuple[str, tuple[int, int, int]]]:
    yield "(N, 3)", (vectors, 3, 1)
    yield "(3, N)", (1, 3, vectors)
    yield "(B, 3, H, W)", (4, 3, vectors // 4)
    for step in [] if quick else [*range(2, 10), 17, 49, 196]:
        yield f"(N, 3, {step})", (vectors // step, 3, step)


def _measure(name: str, shape: tuple[int, int, int], dtype: torch.dtype) -> bool:
    kernel = bangpy.find_kernel(dtype, 0)
    if isinstance(kernel, str):
        raise BackendError(kernel)
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, *shape)).astype(bangpy_host.DTYPES[dtype])
    on_card = [torch.from_numpy(x).to("mlu:0") for x in (a, b)]

    def run(backend: str) -> torch.Tensor:
        with use_backend(backend):
            result = torch.ops.mlu.cross(*on_card, 1)
        torch.get_device_module("mlu").synchronize()
        return result

    errors = diff3(run("bangpy").cpu().numpy(), np.cross(a, b, axis=1))
    timer = kernel.built.time_evaluator(number=10, repeat=_ROUNDS, min_repeat_ms=0)
    seconds = timer(*kernel.upload(a, b, 0)).median
    times = median_seconds({b: functools.partial(run, b) for b in ("bangpy", "aten")}, _ROUNDS)
    print(
        f"| {a.dtype} {name} | {errors[0]:.2g}, {errors[1]:.2g} | {seconds * 1e6:,.0f} "
        f"| {_efficiency_cells(3 * a.nbytes / seconds)} "
        f"| {times['bangpy'] * 1e6:,.0f} | {times['aten'] * 1e6:,.0f} |",
        flush=True,
    )
    return errors == (0, 0)


def _efficiency_cells(bytes_per_second: float) -> str:
    model = vendor.model_of(0)
    if model is None or model.bytes_per_second is None:
        return f"{bytes_per_second / 1e9:.1f} GB/s | peak unknown"
    efficiency = bytes_per_second / model.bytes_per_second
    return f"{efficiency:.1%} | {'met' if efficiency >= _STANDARD else 'MISSED'}"
