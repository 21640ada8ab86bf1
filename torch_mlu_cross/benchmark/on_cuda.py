"""The Triton back end beside torch on a GPU, timed by device events. It has never run on one."""

import functools
import statistics
from collections.abc import Callable

import torch

from ..backends import BackendError, triton, use_backend

_ROUNDS, _CALLS = 15, 10


def report(vectors: int, quick: bool) -> bool:
    """Print the table, and return whether every result was close to `torch.cross`'s."""
    if not torch.cuda.is_available():
        raise BackendError("this torch finds no CUDA device")
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}. GB/s for {vectors:,} vectors.\n"
    )
    print("| case | triton | torch.add | torch.cross | compiled | time / add's | close |")
    print("| --- " * 7 + "|")
    shapes = {
        "(N, 3)": (vectors, 3, 1),
        "(3, N)": (1, 3, vectors),
        "(B, 3, H, W)": (16, 3, vectors // 16),
    }
    shapes |= {f"(N, 3, {s})": (vectors // s, 3, s) for s in ([2] if quick else range(2, 9))}
    dtypes = [torch.float32] if quick else triton.DTYPES
    with use_backend("triton"):
        close = [
            _compare(name, shape, dtype, quick)
            for dtype in dtypes
            for name, shape in shapes.items()
        ]
    return all(close)


def _compare(name: str, shape: tuple[int, ...], dtype: torch.dtype, quick: bool) -> bool:
    a, b = (torch.rand(shape, dtype=dtype, device="cuda") for _ in range(2))
    calls: dict[str, Callable[[], torch.Tensor]] = {
        "triton": functools.partial(torch.ops.mlu.cross, a, b, 1),
        "add": functools.partial(torch.add, a, b),
        "cross": functools.partial(torch.cross, a, b, 1),
    }
    if not quick:
        torch.compiler.reset()
        calls["compiled"] = functools.partial(torch.compile(torch.cross, dynamic=False), a, b, 1)
    close = torch.allclose(
        calls["triton"](), calls["cross"](), rtol=0, atol=4 * torch.finfo(dtype).eps
    )
    rounds = [[_seconds(call) for call in calls.values()] for _ in range(_ROUNDS)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    cells = [f"{3 * a.nbytes / seconds / 1e9:,.0f}" for seconds in times] + ["-"] * quick
    label = f"{str(dtype).removeprefix('torch.')} {name}"
    print(
        f"| {label} | {' | '.join(cells)} | {times[0] / times[1]:.2f} | {'yes' if close else 'NO'} |"
    )
    return close


def _seconds(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(_CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _CALLS
