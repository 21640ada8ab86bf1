"""A large value goes to the workers once, and those of one host share its memory."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import psutil
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim
from torch_mlu_cross.tensor_orch.physical import owners, shelf, supplies

COUNT = 400_000
TABLE = np.arange(float(COUNT))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def mapped_file(array):
    """The inode whose pages hold the array, or 0 for memory of this process's own."""
    address = np.asarray(array).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, inode = line.split()[:5]
        if address in range(*(int(end, 16) for end in span.split("-"))):
            return int(inode)


@pytest.fixture
def written(monkeypatch):
    """The size of each file that this process puts on a shelf."""
    sizes, begin = [], shelf.Shelf._begin
    monkeypatch.setattr(
        shelf.Shelf,
        "_begin",
        lambda self, token, size: (sizes.append(size), begin(self, token, size)),
    )
    return sizes


def shelved():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return [x for owner in family for x in Path("/dev/shm").glob(f"*-{owner.pid}-*/*")]


WAYS = {
    "array": (lambda: TABLE.copy(), lambda x: x),
    "tensor": (lambda: torch.tensor(TABLE), lambda x: x),
    "in a dict": (lambda: {"x": [TABLE.copy()], "name": "a"}, lambda x: x["x"][0]),
    "data frame": (lambda: pandas.DataFrame({"x": TABLE}), lambda x: x["x"].to_numpy()),
    "upstream": (orch.define(lambda: np.arange(float(COUNT))), lambda x: x),
    "global": (lambda: None, lambda x: TABLE),
}


@on_linux
@pytest.mark.parametrize("way", WAYS)
def test_all_cells_read_one_copy_which_goes_with_the_run(apart, written, way):
    make, part = WAYS[way]
    cell = orch.define(lambda x, k: (float(part(x)[k]), mapped_file(part(x))))
    result = apart.run(cell(make(), Dim("k", range(12))))
    values, files = zip(*(result.sel(k=k) for k in range(12)), strict=True)
    assert values == tuple(range(12)) and len(set(files)) == 1 and files[0]
    assert sum(written) < 1.01 * TABLE.nbytes and not shelved()


def test_a_large_object_that_is_no_array_is_sent_once(apart, written):
    words = [str(number) for number in range(COUNT // 2)]
    result = apart.run(orch.define(lambda words, k: int(words[k]))(words, Dim("k", range(20))))
    assert result.tensor.tolist() == list(range(20)) and len(written) == 1


def test_large_values_of_every_layout_arrive_and_return_whole(apart):
    square = np.random.default_rng(0).random((600, 600))
    values = [
        *(square, square.T, square[::-1, 1:], square.astype(">f4"), square.astype("M8[s]")),
        *(torch.tensor(square).T, torch.tensor(square + 1j).conj(), torch.ones(10**6).bfloat16()),
    ]
    result = apart.run(orch.define(lambda x: x)(Dim("k", dict(enumerate(values)))))
    for k, value in enumerate(values):
        assert result.sel(k=k).dtype == value.dtype and (result.sel(k=k) == value).all()


def test_an_array_that_changes_between_runs_is_sent_again(apart):
    data, first = TABLE.copy(), orch.define(lambda x: float(x[0]))
    for value in (1, 2):
        data[0] = value
        assert apart.run(first(data)).sel() == value


@on_linux
def test_an_upstream_value_is_let_go_once_its_cells_are_done(processes):
    folder = processes.run(orch.define(os.getppid)()).sel()
    large = orch.define(lambda k: np.full(COUNT, k))
    held = orch.define(lambda x: len(list(Path("/dev/shm").glob(f"*-{folder}-*/*"))))
    assert 1 <= processes.run(held(large(Dim("k", range(16))))).tensor.max() <= 6


@pytest.mark.parametrize("seed", range(5))
def test_frames_come_off_a_shelf_as_they_went_on(seed, monkeypatch):
    draw, own = random.Random(seed), shelf.Shelf()
    frames = [draw.randbytes(draw.choice([0, 1, 63, 64, 1000])) for _ in range(draw.randint(1, 6))]
    monkeypatch.setattr(supplies, "_PIECE_BYTES", draw.choice([1, 64, 100]))
    views = shelf.laid_out(frames)
    for offset, piece in supplies._pieces(views):
        assert own.find("pieces") is None
        own.put_piece("pieces", sum(map(len, views)), offset, piece)
    for path in (own.find("pieces"), own.put("whole", frames)):
        found = shelf.mapped(path)
        assert [frame.tobytes() for frame in found] == frames
        assert not any(frame.ctypes.data % 64 for frame in found if len(frame))
    own.close()


def test_where_shared_memory_is_small_the_disk_serves(monkeypatch):
    usage, own = shutil.disk_usage("."), shelf.Shelf()
    monkeypatch.setattr(shutil, "disk_usage", lambda root: usage._replace(free=1000))
    assert own.put("large", [bytes(1000)]).startswith(own.folders[-1])
    assert own.put("small", [bytes(10)]).startswith(own.folders[0])
    own.close()


def test_the_shelf_of_a_killed_process_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "_roots", lambda: [str(tmp_path)])
    with subprocess.Popen([sys.executable, "-ISc", "input()"], stdin=subprocess.PIPE) as other:
        (left := tmp_path / f"{shelf._PREFIX}{owners._mark(other.pid)}-0").mkdir()
        shelf.remove_abandoned()
        assert left.exists()
        other.kill()
    shelf.Shelf().put("token", [b""])
    assert not left.exists()
