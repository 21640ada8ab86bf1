"""Reading and writing, on small files made here."""

import errno
import math
import os
import random
import re

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import FileFormatError, GraphError
from torch_mlu_cross.factor.formats import files
from torch_mlu_cross.factor.model.factors import measurement_of

from .worlds import World, as_matrix, assert_same_poses, random_information, random_poses

TRIANGLE = """\
VERTEX_SE2 0 0 0 0
VERTEX_SE2 1 1 0 2
VERTEX_SE2 2 0.5 0.9 -2
EDGE_SE2 0 1 1 0 2.1 5 1 0 4 0.5 3
EDGE_SE2 1 2 1.1 0 2.1 5 1 0 4 0.5 3
EDGE_SE2 2 0 0.9 0.1 2 5 1 0 4 0.5 3
"""
EYE6 = " ".join(str(x) for x in np.eye(6)[np.triu_indices(6)])
SPACE = f"""\
PARAMS_SE3OFFSET 4 1 0 0 0 0 1 0
VERTEX_SE3:QUAT 0 0 0 0 0 0 0 -1.000001
VERTEX_TRACKXYZ 9 3 1 2
EDGE_SE3:QUAT 0 1 1 0 0 0 0 0 1 {EYE6}
EDGE_SE3_TRACKXYZ 0 9 4 -2 -1 0 1 0 0 1 0 4
"""
TORO = "VERTEX2 0 0 0 0\nVERTEX2 1 2 2 3\nEDGE2 0 1 1 0 0 10 1 20 30 2 3\nEQUIV 0 1\n"
BEARINGS = TORO + "BR 0 1 0.5 2 0.1 0.2\nBR 1 1 0.7 1 0.1 0.2\n"
ISAM = "ODOMETRY 0 2 1 0 0 4 0 0 4 0 1\nLANDMARK 0 1 3 0 4 0 4\nLANDMARK 2 1 2 1 0.25 0 0.25\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (tmp_path / "graph").write_bytes(text if isinstance(text, bytes) else text.encode())
        return factor.read(tmp_path / "graph", **options)

    return read_text


@pytest.mark.parametrize(
    ("text", "cost"),
    [
        (TORO, 0.5 * (10 + 20 * 4 + 30 * 9 + 2 * (1 * 2 + 2 * 3 + 3 * 6))),
        (ISAM, 0.5 * 4),
        (SPACE, 0.5 * 4 * 4),
        ("VERTEX_XY 5 0 2\nBR 0 5 0 1 0.5 0.25\n", 0.5 * (math.pi**2 + 16)),
        ("VERTEX_XY 5 0 2\nEDGE_SE2_XY 0 5 1 0 3 1 2\n", 0.5 * (3 - 4 + 8)),
        ("VERTEX3 0 0 0 0 0 0 0\nVERTEX3 1 0 0 0 0 0 0\nEDGE3 0 1 1 2 2 0 0 0.5\n", 0.5 * 9.25),
    ],
)
def test_each_record_against_a_hand_calculation(read, text, cost):
    assert float(read(text).cost()) == pytest.approx(cost)


def test_toro_angles_are_roll_pitch_yaw(read):
    from scipy.spatial.transform import Rotation

    graph = read(f"EDGE3 0 1 0 0 0 0.1 0.2 0.3 {EYE6}\n")
    expected = Rotation.from_euler("xyz", [0.1, 0.2, 0.3]).as_matrix()
    np.testing.assert_allclose(graph.guess()[graph.poses[1]].rotation_matrix(), expected)


