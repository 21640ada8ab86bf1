"""Each rule of the simulator, with a small kernel that breaks it."""

import textwrap
import traceback

import numpy as np
import pytest

from torch_mlu_cross import bangpy_sim
from torch_mlu_cross.bangpy_sim import SimulationError, facade

KERNEL = """\
from bangpy.script import tcp, ty
class Kernel:
    def scratch(self, size: ty.int32) -> None:
        buffer = tcp.alloc_buffer([size], dtype="float32", scope="nram")
    def bare(self, buffer: ty.Buffer) -> None:
        w = buffer[0:1]
    def fetch(self, tile: ty.Buffer("nram"), source: ty.Buffer("global")) -> None:
        tcp.memcpy(tile, source)
    def every_other(self, tile: ty.Buffer("nram"), start: ty.int32, count: ty.int32) -> None:
        w = tile[start : start + 2 * count : 2]
    def main(self, x_handle: ty.handle, y_handle: ty.handle, n: ty.int32) -> None:
        x = tcp.match_buffer(x_handle, [n], dtype="float32")
        y = tcp.match_buffer(y_handle, [n], dtype="float32")
        u = tcp.alloc_buffer([512], dtype="float32", scope="nram")
        v = tcp.alloc_buffer([512], dtype="float32", scope="nram")
"""
FIRST_LINE = KERNEL.count("\n") + 1

# Doubles x, 32 elements at a time.
PIPELINE = """
for i in range(n // 32, pipeline=True):
    p = tcp.alloc_buffer([32], dtype="float32", scope="nram")
    q = tcp.alloc_buffer([32], dtype="float32", scope="nram")
    with tcp.block("data_copy"):
        tcp.memcpy(p, x[i * 32 : i * 32 + 32])
    with tcp.block("compute"):
        tcp.multiply(q, p, 2.0)
    with tcp.block("data_copy"):
        tcp.memcpy(y[i * 32 : i * 32 + 32], q)
"""
TWO_CORES = 'for core in tcp.thread_binding(0, 2, thread="threadIdx.x"):\n    '


@pytest.fixture
def run(tmp_path):
    def run_main(body, size=128, source=KERNEL):
        path = tmp_path / "kernel.py"
        path.write_text(source + textwrap.indent(body.strip(), " " * 8))
        built = facade.script.build_module.build(facade.load(path).Kernel(), "mlu270", "kernel")
        x, y = (facade.bangpy.Array(np.arange(size, dtype="float32") * k, 0) for k in (1, 0))
        with bangpy_sim.card("mlu270") as launches:
            built(x, y, size)
        return y.numpy(), launches[0]

    return run_main


def allocation(size):
    return f'w = tcp.alloc_buffer([{size}], dtype="float32", scope="nram")'


