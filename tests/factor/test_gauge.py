"""What the solver holds, found from what each model says of its arguments or by trial."""

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose, Rotation, UnderconstrainedError

from .scenes import Scene
from .test_factors import assert_jacobian_is_right
from .worlds import F64, World, assert_same_poses, random_poses


def by_hand(lens, point, camera, pixel):
    """With its arguments in another order than the built-in one's."""
    local = camera.inverse().transform(point)
    p = local[:2] / local[2]
    return lens[0] * (1 + lens[1] * (p @ p) + lens[2] * (p @ p) ** 2) * p - pixel


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_a_hand_written_camera_gets_the_gauge_the_order_and_the_care_for_weak_points(dtype):
    scene, results = Scene(cameras=4, points=30, views=3), []
    # One more point, which one camera sees.
    seer, seen = np.append(scene.seer, 1), np.append(scene.seen, 30)
    pixels = torch.cat([scene.pixels, torch.ones(1, 2)])
    for custom in (False, True):
        graph = factor.Graph(dtype=dtype)
        x, lens = (
            graph.add_poses(scene.cameras),
            graph.add_vectors(scene.intrinsics[0], name="lens"),
        )
        points = graph.add_vectors(torch.cat([scene.points, torch.zeros(1, 3)]))
        graph.add(factor.prior(lens, scene.intrinsics[0]), sigmas=[1, 0.01, 0.01])
        graph.add(
            factor.custom(by_hand, lens, points[seen], x[seer], pixel=pixels)
            if custom
            else factor.reprojection(x[seer], points[seen], lens, pixels)
        )
        results.append(graph.optimize())
    built_in, custom = results
    assert custom.converged and custom.cost == pytest.approx(built_in.cost, rel=1e-3)
    assert custom.notes == built_in.notes and len(custom.notes) == 3
    problem = custom._solution.problem
    _, point, camera = problem.analysis.position[problem.structure.batch_columns[1]].T
    assert (point < camera).all()


def test_a_camera_that_maps_the_world_to_itself_gets_them_too():
    def as_in_opencv(camera, point, pixel):
        return by_hand(scene.intrinsics[0], point, camera.inverse(), pixel)

    scene, graph = Scene(cameras=4, points=30, views=3), factor.Graph()
    x, points = graph.add_poses(scene.cameras.inverse()), graph.add_vectors(scene.points)
    graph.add(factor.custom(as_in_opencv, x[scene.seer], points[scene.seen], pixel=scene.pixels))
    result = graph.optimize()
    assert len(result.notes) == 2 and result.cost == pytest.approx(
        scene.graph(False).optimize().cost
    )


def test_two_scenes_that_share_only_a_lens_each_float():
    scene, graph = Scene(cameras=3, points=20, views=3), factor.Graph()
    lens = graph.add_vectors(scene.intrinsics[0])
    for _ in range(2):
        x, points = graph.add_poses(scene.cameras), graph.add_vectors(scene.points)
        graph.add(factor.reprojection(x[scene.seer], points[scene.seen], lens, scene.pixels))
    result = graph.optimize()
    assert result.converged and "held pose 0, pose 3" in result.notes[0]
    assert sum("scale" in note for note in result.notes) == 2


def test_a_sensors_mounting_does_not_move_with_the_world():
    world, mounting = World(3, sigma=0.0), random_poses(3, turn=0.2, reach=0.2)
    graph = world.graph(sigmas=1.0)
    x, mount = graph.poses, graph.add_poses(Pose.identity(3), name="mounting")
    seen = (world.truth[1:] + mounting) - (world.truth[:-1] + mounting)
    graph.add(factor.custom(lambda a, b, m, z: (b + m) - (a + m) - z, x[:-1], x[1:], mount, z=seen))
    result = graph.optimize()
    assert result.notes == ["held pose 0 in place, as nothing anchors the graph"]
    assert_same_poses(result[mount], mounting, 1e-7)


