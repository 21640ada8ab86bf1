"""Compressed files, the standard streams, and outputs that must not be replaced."""

import bz2
import errno
import gzip
import io
import lzma
import os
import sys

import pytest

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main
from torch_mlu_cross.factor import FileFormatError
from torch_mlu_cross.factor.formats import files

from .test_files import TRIANGLE

COMPRESSORS = pytest.mark.parametrize(
    ("suffix", "module"), [(".gz", gzip), (".BZ2", bz2), (".xz", lzma)]
)


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.g2o").write_text(TRIANGLE)
    return factor.read("in.g2o")


@COMPRESSORS
def test_compressed_files_are_read_and_written(graph, tmp_path, suffix, module):
    packed = tmp_path / f"graph{suffix}"
    factor.write("plain", graph)
    factor.write(packed, graph)
    assert module.decompress(packed.read_bytes()) == (tmp_path / "plain").read_bytes()
    packed.write_bytes(module.compress(TRIANGLE.encode()))
    assert factor.read(packed).cost() == graph.cost()


@COMPRESSORS
def test_a_damaged_or_too_large_archive_is_refused(tmp_path, monkeypatch, suffix, module):
    path, whole = tmp_path / f"graph{suffix}", module.compress(TRIANGLE.encode() * 100)
    for damaged in (whole[:-9], whole[:20] + bytes(20) + whole[40:], TRIANGLE.encode()):
        path.write_bytes(damaged)
        with pytest.raises(
            FileFormatError, match=f"graph{suffix}(: cannot be unpacked|:1: this is)"
        ):
            factor.read(path)
    path.write_bytes(whole)
    monkeypatch.setattr(files, "MAX_CHARACTERS", 2 * len(whole))
    with pytest.raises(FileFormatError, match="larger than the limit"):
        factor.read(path)


def test_a_dash_is_standard_input_and_output(graph, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TRIANGLE.encode())))
    assert main(["solve", "-", "-o", "-"]) == 0
    printed = capfd.readouterr()
    (tmp_path / "-").write_text(printed.out)
    assert float(factor.read(tmp_path / "-").cost()) == pytest.approx(graph.optimize().cost)
    assert "converged" in printed.err
    assert main(["solve", "-"]) == main(["solve", "in.g2o", "-o", "-", "--tum", "/dev/stdout"]) == 1
    assert "standard input: the file has no records" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link", "all.tum"])
def test_a_file_behind_standard_output_is_appended_to(graph, tmp_path, name):
    log, saved = tmp_path / "all.tum", os.dup(1)
    log.write_text("# earlier\n")
    (tmp_path / "link").symlink_to("/dev/stdout")
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        try:
            factor.write_tum(name, graph.guess()[graph.poses])
        finally:
            os.dup2(saved, 1)
            os.close(saved)
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["#", "0", "1", "2"]


def test_a_descriptor_that_is_open_for_reading_is_refused_and_kept(graph, tmp_path, capsys):
    with open("in.g2o") as file:
        assert main(["solve", "in.g2o", "-o", f"/dev/fd/{file.fileno()}"]) == 1
    assert "Bad file descriptor" in capsys.readouterr().err
    assert (tmp_path / "in.g2o").read_text() == TRIANGLE


def test_a_pipe_and_a_hard_link_are_written_to(graph, tmp_path, capsys):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    factor.write("pipe", graph)
    os.link("in.g2o", "twin")
    assert main(["solve", "in.g2o", "--tum", "twin"]) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    factor.write("twin", graph)
    assert os.read(reader, 10_000) == (tmp_path / "in.g2o").read_bytes() != TRIANGLE.encode()
    os.close(reader)


def test_a_mounted_file_is_written_in_place(graph, tmp_path, monkeypatch):
    def busy(*paths):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    factor.write("out", graph)
    monkeypatch.setattr(os, "replace", busy)
    factor.write("in.g2o", graph)
    assert len({path.read_text() for path in tmp_path.iterdir()}) == 1


def test_a_writable_file_in_a_read_only_folder_is_refused_before_the_solve(
    graph, monkeypatch, capsys
):
    # Permissions do not bind root, as whom containers run these tests.
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isdir(path))
    monkeypatch.delattr(factor.Graph, "optimize")
    assert main(["solve", "in.g2o", "-o", "in.g2o"]) == 1
    assert "in.g2o: Permission denied" in capsys.readouterr().err
