"""The settings of torch that a cell inherits from whoever runs it, and seeded randomness."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ... import backends
from . import turns


class Context(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    dtype: torch.dtype
    device: torch.device
    matmul_precision: str
    backend: str | None

    @classmethod
    def capture(cls) -> "Context":
        devices = ["cpu", "cuda", "xpu", "mps", *(["mlu"] if hasattr(torch, "mlu") else [])]
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple(
                (d, torch.get_autocast_dtype(d)) for d in devices if torch.is_autocast_enabled(d)
            ),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_float32_matmul_precision(),
            backends.chosen(),
        )

    def key(self) -> bytes:
        # Without an MLU, "cpu", "aten" and the automatic choice all give the same bits.
        same = self.backend in ("cpu", "aten") and not hasattr(torch, "mlu")
        settings = self._replace(backend=None if same else self.backend)
        return f"{tuple(settings)} {torch.__version__} {sys.implementation.cache_tag}".encode()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """On a worker. The dtype and precision belong to the whole process, so they stay set."""
        if torch.get_default_dtype() != self.dtype:
            torch.set_default_dtype(self.dtype)
        if torch.get_float32_matmul_precision() != self.matmul_precision:
            torch.set_float32_matmul_precision(self.matmul_precision)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            if self.device != torch.get_default_device():
                stack.enter_context(self.device)
            stack.enter_context(backends.choosing(self.backend))
            yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random` for a block, and restore them after.

    Threads share those generators, so they take such blocks in turn, and a run warns if they wait.
    A cell that draws only inside one gives the same result on any executor. Dask's own threads draw
    from `random` too, so there use a `random.Random(seed)` in its place.
    """
    with (
        turns.seeding(),
        torch.random.fork_rng(
            range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        ),
    ):
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        torch.manual_seed(int(seed))
        random.seed(int(seed))
        np.random.seed(int(seed) % 2**32)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
