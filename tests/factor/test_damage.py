"""A damaged file gives a graph or our own error, in little time and memory."""

import gzip
import random
import re
import struct
import time
import tracemalloc

import pytest

from torch_mlu_cross import factor
from torch_mlu_cross.factor import FileFormatError

from .test_files import TRIANGLE
from .test_records import COSTS, LASER, RTAB, SIM3

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
COUNTS = pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
MOST_SECONDS, MOST_BYTES = 5, 2**26
WORDS = [b"", b"\n", b"\xff", b"9" * 30, *b"-1 0 1 2 nan 1e149 1e-300 1e308 4294967295 FIX".split()]
NUMBERS = [struct.pack("<Q", x) for x in (0, 1, 2**31, 2**32 - 1, 2**61, 2**64 - 1)]
TEXTS = [
    *COSTS,
    RTAB,
    SIM3,
    f"{TRIANGLE}{LASER}\nVERTEX_PLANE 7 0 0 1 0\nFIX 7",
    "ODOMETRY 0 1 1 0 0 10 0 0 10 0 50\nLANDMARK 1 1 2 3 5 0 5\nEDGE2 1 2 1 0 0 10 0 0 10 0 50",
    "2 1 2\n0 0 1 2\n1 0 3 4\n0 0 0 0 0 -5 500 0 0\n0 0.1 0 1 0 -5 500 0 0\n1 2 0",
]


def damaged(data, is_text, rng):
    at = rng.randrange(len(data))
    if rng.random() < 0.15:
        return data[:at]
    if is_text:
        words = re.split(rb"(\s)", data)
        words[rng.randrange(len(words))] = rng.choice([*WORDS, *rng.choices(words, k=3)])
        return b"".join(words)
    piece = rng.choice([*NUMBERS, rng.randbytes(1), bytes([rng.randrange(5)])])
    return data[:at] + piece + data[at + rng.choice([len(piece)] * 3 + [0]) :]


def fuzz(count, damage, output, **options):
    """`damage(rng)` gives a path. What is read is written back."""
    rng, refused = random.Random(0), 0
    tracemalloc.start()
    try:
        for _ in range(count):
            path, start = damage(rng), time.process_time()
            try:
                graph = factor.read(path, **options)
            except FileFormatError as error:
                refused += 1
                assert str(path) in str(error)
            else:
                factor.write(output, graph)
            assert time.process_time() - start < MOST_SECONDS
            assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    assert count / 4 < refused < count


@COUNTS
def test_graph_files(tmp_path, count):
    def damage(rng):
        data, path = damaged(rng.choice(TEXTS).encode(), True, rng), tmp_path / "graph"
        if rng.random() < 0.1:
            data, path = damaged(gzip.compress(data, mtime=0), False, rng), tmp_path / "graph.gz"
        path.write_bytes(data)
        return path

    # What is compiled or imported on first use is not the reader's.
    for text in TEXTS:
        (tmp_path / "graph").write_text(text)
        factor.write(tmp_path / "out", factor.read(tmp_path / "graph", skip_unknown=True))
    fuzz(count, damage, tmp_path / "out", skip_unknown=True)


@COUNTS
@pytest.mark.parametrize("suffix", [".bin", ".txt"])
def test_colmap_models(tmp_path, suffix, count):
    # It skips this test if pycolmap is absent.
    from .test_colmap import contents, saved, synthesized

    folder = saved(synthesized(points=4, frames=2), tmp_path / "in", suffix)
    whole, graph = contents(folder), factor.read(folder)

    def damage(rng):
        victim = rng.choice(sorted(whole))
        for name, data in whole.items():
            (folder / name).write_bytes(
                damaged(data, suffix == ".txt", rng) if name == victim else data
            )
        return folder

    factor.write(tmp_path / "out", graph, graph.guess().replace(graph.landmarks[0], [0, 0, 0]))
    fuzz(count, damage, tmp_path / "out")
