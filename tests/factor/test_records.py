"""The records of g2o's relatives: iSAM's noise, priors, Sim(3), RTAB-Map, and what has no cost."""

import math
import re

import numpy as np
import pytest
import scipy.linalg
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import FileFormatError, GraphError, Pose
from torch_mlu_cross.factor.graph import contents_of
from torch_mlu_cross.factor.model.factors import measurement_of

from . import test_files
from .test_files import EYE6, ISAM, TRIANGLE
from .worlds import random_information, random_poses

ROOT = "sqrt-information"
PLANE = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 2 1.5707963267948966\nVERTEX_XY 5 1 5\n"
# Pose 1 is at (1, 2, 3), turned a quarter about z. The offset is 1 along x.
SPACE = f"""\
PARAMS_SE3OFFSET 2 0 0 0 0 0 0 1
PARAMS_SE3OFFSET 7 1 0 0 0 0 0 1
VERTEX_SE3:QUAT 1 1 2 3 0 0 {0.5**0.5} {0.5**0.5}
VERTEX_TRACKXYZ 5 1 1 1
"""
EYE7 = " ".join(str(x) for x in np.eye(7)[np.triu_indices(7)])
SIM3 = f"""\
VERTEX_SIM3:EXPMAP 0 0 0 0 0 0 0 0 500 501 320 240
VERTEX_SIM3:EXPMAP 1 0.1 0.2 2.9 1 2 3 0.4 1 1 0 0
EDGE_SIM3:EXPMAP 0 1 0.1 0.2 2.8 1 2 3 0.3 {EYE7}
EDGE_SIM3:EXPMAP 2 1 0 0 0 1 0 0 0.5 {EYE7}
"""
RTAB = """\
PARAMS_SE2OFFSET 0 0.000000 0.000000 0.000000
VERTEX_XY 12 1 1
VERTEX_SE2 1 0 0 0
VERTEX_SE2 5 1 0 0
VERTEX_SE2 6 2 0 0
EDGE_SE2 1 5 1 0 0 1 0 0 1 0 1 0
EDGE_SE2 5 6 1 0 0 1 0 0 1 0 1 1
EDGE_SE2 1 6 3 0 0 1 0 0 1 0 1 6
EDGE_SE2_XY 1 12 1 1 1 0 1 8
EDGE_PRIOR_SE2 1 0 0 0 1 0 0 1 0 1 7
"""
LASER = (
    "ROBOTLASER1 0 -1.57 3.14 1.57 30 0.01 0 3 2.0 2.5 3.0 0 0 0 0 0 0 0 0 0 0 0 0 1.0 robot 1.0"
)
COSTS = {
    PLANE + "EDGE_PRIOR_SE2 1 0 1 1.5707963267948966 2 0.5 0 3 0 1": 0.5 * (2 - 1 + 3),
    PLANE + "EDGE_PRIOR_SE2_XY 1 0 0 2 0.5 3": 0.5 * (2 + 2 + 12),
    PLANE + "EDGE_PRIOR_XY 5 0 3 2 0.5 3": 0.5 * (2 + 2 + 12),
    PLANE + "EDGE_BEARING_SE2_XY 1 5 0.25 8": 0.5 * 8 / 16,
    SPACE + f"EDGE_SE3_PRIOR 1 2 0 0 0 0 0 0 1 {EYE6}": 0.5 * (14 + math.pi**2 / 4),
    SPACE + f"EDGE_SE3_PRIOR 1 7 0 0 0 0 0 0 1 {EYE6}": 0.5 * (19 + math.pi**2 / 4),
    SPACE + "EDGE_SE3_XYZ_PRIOR 1 7 0 0 0 1 0 0 2 0 3": 0.5 * (1 + 8 + 27),
    SPACE + "EDGE_SE3_PRIORXYZ 1 0 0 0 1 0 0 2 0 3": 0.5 * (1 + 8 + 27),
    SPACE + "EDGE_SE3_PRIORXY 1 0 0 1 0.25 2": 0.5 * (1 + 1 + 8),
    SPACE + "EDGE_POINTXYZ_PRIOR 1 0 0 0 1 0 0 2 0 3 7": 0.5 * (1 + 8 + 27),
    SPACE + "EDGE_POINTXYZ_PRIOR 5 0 0 0 1 0 0 2 0 3": 0.5 * (1 + 2 + 3),
    "VERTEX 0 0 0 0\nVERTEX 1 2 2 3\nEDGE 0 1 1 0 0 10 1 20 30 2 3": 0.5 * (360 + 52),
    # The second sighting is off by (1, 0, 1), and R makes (3, 0, 3) of that.
    "EDGE3 0 1 1 0 0 0 0 0\nPOINT3 0 0 2 0 1\nPOINT3 1 0 0 0 0 2 5 1 1 0 3": 0.5 * 18,
    "POSE3D_INIT 0 0 0 0 0 0 0\nPOSE3D_INIT 1 3 0 0 0 0 0\nEDGE3 0 1 1 0 0 0 0 0\nSOLVE": 0.5 * 4,
}


