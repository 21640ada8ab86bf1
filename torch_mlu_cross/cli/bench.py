"""Check and time the op beside its peers on this machine."""

import argparse

from ..benchmark import on_cpu, on_cuda, on_mlu

_DEVICES = {"cpu": on_cpu, "cuda": on_cuda, "mlu": on_mlu}
_MIN_VECTORS, _MAX_VECTORS = 1024, 1 << 26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vectors", type=_vector_count, help="in each case (default: 2^18 on the CPU, else 2^24)"
    )
    parser.add_argument("--device", choices=_DEVICES, default="cpu", help="(default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="fewer cases, and no torch.compile")


def run(arguments: argparse.Namespace) -> int:
    vectors = arguments.vectors or 1 << (18 if arguments.device == "cpu" else 24)
    return 0 if _DEVICES[arguments.device].report(vectors, arguments.quick) else 1


def _vector_count(text: str) -> int:
    if not text.isdecimal() or not _MIN_VECTORS <= int(text) <= _MAX_VECTORS:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from {_MIN_VECTORS} to {_MAX_VECTORS}, got {text!r}"
        )
    return int(text)