def test_a_pose_is_held_in_preference_to_a_rotation():
    world, graph = World(3, count=4, loops=0), factor.Graph()
    turret, x = graph.add_variables(factor.SO3, 4), graph.add_poses(4, dim=3)
    graph.add(factor.between(x[:-1], x[1:], world.measured))
    graph.add(factor.custom(lambda pose, r: r - Rotation(pose.phi), x, turret))
    result = graph.optimize()
    assert result.cost < 1e-18 and result.notes[0].startswith("held pose 0 in place")


@pytest.mark.parametrize("dim", [2, 3])
def test_ranges_and_bearings_are_those_of_gtsam(dim):
    gtsam = pytest.importorskip("gtsam")
    poses, point, graph = random_poses(dim, 2), torch.randn(dim, dtype=F64), factor.Graph()
    x, landmark = graph.add_poses(poses), graph.add_vectors(point)
    bearing = 0.3 if dim == 2 else np.array([0.0, 0.6, 0.8])
    graph.add(factor.range_only(x[0], landmark, 2.0))
    graph.add(factor.range_only(x[0], x[1], 1.0))
    graph.add(factor.bearing_only(x[0], landmark, bearing))
    graph.add(factor.bearing_only(x[0], x[1], bearing))
    assert_jacobian_is_right(graph)
    first, second = (
        gtsam.Pose2(*one.vector()) if dim == 2 else gtsam.Pose3(one.matrix().numpy())
        for one in poses
    )
    seen = [first.bearing(target) for target in (point.numpy(), second.translation())]
    if dim == 2:
        angles = [gtsam.Rot2(bearing).between(one).theta() for one in seen]
    else:
        angles = [np.arccos(one.point3() @ bearing) for one in seen]
    errors = [first.range(point.numpy()) - 2, first.range(second.translation()) - 1, *angles]
    assert float(graph.cost()) == pytest.approx(0.5 * np.sum(np.square(errors)))


@pytest.mark.parametrize("dim", [2, 3])
def test_beacons_seen_along_a_whole_trajectory_do_not_fill_the_factor_in(dim):
    world = World(dim, count=300, loops=0, sigma=0.0)
    graph, beacons = world.graph(world.truth, sigmas=1.0), 20 * torch.randn(3, dim, dtype=F64)
    marks = graph.add_vectors(torch.cat([beacons + 0.1, beacons[:1]]), name="landmark")
    seer, seen = np.append(np.repeat(range(300), 3), 0), np.append(np.tile(range(3), 300), 3)
    local = world.truth[seer].inverse().transform(beacons[seen % 3])
    bearing = local if dim == 3 else local[:, 1].atan2(local[:, 0])
    graph.add(factor.bearing_only(graph.poses[seer], marks[seen], bearing))
    result = graph.optimize()
    torch.testing.assert_close(result[marks[:3]], beacons)
    assert result.notes[-1] == "seen too weakly to have a depth: landmark 3"
    assert result._solution.problem.analysis.entries < 400 * 300


@pytest.mark.parametrize(
    ("known", "free"),
    [("position", "orientation, scale"), ("rotation", "position, scale"), ("line", "orientation")],
)
def test_an_error_says_which_motion_is_free(known, free):
    scene = Scene(cameras=3, points=20, views=3)
    graph = scene.graph(free=False)
    if known == "rotation":
        graph.fix(graph.poses[0], entries=slice(3, 6))
    else:
        fixes = slice(1 if known == "position" else 2)
        graph.add(factor.gps(graph.poses[fixes], scene.cameras.t[fixes]))
    with pytest.raises(UnderconstrainedError, match=f"What is free: {free}$"):
        graph.optimize()


def test_dynamics_are_tried_for_a_symmetry_only_if_their_poses_could_float(monkeypatch):
    from torch_mlu_cross.factor.solver import symmetry

    graph = factor.Graph()
    x, u = graph.add_poses(3, dim=2), graph.add_vectors(2, dim=1)
    graph.constrain(factor.dynamics(lambda x, u: x + Pose(u, u.repeat(2)), x[:-1], u, x[1:]))
    graph.add(factor.prior(u, [0.1]))
    assert "held pose 0" in graph.optimize().notes[0]
    graph.add(factor.gps(x, [[0, 0], [1, 1], [2, 2]]))
    monkeypatch.delattr(symmetry, "by_trial")
    assert not graph.optimize().notes