read = test_files.read


@pytest.fixture
def written(tmp_path):
    def lines_of(graph, values=None):
        factor.write(tmp_path / "out", graph, values)
        return (tmp_path / "out").read_text(errors="surrogateescape")

    return lines_of


def information_of(factors):
    form, value, *_ = measurement_of(factors).noise
    return value.numpy() if form == "information" else np.linalg.inv(value)


@pytest.mark.parametrize("text", COSTS, ids=lambda text: text.splitlines()[-1][:24])
def test_each_record_against_a_hand_calculation_and_written_back(read, written, text):
    graph = read(text)
    assert float(graph.cost()) == pytest.approx(COSTS[text])
    again = read(written(graph))
    assert float(again.cost()) == pytest.approx(COSTS[text])
    if re.match("EDGE_", last := text.splitlines()[-1]):
        tag, *numbers = last.split()
        (line,) = (line for line in written(again).splitlines() if line.startswith(tag))
        assert list(map(float, line.split()[1:])) == pytest.approx(list(map(float, numbers)))


R3, C3 = np.array([[10, 1, 2], [0, 20, 3], [0, 0, 30.0]]), np.diag([1e-4, 4e-6, 4e-6])
R6 = np.diag([10, 10, 10, 100, 100, 25.0])
LOPSIDED = np.eye(6) + 5 * np.eye(6, k=1)


def upper(matrix):
    return " ".join(map(str, matrix[np.triu_indices(len(matrix))]))


@pytest.mark.parametrize(
    ("text", "noise", "information", "note"),
    [
        (f"ODOMETRY 0 1 1 0 0 {upper(R3)}", None, R3.T @ R3, "as covariances they would say no"),
        (f"ODOMETRY 0 1 1 0 0 {upper(C3)}", None, np.linalg.inv(C3), "as covariances, since"),
        ("ODOMETRY 0 1 1 0 0 2 0 0 2 0 2", None, np.eye(3) / 2, f"--noise {ROOT}"),
        ("ODOMETRY 0 1 1 0 0 2 0 0 2 0 2", ROOT, np.eye(3) * 4, "as asked"),
        ("ODOMETRY 0 1 1 0 0 9 0 0 9 0 9", "information", np.eye(3) * 9, "as asked"),
        ("ODOMETRY 0 1 1 0 0 9 0 0 9 0 9", "covariance", np.eye(3) / 9, "as asked"),
        ("EDGE2 0 1 1 0 0 50 0 0 50 0 100", None, np.diag([50, 50, 100]) ** 2, "square roots"),
        ("EDGE2 0 1 1 0 0 2 0 0 2 0 2", None, np.eye(3) * 4, "--noise covariance"),
        (f"EDGE2 0 1 1 0 0 {upper(C3)}", None, np.linalg.inv(C3), "as covariances, since"),
        ("EDGE2 0 1 1 0 0 5 0 6 7 0 0", None, np.diag([5, 6, 7]), "in TORO's order$"),
        ("EDGE2 0 1 1 0 0 5 0 6 7 0 1", None, [[5, 0, 0], [0, 6, 1], [0, 1, 7]], f"--noise {ROOT}"),
        ("VERTEX2 0 0 0 0\nEDGE2 0 1 1 0 0 1 0 0 1 0 1", None, np.eye(3), "is the identity"),
        ("VERTEX2 0 0 0 0\nEDGE2 0 1 1 0 0 4 0 0 4 0 4", ROOT, 16 * np.eye(3), "as asked"),
        (f"EDGE3 0 1 1 0 0 0 0 0 {upper(R6)}", None, R6, f"as information; .*--noise {ROOT}"),
        (f"EDGE3 0 1 1 0 0 0 0 0 {upper(R6)}", ROOT, R6**2, "as asked"),
        (f"EDGE3 0 1 1 0 0 0 0 0 {upper(R6)}\nPOINT3 0 0 1 1 1", None, R6**2, "POINT3 is iSAM's"),
        (f"EDGE3 0 1 1 0 0 0 0 0 {upper(LOPSIDED)}", None, LOPSIDED.T @ LOPSIDED, "indefinite"),
        ("EDGE_SE2 0 1 1 0 0 4 0 0 4 0 4", ROOT, 4 * np.eye(3), "changed nothing"),
    ],
    ids=lambda value: value[:28] if isinstance(value, str) else "",
)
def test_isam_s_noise_is_read_as_is_plausible_and_noted(read, text, noise, information, note):
    graph = read(text, noise=noise)
    np.testing.assert_allclose(information_of(graph.factors[0])[0], information)
    assert len(graph.notes) == 1 and re.search(note, graph.notes[0])


