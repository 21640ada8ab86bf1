"""The CPU benchmark, printed as Markdown tables."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .timing import machine, median_seconds

_ROUNDS = 15
_PEERS = ("ours", "torch.add", "torch.cross", "numpy.cross", "compiled")


class _Case(NamedTuple):
    name: str
    a: Tensor
    b: Tensor
    dim: int


def report(vectors: int, quick: bool) -> bool:
    """Print the comparison, and return whether every result had `torch.cross`'s bits."""
    print(f"{machine()}\nMedian microseconds for {vectors:,} vectors.")
    print("'compiled' is torch.compile(torch.cross). A dash: not run, or it cannot run.\n")
    print(f"| case | {' | '.join(_PEERS)} | ours / add | cross / ours | same bits |")
    print("| --- " * (len(_PEERS) + 4) + "|")
    dense = [_compare(case, not quick) for case in _dense_cases(vectors, quick)]
    other = [_compare(case, not quick) for case in _other_cases(vectors)]

    mean = statistics.geometric_mean(speedup for speedup, _ in dense)
    print(f"\nContiguous cases, geometric mean: {mean:.1f} times as fast as torch.cross.")
    ours, theirs = _forward_and_backward(vectors)
    print(
        f"Forward and backward, float32 (N, 3): {ours * 1e6:,.0f} against torch's "
        f"{theirs * 1e6:,.0f}, {theirs / ours:.1f} times as fast."
    )
    ours, theirs = _tiny_call()
    print(
        f"One (4, 3) call: {ours * 1e6:.1f} against torch's {theirs * 1e6:.1f}, "
        f"{ours / theirs:.1f} times as long."
    )
    return all(same for _, same in dense + other)


def _dense_cases(vectors: int, quick: bool) -> Iterator[_Case]:
    layouts: list[tuple[str, tuple[int, ...], int]] = [
        ("(N, 3)", (vectors, 3), 1),
        ("(3, N)", (3, vectors), 0),
        ("(B, 3, H, W)", (4, 3, vectors // 1024, 256), 1),
    ]
    layouts += [(f"(N, 3, {s})", (vectors // s, 3, s), 1) for s in ([2] if quick else range(2, 9))]
    dtypes = ["float32", "float16"] if quick else ["float32", "float64", "float16", "bfloat16"]
    for dtype in dtypes:
        for name, shape, dim in layouts:
            a, b = (_random(*shape).to(getattr(torch, dtype)) for _ in range(2))
            yield _Case(f"{dtype} {name}", a, b, dim)


def _other_cases(vectors: int) -> Iterator[_Case]:
    yield _Case("float32 (1, 3) x (N, 3)", _random(1, 3), _random(vectors, 3), 1)
    yield _Case("float32 x[:, :3]", _random(vectors, 4)[:, :3], _random(vectors, 4)[:, :3], 1)
    a, b = (_random(4, vectors // 1024, 256, 3).permute(0, 3, 1, 2) for _ in range(2))
    yield _Case("float32 channels-last", a, b, 1)


def _compare(case: _Case, with_compile: bool) -> tuple[float, bool]:
    """Print a row. Returns the speed-up over `torch.cross` and whether the results are equal."""
    name, a, b, dim = case
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: torch.ops.mlu.cross(a, b, dim),
        "torch.add": lambda: torch.add(a, b),
        "torch.cross": lambda: torch.cross(a, b, dim),
    }
    if a.dtype != torch.bfloat16:
        calls["numpy.cross"] = functools.partial(np.cross, a.numpy(), b.numpy(), axis=dim)
    if with_compile and (compiled := _compiled(case)):
        calls["compiled"] = compiled
    times = median_seconds(calls, _ROUNDS)
    same = torch.equal(torch.ops.mlu.cross(a, b, dim), torch.cross(a, b, dim))
    speedup = times["torch.cross"] / times["ours"]
    cells = [f"{times[peer] * 1e6:,.0f}" if peer in times else "-" for peer in _PEERS]
    cells += [f"{times['ours'] / times['torch.add']:.2f}", f"{speedup:.1f}"]
    print(f"| {name} | {' | '.join(cells)} | {'yes' if same else 'NO'} |", flush=True)
    return speedup, same


def _compiled(case: _Case) -> Callable[[], object] | None:
    """`torch.compile(torch.cross)` for this very case, or None without a C++ compiler."""
    torch.compiler.reset()
    call = functools.partial(torch.compile(torch.cross, dynamic=False), case.a, case.b, case.dim)
    try:
        call()
    except torch._dynamo.exc.TorchDynamoException:
        return None
    return call


def _forward_and_backward(vectors: int) -> tuple[float, float]:
    a, b = (_random(vectors, 3).requires_grad_() for _ in range(2))
    upstream = _random(vectors, 3)
    return _against_torch(lambda f: lambda: torch.autograd.grad(f(a, b, 1), (a, b), upstream))


def _tiny_call() -> tuple[float, float]:
    a, b = _random(4, 3), _random(4, 3)
    return _against_torch(lambda f: functools.partial(f, a, b, 1))


def _against_torch(
    make_call: Callable[[Callable[..., Tensor]], Callable[[], object]],
) -> tuple[float, float]:
    calls = {"ours": make_call(torch.ops.mlu.cross), "torch": make_call(torch.cross)}
    times = median_seconds(calls, _ROUNDS)
    return times["ours"], times["torch"]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)
