import contextlib

import pytest

from torch_mlu_cross import use_backend
from torch_mlu_cross.backends import cpu


@pytest.fixture(params=["automatic", "cpu"])
def backend(request):
    """Runs a test on the automatic choice, and with even small inputs on our kernel."""
    with contextlib.nullcontext() if request.param == "automatic" else use_backend(request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """The output shape of each run of the CPU kernel."""
    shapes, fill = [], cpu.Launch.fill

    def recording(self, out, a, b):
        shapes.append(tuple(out.shape))
        fill(self, out, a, b)

    monkeypatch.setattr(cpu.Launch, "fill", recording)
    return shapes
