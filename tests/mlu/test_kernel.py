"""The BANGPy kernel on the simulator."""

import math
import random
import sys

import numpy as np
import pytest
import torch

from torch_mlu_cross import BackendError, bangpy_sim, use_backend
from torch_mlu_cross.backends import bangpy_host
from torch_mlu_cross.backends import bangpy_sim as simulated
from torch_mlu_cross.bangpy_sim.cards import TARGETS
from torch_mlu_cross.bangpy_sim.core import Core
from torch_mlu_cross.benchmark.on_mlu import diff3

from ..op.samples import any_bits, assert_same_bits, random_call
from ..support import run_code
from .cases import DESIGN_CASES, DTYPES, uniform_pair

cross = torch.ops.mlu.cross
BUFFER_BYTES = {target: 41984 if "370" in target else 27392 for target in TARGETS}
BUILDS = [(target, dtype) for target in TARGETS for dtype in DTYPES]
on_every_build = pytest.mark.parametrize(("target", "dtype"), BUILDS)


def quick_on(*quick):
    """Every build, of which all but these are slow."""
    marked = [pytest.param(*b, marks=() if b in quick else pytest.mark.slow) for b in BUILDS]
    return pytest.mark.parametrize(("target", "dtype"), marked)


@pytest.fixture(autouse=True)
def on_the_simulator():
    with use_backend("bangpy-sim"):
        yield


def check(target, dtype, shape, dim=1):
    """Compare with `numpy.cross`, and return the launches."""
    a, b = uniform_pair(shape, dtype)
    with bangpy_sim.card(target) as launches:
        result = cross(torch.from_numpy(a), torch.from_numpy(b), dim)
    assert np.array_equal(result.numpy(), np.cross(a, b, axis=dim)), shape
    return launches


def core_count(target):
    return TARGETS[target].cluster_num * TARGETS[target].core_num


@on_every_build
def test_the_worked_example(target, dtype):
    shape, dtype = (1, 1, 1, 1, 1, 2, 3, 2), getattr(torch, dtype)
    a = torch.arange(12, dtype=dtype).view(shape)
    b = torch.tensor([13, 12, 15, 14, 17, 16, 19, 20, 18, 21, 23, 22], dtype=dtype).view(shape)
    with bangpy_sim.card(target):
        result = cross(a, b, 6)
    assert result.flatten().tolist() == [-26, -22, 52, 44, -26, -22, 4, -33, 52, 66, -44, -33]


@on_every_build
@pytest.mark.parametrize(("shape", "dim"), DESIGN_CASES)
def test_the_design_cases(target, dtype, shape, dim):
    check(target, dtype, shape, dim)