VARIANTS = {
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "tabs": lambda t: t.replace(" ", "\t"),
    "padding": lambda t: "  " + t.replace(" ", " \u00a0").replace("\n", " \n\n \t\n"),
    "bom": lambda t: "\ufeff" + t,
    "joined files": lambda t: t.replace("EDGE", "\ufeffEDGE"),
    "comments": lambda t: "# a graph\n" + t.replace("\nE", " # note\n# edges\nE"),
    "latin-1 comment": lambda t: b"# caf\xe9\n" + t.encode(),
    "no final newline": str.rstrip,
    "lower case": str.lower,
    "reversed": lambda t: "\n".join(reversed(t.splitlines())),
    "fix first": lambda t: "FIX 0\n" + t,
    "repeated vertex": lambda t: t + t.splitlines()[0],
    "unwrapped angle": lambda t: t.replace(" 2 5 1", f" {2 + 4 * math.pi} 5 1"),
    "no vertices": lambda t: t[t.index("EDGE") :],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it(read, variant):
    clean, graph = read(TRIANGLE), read(VARIANTS[variant](TRIANGLE))
    assert graph.factors[0].shape == (3,)
    assert_same_poses(graph.optimize()[graph.poses], clean.optimize()[clean.poses])


def test_ids_are_any_64_bit_integers(read, tmp_path):
    ids = {"0": 2**64 - 1, "1": -(2**63), "2": 2**53 + 1}
    rows = [line.split() for line in TRIANGLE.splitlines()]
    for row in rows:
        count = 2 if row[0] == "EDGE_SE2" else 1
        row[1 : 1 + count] = [str(ids[one]) for one in row[1 : 1 + count]]
    graph = read("\n".join(map(" ".join, rows)))
    assert graph.poses.ids == sorted(ids.values())
    assert graph.guess()[graph.poses.with_ids(2**53 + 1)].t.tolist() == [0.5, 0.9]
    assert graph.optimize().cost == pytest.approx(read(TRIANGLE).optimize().cost)
    factor.write(tmp_path / "out", graph)
    assert factor.read(tmp_path / "out").poses.ids == graph.poses.ids


@pytest.mark.parametrize("dim", [2, 3])
def test_missing_vertices_are_chained_through_gaps_and_reversed_edges(read, tmp_path, dim):
    world = World(dim, count=30, loops=40, sigma=0.0)
    kept = torch.arange(len(world.first)) != 12
    first, second = world.first[kept], world.second[kept]
    flip = torch.rand(len(first)) < 0.5
    first, second = torch.where(flip, second, first), torch.where(flip, first, second)
    graph = factor.Graph()
    x = graph.add_poses(world.truth)
    graph.add(factor.between(x[first], x[second], world.truth[second] - world.truth[first]))
    factor.write(tmp_path / "out", graph)
    lines = (tmp_path / "out").read_text().splitlines()
    again = read("\n".join([lines[20], *lines[30:]]))
    assert_same_poses(again.guess()[again.poses], world.truth)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRIANGLE[:-7], ":6: EDGE_SE2 has 9 fields where 11 are due; is it cut short"),
        (TRIANGLE + "VERTEX_SE2 3 0 0 0 0", ":7: VERTEX_SE2 has 5 fields where 4"),
        (TRIANGLE.replace("1.1", "nan"), ":5: EDGE_SE2 has a NaN"),
        (TRIANGLE.replace("0.9 -2", "1e999 -2"), ":3: VERTEX_SE2 has a NaN or an infinite"),
        (SPACE.replace("9 3 1", "9 1.79769e308 1"), r":3: VERTEX_TRACKXYZ .* beyond 1e\+150"),
        ("1 1 1\n0 0 1e308 0\n" + "1\n" * 12, r":2: .* beyond 1e\+150"),
        (TRIANGLE.replace("1.1", "1,1"), ":5: EDGE_SE2 has '1,1' where a number is due"),
        (TRIANGLE.replace("SE2 2 0 ", "SE2 2.0 0 "), ":6: EDGE_SE2 has '2.0' where an integer id"),
        (TRIANGLE.replace(" ", ","), ":1: unknown record .* separated by spaces"),
        ("\n\nEDGE_SE2_MIXTURE 1 2", ":3: unknown record 'EDGE_SE2_MIXTURE'"),
        (TRIANGLE.replace("SE2 1 2", f"SE2 1 {2**64}"), ":5: .* does not fit in 64 bits"),
        (TRIANGLE.replace("SE2 1 2", "SE2 1 1"), ":5: EDGE_SE2 joins a pose to itself"),
        (TRIANGLE + "VERTEX_SE2 1 0 0 0", ":7: VERTEX_SE2 1 has other values on line 2"),
        (TRIANGLE + "FIX 0 8", ":7: FIX names 8, which no vertex or edge has"),
        (TRIANGLE + "FIX", ":7: FIX has 0 fields"),
        (BEARINGS + "FIX 1", ":7: FIX names 1, which is both"),
        (TRIANGLE + "EDGE_SE2_XY 0 1 1 0 3 1 2", ":7: .* a pose's id where a landmark's"),
        (TRIANGLE + SPACE, ":7: PARAMS_SE3OFFSET is 3-D, but line 1 is 2-D"),
        (SPACE.replace("-1.000001", "0"), ":2: .* quaternion whose length is not 1"),
        (SPACE.replace("0 9 4", "0 9 5"), ":5: .* PARAMS_SE3OFFSET that the file does not have"),
        (f"EDGE3 0 1 0 0 0 0 0 0 {EYE6}\nEDGE3 1 2 0 0 0 0 0 0", ":2: EDGE3 has 8 fields"),
        (f"EDGE3 1 2 0 0 0 0 0 0\nEDGE3 0 1 0 0 0 0 0 0 {EYE6}", ":2: .* is either cut short"),
        (TORO.replace("10 1 20 30 2 3", "9 0 0 9 0 9"), ":3: EDGE2 has its noise in the order"),
        (ISAM.replace("4 0 4\n", "4 5 4\n"), ":2: LANDMARK has a covariance that is not positive"),
        (BEARINGS.replace("0.1 0.2", "0 0.2"), ":5: BR has a sigma that is not positive"),
        ("VERTEX_SE2 0 0 0 0", ": the file has no edges"),
        ("# nothing\n", ": the file has no records"),
        (TRIANGLE.encode("utf-16"), ":1: this is not UTF-8 text"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_file_is_refused_with_its_line(read, tmp_path, text, message):
    with pytest.raises(FileFormatError, match=re.escape(str(tmp_path / "graph")) + message):
        read(text)


def test_a_file_past_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_CHARACTERS", 100)
    with pytest.raises(FileFormatError, match="limit of 100 bytes"):
        read(TRIANGLE)


def test_indefinite_information_is_refused_or_repaired(read):
    text = TRIANGLE.replace("2.1 5 1", "2.1 5 9")
    with pytest.raises(
        FileFormatError, match=r":4: .*\(2 of the 3 EDGE_SE2 .*repair=True.*--repair"
    ):
        read(text)
    graph = read(text, repair=True)
    mended = measurement_of(graph.factors[0]).noise.value
    assert "2 of the 3" in graph.notes[0] and graph.optimize().converged
    assert torch.linalg.eigvalsh(mended).min() > 0
    assert mended[0].diagonal().tolist() == pytest.approx([5, 4, 3])
    assert torch.equal(mended[2], measurement_of(read(TRIANGLE).factors[0]).noise.value[2])


def test_singular_information_reads_and_names_what_it_leaves_loose(read):
    graph = read(TRIANGLE + "EDGE_SE2 2 7 1 0 0 5 0 0 5 0 0")
    with pytest.raises(factor.UnderconstrainedError, match="do not determine pose 7:"):
        graph.optimize()


def test_damaged_files_give_a_graph_or_our_error(read):
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        fields = re.split("( |\n)", rng.choice([TRIANGLE, SPACE, BEARINGS, ISAM]))
        for _ in range(rng.randint(1, 2)):
            fields[rng.randrange(len(fields))] = rng.choice(
                ["", "0", "-1", "1e308", "x", "\n", "FIX"]
            )
        try:
            outcomes.add(type(read("".join(fields)).cost()))
        except GraphError:
            outcomes.add(GraphError)
    assert outcomes == {torch.Tensor, GraphError}


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("FIX 1\n" + TRIANGLE, "VERTEX_SE2 EDGE_SE2 FIX"),
        (TORO, "VERTEX_SE2 EDGE_SE2"),
        (ISAM, "VERTEX_SE2 VERTEX_XY EDGE_SE2 EDGE_SE2_XY"),
        (
            ISAM.replace(" 1 3", " 0 3").replace("2 1 2", "2 0 2"),
            "VERTEX2 VERTEX_XY ODOMETRY LANDMARK",
        ),
        (BEARINGS, "VERTEX2 VERTEX_XY EDGE2 BR EQUIV"),
        (SPACE, "PARAMS_SE3OFFSET VERTEX_SE3:QUAT VERTEX_TRACKXYZ EDGE_SE3:QUAT EDGE_SE3_TRACKXYZ"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_is_written_reads_back_the_same(read, tmp_path, text, tags):
    graph = read(text)
    result = graph.step()
    factor.write(tmp_path / "out", graph, result)
    written = [line.split()[0] for line in (tmp_path / "out").read_text().splitlines()]
    assert list(dict.fromkeys(written)) == tags.split()
    again = factor.read(tmp_path / "out")
    ours, theirs = graph.linearize(result), again.linearize()
    np.testing.assert_allclose(theirs.residual, ours.residual, atol=1e-14)
    np.testing.assert_allclose(theirs.jacobian.VAL, ours.jacobian.VAL, atol=1e-13)


@pytest.mark.parametrize("dim", [2, 3])
def test_gtsam_reads_what_we_write(tmp_path, dim):
    gtsam = pytest.importorskip("gtsam")
    world = World(dim, sigma=1e-3)
    graph = world.graph(information=1e6 * random_information(3 * dim - 3, len(world.first)))
    graph.fix(graph.poses[0])
    result = graph.optimize()
    factor.write(tmp_path / "out.g2o", graph, result)
    theirs, values = gtsam.readG2o(str(tmp_path / "out.g2o"), dim == 3)
    assert (theirs.size(), values.size()) == (len(world.first), world.count)
    assert theirs.error(values) == pytest.approx(result.cost, rel=1e-2)


def test_a_graph_with_no_records_for_it_is_not_written(tmp_path):
    graph = World(2).graph()
    graph.add(factor.range_only(graph.poses[0], graph.poses[1], 1.0))
    with pytest.raises(GraphError, match="no record holds a range_only"):
        factor.write(tmp_path / "out", graph)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out").write_text("precious")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*out"):
        factor.write(tmp_path / "out", World(2).graph())
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("out", "precious")]


def test_a_write_goes_through_a_link_and_keeps_permissions(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to("real")
    factor.write(tmp_path / "link", World(2).graph())
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "real").read_text().startswith("VERTEX_SE2")


@pytest.mark.parametrize("dim", [2, 3])
def test_evo_reads_our_trajectories(tmp_path, monkeypatch, dim):
    monkeypatch.setenv("HOME", str(tmp_path))
    evo = pytest.importorskip("evo.tools.file_interface")
    poses, times = random_poses(dim, 5), 1.7e9 + np.arange(5) / 8
    factor.write_tum(tmp_path / "tum", poses, times)
    factor.write_kitti(tmp_path / "kitti", poses)
    tum = evo.read_tum_trajectory_file(tmp_path / "tum")
    assert np.array_equal(tum.timestamps, times)
    for path in (tum, evo.read_kitti_poses_file(tmp_path / "kitti")):
        np.testing.assert_allclose(path.poses_se3, as_matrix(poses), atol=1e-14)