def test_a_few_unknown_headings_do_not_change_the_reading(read):
    edges = [f"ODOMETRY {i} {i + 1} 1 0 0 1 0 0 1 0 {9999 if i == 1 else 0.01}" for i in range(3)]
    assert information_of(read("\n".join(edges)).factors[0])[0, 2, 2] == pytest.approx(100)


@pytest.mark.parametrize(
    ("edge", "noise", "tag"),
    [
        (f"ODOMETRY 0 1 1 0 0 {upper(R3)}", None, "ODOMETRY"),
        ("EDGE2 0 1 1 0 0 50 0 0 50 0 100", None, "ODOMETRY"),
        # As `ODOMETRY`, these two would be read back the other way.
        ("EDGE2 0 1 1 0 0 2 0 0 2 0 2", None, "EDGE_SE2"),
        ("ODOMETRY 0 1 1 0 0 9 0 0 9 0 9", "covariance", "EDGE_SE2"),
    ],
)
def test_landmarks_that_share_ids_keep_their_noise_when_written(read, written, edge, noise, tag):
    graph = read(f"{edge}\nLANDMARK 1 0 1 1 10 1 20", noise=noise)
    text = written(graph)
    assert f"\n{tag} 0 1" in text
    for ours, theirs in zip(graph.factors, read(text).factors, strict=True):
        np.testing.assert_allclose(information_of(theirs), information_of(ours))
    expected = np.linalg.inv([[10, 1], [1, 20]]) if noise else [[100, 10], [10, 401]]
    np.testing.assert_allclose(information_of(graph.factors[1])[0], expected)


@pytest.mark.parametrize("size", [0, 1e-9, 1e-4, 1])
def test_a_sim3_vertex_is_the_matrix_exponential(read, written, size):
    for turn, log_scale in ((size, 0.7), (1, -size), (size, size)):
        phi, velocity = turn * np.array([0.3, -2, 1]), [1, 2, 3]
        generator = np.zeros((4, 4))
        generator[:3] = np.c_[np.cross(np.eye(3), phi) + log_scale * np.eye(3), velocity]
        numbers = [*phi, *velocity, log_scale]
        graph = read(f"VERTEX_SIM3:EXPMAP 2 {' '.join(map(str, numbers))} 1 1 0 0\n{SIM3}")
        found = graph.guess()[graph.poses[2]].matrix()
        np.testing.assert_allclose(found, scipy.linalg.expm(generator), atol=1e-13)
        line = written(graph).splitlines()[2]
        np.testing.assert_allclose(list(map(float, line.split()[2:9])), numbers, atol=1e-13)