@quick_on(
    ("mlu220-m2", "float16"),
    ("mlu220-m2", "float32"),
    ("mlu270", "float32"),
    ("mlu370-s4", "float16"),
    ("mlu370-m8", "float32"),
)
def test_shapes_around_every_boundary(target, dtype):
    rng = random.Random(f"{target} {dtype}")
    itemsize, cores = np.dtype(dtype).itemsize, core_count(target)
    size, line = BUFFER_BYTES[target] // itemsize, 64 // itemsize
    batch = line * line
    short = size // batch
    row = (3 * size // line - 2) // line * line
    step = rng.randint(1, 8)
    middling = rng.randint(short + 1, 200) | 1
    long = rng.randint(row // 3 + 1, 999)
    for near in (-1, 0, 1):
        for group, columns in [
            (cores + near, step),  # a group for each core
            (cores * batch + near, 1),  # a batch of the transposes
            (cores * (size // step // batch * batch) + near, step),  # a tile of short steps
            (rng.randint(1, 99), short + near),  # the change to one transpose
            (16 * cores + near, middling),  # the change of sharing
            (cores * line + near, middling),  # a group for each row
            (cores * (row // (3 * middling) * line) + near, middling),  # a tile of rows
            (cores * line, row // 3 + near),  # the change to no transpose
            (cores * (size // long) + near, long),  # a tile of long steps
            (1, cores * line + near),  # a line for each core
            (1, cores * size + near),  # a buffer for each core
            (rng.randint(2, 7), size + near),  # a step of one buffer
        ]:
            check(target, dtype, (group, 3, columns))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(200_003, 3, 1), (3, 3, 150_001), (65, 3, 29_000), (9001, 3, 49), (601, 3, 431)]
)
def test_pipelines_of_many_tiles(dtype, shape):
    check("mlu220-m2", dtype, shape)


@on_every_build
def test_nine_buffers_of_the_size_that_the_target_allows(target, dtype, monkeypatch):
    sizes, allocate = {}, Core.allocate

    def recording(self, site, shape, dtype):
        buffer = allocate(self, site, shape, dtype)
        sizes[site] = buffer.data.nbytes
        return buffer

    monkeypatch.setattr(Core, "allocate", recording)
    check(target, dtype, (5, 3, 1))
    assert sum(sizes.values()) == 9 * BUFFER_BYTES[target]


def test_the_remainder_goes_to_the_first_tasks():
    (launch,) = check("mlu220-m2", "float32", (10, 3, 2))
    assert [core.gdram_bytes // (3 * 3 * 2 * 4) for core in launch.cores] == [3, 3, 2, 2]


def check_traffic(target, dtype, shape):
    """Right values on a full bus, not paid for by copies on the chip or by short arithmetic."""
    (launch,) = check(target, dtype, shape)
    total = launch.total
    assert len(launch.cores) == core_count(target)
    assert total.gdram_bytes == 3 * math.prod(shape) * np.dtype(dtype).itemsize
    assert launch.imbalance <= 1.1 and launch.bus_efficiency >= 0.9, shape
    assert total.on_chip_segments == 0 and total.gdram_bytes / total.intrinsic_calls >= 800, shape


@quick_on(("mlu290", "float16"), ("mlu370-s4", "float32"))
def test_traffic_at_four_million_elements(target, dtype):
    vectors = 4_000_000 // 3
    shapes = [(1, 3, vectors), (27, 3, 224 * 224), (65, 3, 143 * 143)]
    for shape in shapes + [(vectors // step, 3, step) for step in (1, 7, 17, 14 * 14)]:
        check_traffic(target, dtype, shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_traffic_of_random_steps(dtype):
    for step in random.Random(dtype).sample(range(1, 257), 16):
        check_traffic("mlu220-m2", dtype, (80_000 // step, 3, step))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", ["mlu220-m2", "mlu370-s4"])
def test_traffic_of_every_step_to_256(target, dtype):
    for step in range(1, 257):
        check_traffic(target, dtype, (20_000 * core_count(target) // step, 3, step))


@pytest.mark.parametrize(("shape", "launches"), [((1000, 3, 1), 4), ((2, 3, 700), 6)])
def test_a_tensor_past_32_bit_sizes_is_split(monkeypatch, shape, launches):
    monkeypatch.setattr(bangpy_host, "_MAX_BYTES", 300 * 3 * 4)
    assert len(check("mlu270", "float32", shape)) == launches


@pytest.mark.parametrize(("group", "step"), [(2**31, 1), (1, 2**32), (5, 2**28 + 1)])
def test_the_pieces_of_a_huge_tensor_fit_and_cover_it(group, step):
    limit = bangpy_host._MAX_BYTES // 6
    sizes = [
        len(range(group)[rows]) * len(range(step)[columns])
        for rows, _, columns in bangpy_host._pieces(group, step, limit)
    ]
    assert max(sizes) * 6 < 2**31 and sum(sizes) == group * step


def test_float16_has_torchs_bits_for_any_layout_and_value():
    rng = random.Random(3)
    calls = [random_call(rng, torch.float16) for _ in range(40)]
    calls += [(*any_bits((2, 9000 // n, 3, n), torch.float16), 1) for n in (1, 23, 701)]
    for a, b, dim in calls:
        assert_same_bits(cross(a, b, dim), torch.cross(a, b, dim))


def test_float32_has_torchs_bits_where_torch_does_not_fuse():
    code = """
        import torch, torch_mlu_cross
        from tests.op.samples import assert_same_bits
        with torch_mlu_cross.use_backend("bangpy-sim"):
            for step in (1, 100, 701):
                a, b = torch.randn(2, 300, 3, step)
                assert_same_bits(torch.ops.mlu.cross(a, b, 1), torch.cross(a, b, 1))
    """
    run_code(code, env={"ATEN_CPU_CAPABILITY": "default"})


@pytest.mark.parametrize("rows", [0, 4])
def test_the_result_is_an_ordinary_tensor(rows):
    result = cross(*torch.randn(2, rows, 3), 1)
    assert result.stride() == (3, 1)
    assert result.resize_(9, 3).shape == (9, 3)


def test_derivatives_run_on_the_kernel():
    a, b = torch.randn(2, 3)
    with bangpy_sim.card() as launches:
        for transform in (torch.func.jacrev, torch.func.jacfwd):
            expected = transform(torch.linalg.cross)(a, b)
            torch.testing.assert_close(transform(cross)(a, b), expected)
    assert len(launches) == 4


def test_the_host_checks_what_the_kernel_cannot():
    with pytest.raises(BackendError, match="float16 and float32"):
        cross(*torch.ones(2, 3, dtype=torch.float64))
    kernel, a = simulated.build("mlu370-s4", torch.float32), np.ones((2, 3), "float32")
    with pytest.raises(RuntimeError, match="must have length 3"):
        kernel.cross_arrays(a, a, 0, 0)
    with pytest.raises(IndexError, match="out of range"):
        kernel.cross_arrays(a, a, -3, 0)
    with pytest.raises(TypeError, match="takes float32"):
        kernel.cross_arrays(a, a.astype("float16"), 1, 0)


def test_the_kernels_own_lines_are_what_runs():
    source = simulated._SOURCE.read_text().splitlines()
    lines, previous = set(), sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code.co_filename == str(simulated._SOURCE):
            lines.add(source[frame.f_lineno - 1].strip())
            return trace

    sys.settrace(trace)
    try:
        check("mlu220-m2", "float32", (4, 3, 1))
    finally:
        sys.settrace(previous)
    assert {line.partition("(")[0] for line in lines} >= {"tcp.subtract", "tcp.transpose"}


def test_diff3_splits_at_the_threshold():
    baseline, result = np.float32([2, 0, 1]), np.float32([2.5, 0.125, 1])
    assert diff3(result, baseline) == (0.25, 0.125)
