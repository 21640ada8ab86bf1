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
_SIZES = (4, 100, 500, 1_000, 1_500, 2_000, 3_000, 10_000)
_PEERS = ("ours", "torch.add", "torch.cross", "numpy.cross", "compiled")
_Cross = Callable[[Tensor, Tensor, int], Tensor]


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
    print("\nfloat32 (N, 3) by size. Each pair is ours and torch.cross, and then their ratio.\n")
    print("| N | forward | ratio | forward and backward | ratio |")
    print("| --- " * 5 + "|")
    for size in (*(size for size in _SIZES if size < vectors), vectors):
        print(f"| {size:,} | {_by_size(size, _forward)} | {_by_size(size, _with_backward)} |")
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
    except RuntimeError:
        return None
    return call


def _forward(cross: _Cross, a: Tensor, b: Tensor) -> Callable[[], object]:
    return functools.partial(cross, a, b, 1)


def _with_backward(cross: _Cross, a: Tensor, b: Tensor) -> Callable[[], object]:
    upstream = torch.ones_like(a)
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    return lambda: torch.autograd.grad(cross(a, b, 1), (a, b), upstream)


def _by_size(size: int, make_call: Callable[[_Cross, Tensor, Tensor], Callable[[], object]]) -> str:
    """Two cells of the table of sizes."""
    a, b = _random(size, 3), _random(size, 3)
    calls = {"ours": make_call(torch.ops.mlu.cross, a, b), "torch": make_call(torch.cross, a, b)}
    ours, theirs = median_seconds(calls, _ROUNDS).values()
    return f"{ours * 1e6:,.1f}, {theirs * 1e6:,.1f} | {ours / theirs:.2f}"


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)
