"""Say which back ends are usable here and, for each that is not, why."""

import argparse
import platform

import torch

from .. import __version__, backends
from ..backends import cpu
from ..backends.cpu import rounding

_ROUNDING = {
    rounding.NEITHER: "rounds both products",
    rounding.FIRST: "fuses the first product",
    rounding.SECOND: "fuses the second product",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> int:
    print(
        f"torch-mlu-cross {__version__}, torch {torch.__version__} "
        f"({torch.backends.cpu.get_cpu_capability()}), Python {platform.python_version()}"
    )
    for name in backends.NAMES:
        usable, detail = backends.load(name).status()
        print(f"{name:<11}{'usable' if usable else 'unusable':<10}{detail}")
        if name == "cpu" and usable:
            for dtype in cpu.DTYPES:
                print(f"{'':<21}{str(dtype).removeprefix('torch.')}: {_describe_kernel(dtype)}")
    return 0


def _describe_kernel(dtype: torch.dtype) -> str:
    if reason := cpu.refusal(dtype, torch.device("cpu")):
        return f"left to aten, as {reason}"
    return f"{_ROUNDING[str(rounding.fused_product(dtype))]}, as this torch does"