def test_sim3_information_has_the_rotation_first(read, written):
    information = random_information(7, 1)[0].numpy()
    error = np.array([1, 2, 3, 4, 5, 6, 7]) * 1e-6
    graph = read(
        "VERTEX_SIM3:EXPMAP 0 0 0 0 0 0 0 0 500 501 320 240\n"
        f"VERTEX_SIM3:EXPMAP 1 {' '.join(map(str, error))} 1 1 0 0\n"
        f"EDGE_SIM3:EXPMAP 0 1 0 0 0 0 0 0 0 {upper(information)}"
    )
    for same in (graph, read(written(graph))):
        assert float(same.cost()) == pytest.approx(0.5 * error @ information @ error, 1e-4, 0)
    assert written(graph).splitlines()[0].endswith(" 500.0 501.0 320.0 240.0")


def test_a_sim3_vertex_that_is_left_out_is_chained(read, tmp_path):
    graph = read(SIM3)
    guess = graph.guess()[graph.poses]
    assert (guess[1] - guess[2]).vector()[3:].tolist() == pytest.approx([0, 0, 0, 0.5])
    factor.write_tum(tmp_path / "tum", guess)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "tum")[:, 1:4], guess.t)


def test_rtab_map_s_kinds_of_link_say_what_is_trusted_and_are_kept(read, written):
    graph = read(RTAB)
    assert "5 edges end in RTAB-Map's kind of link" in graph.notes[0]
    assert contents_of(graph).store.entries[0].trusted.tolist() == [True, False, True]
    graph.remove(graph.factors[0], at=0)
    graph.add(factor.between(graph.poses[0], graph.poses[1], Pose.identity(2)))
    lines = written(graph).splitlines()
    assert lines[0] == "PARAMS_SE2OFFSET 0 0.0 0.0 0.0"
    assert [line.split()[-1] for line in lines[5:]] == ["1", "6", "8", "7", "99"]
    assert float(read("\n".join(lines)).cost()) == pytest.approx(float(graph.cost()))


def test_rtab_map_s_edge_to_a_marker_has_a_quaternion(read, written):
    edges = f"EDGE_SE3:QUAT 1 2 0 0 0 0 0 0 1 {EYE6} 0\nEDGE_SE3 1 9 1 0 0 0 0 1 0 {EYE6} 8"
    graph = read(written(read(edges)))
    assert graph.guess()[graph.poses[2]].vector().tolist() == pytest.approx(
        [1, 0, 0, 0, 0, math.pi]
    )


def test_data_stays_behind_its_vertex_or_edge(read, written):
    lines = TRIANGLE.splitlines()
    tag = "VERTEX_TAG caf\udce9#1 0 0 0 0 0 0 1.0 host 1.0"
    text = "\n".join(
        [tag, *lines[1::-1], LASER, tag, lines[2], lines[3], "VERTEX_ELLIPSE 1", *lines[4:]]
    )
    graph = read(text.encode(errors="surrogateescape"))
    assert graph.notes == [
        "kept data that has no cost: 2 VERTEX_TAG, 1 ROBOTLASER1, 1 VERTEX_ELLIPSE"
    ]
    assert graph.cost() == read(TRIANGLE).cost()
    out = written(graph).splitlines()
    assert [out[0], out[1][:12], *out[2:4]] == [tag, "VERTEX_SE2 0", LASER, tag]
    assert [out[6][:12], out[7]] == ["EDGE_SE2 0 1", "VERTEX_ELLIPSE 1"]


def test_a_vertex_with_no_edge_stays_and_gains_no_fix(read, written):
    graph = read("VERTEX_SE2 -1 5 5 1\nVERTEX_SE2 8 0 0 0\nVERTEX_XY 9 3 4\nFIX 8\n" + TRIANGLE)
    assert [note.partition(": ")[2] for note in graph.notes] == ["pose -1, pose 8", "landmark 9"]
    result = graph.optimize()
    assert result.cost == pytest.approx(read(TRIANGLE).optimize().cost)
    text = written(graph, result)
    assert "VERTEX_SE2 -1 5.0 5.0 1.0\n" in text and "VERTEX_XY 9 3.0 4.0\n" in text
    assert re.findall("FIX.*", text) == ["FIX 8"]
    graph.add(factor.between(graph.poses[0], graph.poses[1], Pose.identity(2)))
    assert re.findall("FIX.*", written(graph)) == ["FIX -1", "FIX 8"]