FAULTS = {
    "NRAM overflow": [
        allocation(131072),
        "self.scratch(70000)\nself.scratch(70000)",
        PIPELINE + "    " + allocation(70000),
    ],
    "build-time constant": [allocation("n // 2"), allocation("tcp.min(n, 32)")],
    "misaligned operand": ["tcp.add(u[0:16], u[0:16], 1.0)", "tcp.add(u[0:32], v[1:33], 1.0)"],
    "misaligned transpose": ["tcp.transpose(u.reshape((64, 8)), v.reshape((8, 64)))"],
    "in place": ["tcp.transpose(u.reshape((16, 32)), u.reshape((32, 16)))"],
    "transpose to": ["tcp.transpose(u.reshape((32, 16)), v.reshape((32, 16)))"],
    "partly overlaps": ["tcp.add(u[0:64], u[32:96], 1.0)"],
    "views that overlap": ["tcp.memcpy(u[0:64], u[32:96])"],
    "dense NRAM operands": ["tcp.add(u[0:128], x, 1.0)", "tcp.add(u[0:32], v[0:64:2], 1.0)"],
    "operands float32": ["tcp.add(u[0:32], v[0:64], 1.0)"],
    "out of bounds": [
        "tcp.memcpy(u[0:129], x[0:129])",
        "tcp.memcpy(u[0:1], x[-1:0])",
        "w = u[500:513]",
        "w = x[n]",
        "w = x.reshape((8, 16))[0:8, 10:17]",
    ],
    "empty": ["w = x[4:4]"],
    "cannot reshape": ["w = x.reshape((3, 40))"],
    "only a dense view": ["w = x[0:128:2].reshape((8, 8))"],
    "one stride": ["tcp.memcpy(u[0:16].reshape((4, 4)), x.reshape((8, 16))[0:4, 0:8:2])"],
    "memcpy to": ["tcp.memcpy(u[0:64], x[0:32])"],
    "undefined lanes reach GDRAM": [
        "tcp.memcpy(y, u[0:128])",
        "tcp.memcpy(u[0:31], x[0:31])\ntcp.add(v, u, 1.0)\ntcp.memcpy(y[0:32], v[0:32])",
        "tcp.memcpy(u[0:128], x)\ntcp.transpose(v.reshape((16, 32)), u.reshape((32, 16)))\n"
        "tcp.memcpy(y, v[0:128])",
        "tcp.memcpy(v, u)\ntcp.memcpy(y, v[0:128])",
        # Each core has its own NRAM.
        TWO_CORES + "if core == 0:\n        tcp.assign(u, 1.0)\n    else:\n"
        "        tcp.memcpy(y, u[0:128])",
    ],
    "undefined lane$": ["w = u[0]"],
    "cores 0 and 1 both write": [TWO_CORES + "tcp.memcpy(y[core * 9 : core * 9 + 10], x[0:10])"],
    "cores 0 and 1 write and read": [
        TWO_CORES + "tcp.memcpy(y[core + 1 : core + 2], y[core : core + 1])",
        TWO_CORES + "w = y[0]\n    tcp.memcpy(y[core : core + 1], x[0:1])",
    ],
    "cores 0 and 1 read and write": [
        TWO_CORES + "tcp.memcpy(y[core : core + 1], y[core + 1 : core + 2])",
        TWO_CORES + "w = y[1]\n    tcp.memcpy(y[core : core + 1], x[0:1])",
        # The writer has read the byte too, which must not hide the first reader.
        TWO_CORES + "tcp.memcpy(u[0:128], x)\n    if core == 1:\n        tcp.memcpy(x, u[0:128])",
    ],
    "takes a buffer in NRAM": ["self.bare(x)", "self.fetch(y, x)"],
    "takes a buffer in GDRAM": ["self.fetch(u, v)"],
    "multiple known only at run time": ["w = tcp.round_up(7, n)", "w = tcp.round_down(7, n + 1)"],
    "length depends on a loop variable": [
        "for i in range(2):\n    w = x[3 * i : n : 3]",
        "for i in range(2):\n    w = x[3 * i :: 3]",
        "for i in range(3):\n    self.every_other(u, 0, tcp.min(4, 10 - 4 * i))",
    ],
    "cannot bind": [TWO_CORES.replace("2", "5") + "w = 0"],
    "overflows int32": ["w = n * 16777216", "w = 2147483647\nw += n"],
    "integer division": ["w = (0 - n) // 3", "w = n % 0"],
    "take scalars": ["w = u + v"],
    "match_buffer expects": ['w = tcp.match_buffer(x_handle, [n], dtype="float16")'],
    "blocks must be": [PIPELINE.replace('"compute"', '"work"'), PIPELINE.rsplit("    with", 1)[0]],
    "belongs in a 'compute' block": [PIPELINE + "        tcp.add(q, q, q)"],
    "belongs in a 'data_copy' block": [PIPELINE + "    tcp.memcpy(p, x[0:32])"],
    "directly in a pipeline": ['with tcp.block("compute"):\n    w = 0'],
    "no iterations": [PIPELINE.replace("n // 32", "n // 999")],
    "cannot nest": [PIPELINE + textwrap.indent(PIPELINE, "    ")],
}


@pytest.mark.parametrize(
    ("message", "body"), [(message, body) for message in FAULTS for body in FAULTS[message]]
)
def test_a_fault_is_caught_with_the_kernel_in_the_traceback(run, message, body):
    with pytest.raises(SimulationError, match=message) as caught:
        run(body)
    frames = [f for f in traceback.extract_tb(caught.tb) if f.filename.endswith("kernel.py")]
    assert frames[0].lineno >= FIRST_LINE


@pytest.mark.parametrize(
    "body",
    [
        "self.bare(u)\nself.fetch(u[0:128], x)",
        "w = tcp.round_up(n, 4 * 8)",
        "for i in range(3):\n    self.every_other(u, i, n)\n    self.every_other(u, i, 4)",
        # Both cores read all of x, and each updates its own part of y.
        TWO_CORES + "tcp.memcpy(u[0:128], x)\n    w = x[5]\n    own = y[core * 8 : core * 8 + 8]\n"
        "    tcp.memcpy(v[0:8], own)\n    tcp.memcpy(own, v[0:8])\n    w = own[0]",
    ],
)
def test_what_comes_close_to_a_fault_runs(run, body):
    assert run(body + "\ntcp.assign(v, 1.0)")[1].cores[0].intrinsic_calls == 1


def test_a_buffer_that_overflows_in_a_pipeline_fits_outside_it(run):
    result, _ = run(allocation(70000) + PIPELINE)
    assert np.array_equal(result, 2 * np.arange(128))


def test_too_many_segments(run):
    body = allocation(70000) + "\ntcp.memcpy(w[0 : n // 2], x[0:n:2])"
    assert run(body, size=2 * 65536)[1].total.gdram_segments == 65536
    with pytest.raises(SimulationError, match="too many segments: 65537"):
        run(body, size=2 * 65537)


@pytest.mark.parametrize(
    "body",
    [
        "while n > 0:\n    n = n - 1",
        "assert n > 0",
        "raise n",
        "return\nw = 0",
        "w = not n",
        "w = [k for k in range(3)]",
        "w = lambda: 0",
        "w = min(n, 3)",
        "w = 0 < n < 9",
        "w = n << 1",
        "n **= 2",
        "w, z = 1, 2",
        "u[0] = 1.0",
        "w = u.tolist()",
        "tcp.sync_all()",
        "import os",
        "for k in [1, 2]:\n    w = k",
        "for k in range(3): break",
        "for k in range(3): continue",
    ],
)
def test_syntax_outside_the_subset_names_its_line(run, body):
    with pytest.raises(SimulationError, match=rf"kernel\.py:{FIRST_LINE}: .* outside the subset"):
        run(body)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("w = buffer[0:1]", "self.every_other(buffer, 0, 1)", "not defined above its caller"),
        ("w = buffer[0:1]", "self.bare(buffer)", "not defined above its caller"),
        ("ty.Buffer) -> None", "ty.Buffer) -> ty.int32", "annotation `-> ty.int32`"),
        ("tcp.memcpy(p,", "self.fetch(p,", "helper 'fetch' in a data_copy block"),
        ("tcp.memcpy(y[", "for k in range(1): tcp.memcpy(y[", "memcpy in a loop in a data_copy"),
        ("p, 2.0", 'p, bangpy.common.dtypes.DType("int16").bytes', "the method 'DType'"),
    ],
)
def test_what_no_public_kernel_does_is_refused_at_build(run, old, new, message):
    source = KERNEL + textwrap.indent(PIPELINE, " " * 8)
    line = source[: source.index(old)].count("\n") + 1
    with pytest.raises(SimulationError, match=rf"kernel\.py:{line}: .*{message}"):
        run("", source=source.replace(old, new))


def test_more_of_the_subset(run):
    with pytest.raises(SimulationError, match="'w', a built-in or a name from another scope"):
        run("if n > 0:\n    w = 1\nelse:\n    w = 2\nz = w")
    with pytest.raises(SimulationError, match="'size', having no annotation"):
        run("w = 0", source=KERNEL.replace("size: ty.int32", "size"))
    with pytest.raises(ImportError, match="not 'math'"):
        run("w = 0", source="import math\n" + KERNEL)


def test_slash_between_integers_is_integer_division(run):
    result, _ = run("tcp.memcpy(y[0 : n / 50], x[7 / 2 : 5])")
    assert result[:3].tolist() == [3, 4, 0]


@pytest.mark.parametrize(
    "body",
    [
        # A scalar set as a tile is loaded, and used as it is stored.
        "at = 0"
        + PIPELINE.replace("tcp.memcpy(p,", "at = i * 32\n        tcp.memcpy(p,").replace(
            "y[i * 32 : i * 32 + 32]", "y[at : at + 32]"
        ),
        # A buffer from outside the loop, which is not doubled.
        PIPELINE.replace(
            'p = tcp.alloc_buffer([32], dtype="float32", scope="nram")', "p = u[0:32]"
        ),
        PIPELINE.replace(
            'q = tcp.alloc_buffer([32], dtype="float32", scope="nram")', "q = u[0:32]"
        ),
    ],
)
def test_a_value_carried_between_stages_is_wrong_only_when_they_overlap(run, body):
    assert np.array_equal(run(body, size=32)[0], 2 * np.arange(32))
    assert not np.array_equal(run(body, size=128)[0], 2 * np.arange(128))


def test_counts_against_a_hand_calculation(run):
    _, launch = run("""
tcp.memcpy(u[0:12].reshape((4, 3)), x.reshape((4, 32))[0:4, 15:18])
tcp.memcpy(v[0:24:2], u[0:12])
tcp.assign(u, 1.0)
tcp.memcpy(y[8:40], u[0:32])
""")
    # Four reads of 12 bytes straddle two lines each. The write fills one line and parts of two.
    assert launch.cores[0] == bangpy_sim.CoreCounts(
        gdram_bytes=48 + 128,
        gdram_segments=5,
        bus_bytes=64 * (8 + 1 + 4),
        on_chip_segments=12,
        intrinsic_calls=1,
    )
    assert launch.bus_efficiency == 176 / 832
    assert launch.imbalance == 16


def test_padded_rows_on_the_chip_cut_a_dense_run_of_gdram(run):
    _, launch = run("tcp.memcpy(u.reshape((16, 32))[0:4, 0:24], x[0:96].reshape((4, 24)))")
    # Each row of 96 bytes touches two lines, where one run of 384 would touch six in all.
    assert (launch.total.gdram_segments, launch.total.bus_bytes) == (4, 8 * 64)


def test_the_runtime_checks_its_arguments(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(KERNEL)
    built = facade.script.build_module.build(facade.load(path).Kernel(), "mlu270", "kernel")
    x = facade.bangpy.Array(np.zeros(4, "float32"), 0)
    with pytest.raises(SimulationError, match="built for mlu270"):
        built(x, x, 4)
    with bangpy_sim.card("mlu270"):
        with pytest.raises(SimulationError, match="overflows int32"):
            built(x, x, 2**31)
        with pytest.raises(SimulationError, match="cannot take a ndarray"):
            built(x, np.zeros(4), 4)
    with pytest.raises(SimulationError, match="unknown target"), bangpy_sim.card("mlu999"):
        pass