def test_unknown_records_are_refused_or_skipped_counted_and_kept(read, written):
    unknown = ["VERTEX_PLANE 7 0 0 1 0", LASER, "EDGE_SE3_PLANE 0 7 1", "EDGE_SE3_PLANE 1 7 1"]
    text = TRIANGLE + "\n".join([*unknown, "FIX 7 0"])
    with pytest.raises(
        FileFormatError, match=r":7: unknown record .*skip_unknown=.*--skip-unknown"
    ):
        read(text)
    graph = read(text, skip_unknown=True)
    assert graph.notes[-1] == "skipped unknown records: 2 EDGE_SE3_PLANE, 1 VERTEX_PLANE"
    assert graph.cost() == read(TRIANGLE).cost()
    assert written(graph).splitlines()[6:] == [*unknown, "FIX 7", "FIX 0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RTAB.replace("0 1 1\n", "0 1\n"), ":7: EDGE_SE2 has 11 fields, but the one on line 6"),
        (RTAB.replace("0 1 0\n", "0 1\n"), ":7: EDGE_SE2 has 12 fields where 11 are due"),
        (RTAB.replace("0 1 0\n", "0 1 0.5\n"), ":6: EDGE_SE2 has 12 fields where 11 are due"),
        (RTAB.replace("PRIOR_SE2 1", "PRIOR_SE2 12"), ":10: .* the pose 12, which no vertex or"),
        (SPACE + f"EDGE_SE3_PRIOR 1 3 0 0 0 0 0 0 1 {EYE6}", ":5: .* PARAMS_SE3OFFSET that the"),
        (SPACE + SIM3, r":5: VERTEX_SIM3:EXPMAP is Sim\(3\), but line 1 is 3-D"),
        (SIM3.replace("3 0.4", "3 400"), ":2: .* a scale whose logarithm is beyond"),
        ("VERTEX_XY 1 0 0\nEDGE_PRIOR_XY 1 0 0 1 0 1", ": the file has no poses"),
        ("VERTEX_CAM 1\nEDGE_CAM 1 2", ": the file has no edges, once 1 VERTEX_CAM, 1 EDGE_CAM"),
        (TRIANGLE + "0 1 0 1", ":7: unknown record '0'; a record is one line"),
        (TRIANGLE.replace("1.1", "1,1"), ":5: .* decimals take a point"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_record_is_refused_even_when_skipping(read, text, message):
    with pytest.raises(FileFormatError, match="graph" + message):
        read(text, skip_unknown=True)


def test_an_unknown_form_of_noise_is_refused(read):
    with pytest.raises(GraphError, match="unknown noise 'sigmas'; choose from sqrt-information"):
        read(ISAM, noise="sigmas")


@pytest.mark.parametrize("dim", [2, 3])
def test_priors_and_offsets_that_were_added_in_python_are_written(read, written, dim):
    graph, size = factor.Graph(), 3 * dim - 3
    x = graph.add_poses(random_poses(dim, 3))
    points = graph.add_vectors(torch.randn(3, dim).double(), ids=[7, 8, 9], name="landmark")
    graph.add(factor.prior(x, random_poses(dim, 3)), information=random_information(size, 3))
    graph.add(factor.gps(x[1], [1.0] * dim), sigmas=0.5)
    graph.add(factor.prior(points, [2.0] * dim), covariance=random_information(dim, 3))
    if dim == 3:
        graph.add(factor.landmark_position(x, points, [1.0] * dim, random_poses(dim, 3)))
    else:
        graph.add(factor.bearing_only(x, points[0], 0.3), sigmas=0.1)
    assert float(read(written(graph)).cost()) == pytest.approx(float(graph.cost()), rel=1e-12)
    graph.add(factor.gps(x[1], [1.0] * dim, lever_arm=[1.0] * dim))
    with pytest.raises(GraphError, match="no record holds the lever arm"):
        written(graph)


def test_landmarks_with_bearings_alone_need_no_vertex(read):
    edges = f"EDGE_BEARING_SE2_XY 0 5 {math.pi / 4} 1\nEDGE_BEARING_SE2_XY 1 5 {math.pi / 2} 1"
    graph = read(f"EDGE_SE2 0 1 10 0 0 1 0 0 1 0 1\n{edges}")
    assert graph.optimize()[graph.landmarks[0]].tolist() == pytest.approx([10, 10])
