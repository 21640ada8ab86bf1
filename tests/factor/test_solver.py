"""Solves of generated graphs."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import torch

from torch_mlu_cross import bangpy_sim, factor, use_backend
from torch_mlu_cross.factor import Pose, UnderconstrainedError

from ..support import run_code
from .worlds import F64, World, assert_same_poses, random_information, random_poses

both_dims = pytest.mark.parametrize("dim", [2, 3])


def never_rises(history):
    return all(after <= before for before, after in itertools.pairwise(history))


@both_dims
@pytest.mark.parametrize("method", ["gauss-newton", "levenberg-marquardt"])
@pytest.mark.parametrize("elimination", ["cholesky", "qr"])
def test_the_optimum_is_scipys(dim, method, elimination):
    world = World(dim, count=7, loops=4)
    information = random_information(3 * dim - 3, len(world.first))
    whitener = torch.linalg.cholesky(information).mT.numpy()

    def residuals(flat):
        rows = np.concatenate([np.zeros(3 * dim - 3), flat]).reshape(7, -1)
        return (whitener @ world.errors(Pose(rows[:, dim:], rows[:, :dim]))[..., None]).ravel()

    theirs = scipy.optimize.least_squares(residuals, world.truth.vector()[1:].flatten(), ftol=1e-13)
    graph = world.graph(information=information)
    result = graph.optimize(method=method, elimination=elimination)
    assert (result.converged, result.reason) == (True, "converged")
    assert result.cost == pytest.approx(theirs.cost, rel=1e-8)
    assert result.cost == result.history[-1] == pytest.approx(float(graph.cost(result)))
    assert never_rises(result.history) and result.iterations == len(result.history) - 1
    assert not graph.guess()[graph.poses].vector().any()


@both_dims
def test_chordal_initialisation_is_exact_without_noise(dim):
    world = World(dim, count=40, loops=20, sigma=0.0)
    graph = world.graph(sigmas=1.0)
    assert_same_poses(graph.optimize(max_iterations=0)[graph.poses], world.truth)
    shift = random_poses(dim)
    graph.add(factor.prior(graph.poses[17], shift + world.truth[17]))
    result = graph.optimize(max_iterations=0)
    assert_same_poses(result[graph.poses], shift + world.truth)
    assert result.notes == []


@both_dims
def test_from_any_guess_the_cost_never_rises(dim):
    world = World(dim, count=30, loops=30)
    for limit in (0, 1, 3, 200):
        graph = world.graph(random_poses(dim, 30, turn=3, reach=10))
        result = graph.optimize(initialize=False, max_iterations=limit)
        assert result.history[0] == result.initial_cost == pytest.approx(float(graph.cost()))
        assert never_rises(result.history)
        if limit < 200:
            assert (result.reason, result.iterations) == ("max_iterations", limit)


def test_initialisation_never_spoils_a_better_guess():
    world = World(3, sigma=0.2)
    graph = world.graph()
    solved = graph.optimize()
    result = world.graph(solved[graph.poses]).optimize(max_iterations=0)
    assert result.cost <= result.initial_cost == pytest.approx(solved.cost)


def test_one_step_is_the_dense_gauss_newton_step():
    world = World(3)
    graph = world.graph(world.truth)
    graph.fix(graph.poses[0])
    system = graph.linearize()
    columns = system.columns(graph.poses[1:])
    matrix = system.jacobian.to_scipy().toarray()[:, columns.ravel()]
    step = np.linalg.lstsq(matrix, -system.residual)[0].reshape(-1, 6)
    result = graph.step()
    assert_same_poses(result[graph.poses[1:]], world.truth[1:] + Pose(step[:, 3:], step[:, :3]))
    assert graph.step(result).cost < result.cost


def test_tolerances_decide_when_to_stop():
    graph, lines = World(3, sigma=0.2).graph(), []
    loose, usual = graph.optimize(tolerance=1e-2), graph.optimize(progress=lines.append)
    assert loose.iterations < usual.iterations < graph.optimize(tolerance=0).iterations
    assert graph.optimize(step_tolerance=0.1).iterations < usual.iterations == len(lines)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_scale_of_the_noise_does_not_move_the_answer(scale):
    world = World(3)
    plain, scaled = world.graph(), world.graph(sigmas=scale)
    assert_same_poses(scaled.optimize()[scaled.poses], plain.optimize()[plain.poses], 1e-7)


def test_map_coordinates_of_millions_of_metres():
    world = World(2, count=50, loops=20)
    near, far = world.graph(), world.graph(Pose(1.0, [5e5, 6e6]) + world.truth)
    result = far.optimize()
    assert result.converged and result.cost == pytest.approx(near.optimize().cost, rel=1e-6)


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        (lambda x: x.log(), "the residual of <lambda> on speed 1 is not finite"),
        (lambda x: x.abs().sqrt() + 1, "the Jacobian of <lambda> on speed 1 is not finite"),
        (lambda x: 2 * x.detach() - x + 1, "no step lowers the cost, yet its gradient is not zero"),
    ],
)
def test_failure_is_told_apart(residual, message):
    graph = factor.Graph()
    v = graph.add_vectors([[1.0], [0.0]], name="speed")
    graph.add(factor.custom(residual, v))
    result = graph.optimize()
    assert (result.converged, result.reason, result.message) == (False, "failed", message)
    assert result[v].tolist() == [[1], [0]]


def test_a_step_into_nan_is_shortened():
    graph = factor.Graph()
    v = graph.add_vectors([50.0])
    graph.add(factor.custom(lambda x: x.log(), v))
    assert graph.optimize()[v].item() == pytest.approx(1)


@both_dims
def test_each_floating_part_has_one_pose_held(dim):
    graph, guess = factor.Graph(), random_poses(dim, 8)
    x = graph.add_poses(guess, ids=range(10, 18))
    graph.add(factor.between(x[0::2], x[1::2], random_poses(dim, 4)))
    graph.fix(x[3])
    graph.add(factor.prior(x[5], random_poses(dim)))
    result = graph.optimize()
    assert result.cost < 1e-20 and "held pose 10, pose 16 in place" in result.notes[0]
    assert torch.equal(result[x[[0, 3, 6]]].vector(), guess[[0, 3, 6]].vector())


def test_a_custom_factor_that_anchors_the_graph_is_not_fought():
    world = World(2, sigma=0.0)
    graph = world.graph(world.truth, sigmas=1.0)
    graph.add(factor.custom(lambda x, at: x.t - at, graph.poses, at=world.truth.t + 5))
    result = graph.optimize()
    assert result.notes == [] and result.cost < 1e-18


def test_a_graph_with_everything_fixed():
    graph = World(2).graph()
    graph.fix(graph.poses)
    result = graph.optimize()
    assert result.converged and result.cost == result.initial_cost


@pytest.mark.parametrize("dtype", [torch.float32, F64])
class TestUnderconstrained:
    def names(self, graph):
        with pytest.raises(UnderconstrainedError) as caught:
            graph.optimize()
        assert caught.value.variables[0] in str(caught.value)
        return caught.value.variables

    def test_a_variable_with_no_factor(self, dtype):
        graph = World(2).graph(dtype=dtype)
        graph.add_vectors([1, 2], name="beacon", ids=40)
        assert self.names(graph) == ("beacon 40",)

    def test_information_that_says_nothing_of_the_heading(self, dtype):
        graph = World(2).graph(dtype=dtype)
        tail = graph.add_poses(2, dim=2)
        singular = torch.diag(torch.tensor([5.0, 5, 0]))
        graph.add(factor.between(graph.poses[11], tail[0], Pose(1, [1, 2])), information=singular)
        graph.add(factor.between(tail[0], tail[1], Pose(1, [1, 2])))
        assert self.names(graph) == ("pose 12", "pose 13")

    def test_a_large_graph_that_can_turn_about_one_landmark(self, dtype):
        graph = World(3, count=300, loops=100).graph(dtype=dtype)
        point = graph.add_vectors([1, 2, 3])
        graph.fix(point)
        graph.add(factor.landmark_position(graph.poses[0], point, [1, 1, 1]))
        assert len(self.names(graph)) == 300

    def test_fewer_residuals_than_unknowns(self, dtype):
        graph = factor.Graph(dtype=dtype)
        graph.add(factor.custom(lambda x: x.sum() - 1, graph.add_vectors([0, 0])))
        with pytest.raises(
            UnderconstrainedError, match=r"residuals \(1\) than unknowns \(2\).*vector 0"
        ):
            graph.optimize()


def test_a_long_chain_is_weak_but_determined():
    graph = factor.Graph()
    x = graph.add_poses(20_000, dim=2)
    graph.add(factor.between(x[:-1], x[1:], Pose(0, [1, 0])), sigmas=[0.01, 0.01, 0.1])
    result = graph.optimize()
    assert result.converged and result[x[-1]].t.tolist() == pytest.approx([19_999, 0], abs=1e-3)


def test_a_guess_at_which_alone_the_graph_is_singular():
    graph = factor.Graph()
    v = graph.add_vectors([0.0, 0.0])
    graph.add(factor.custom(lambda x: torch.stack([x[0] - 2, x[0] * x[1] - 6]), v))
    assert graph.optimize()[v].tolist() == pytest.approx([2, 3])


@pytest.mark.parametrize(
    ("loss", "name"), [(factor.Huber(0.5), "huber"), (factor.Cauchy(0.5), "cauchy")]
)
def test_a_loss_gives_scipys_line(loss, name):
    t = torch.linspace(0, 1, 30, dtype=F64)
    y = 2 * t + 1 + 0.1 * torch.randn(30) + 8 * (torch.arange(30) % 7 == 0)
    graph = factor.Graph()
    line = graph.add_vectors([1.0, 1.0])
    graph.add(
        factor.custom(lambda p, t, y: p[0] * t + p[1] - y, line[None][[0] * 30], t=t, y=y),
        loss=loss,
    )
    theirs = scipy.optimize.least_squares(
        lambda p: p[0] * t.numpy() + p[1] - y.numpy(), [1, 1], loss=name, f_scale=0.5, ftol=1e-14
    )
    result = graph.optimize()
    assert result.converged and result.cost == pytest.approx(theirs.cost, rel=1e-7)


def with_false_loops(world, count):
    graph = world.graph(trusted=torch.arange(len(world.first)) < world.count - 1)
    first = torch.randperm(world.count // 2)[:count]
    wrong = random_poses(world.dim, count, turn=2, reach=4)
    return graph, factor.between(graph.poses[first], graph.poses[first + world.count // 2], wrong)


@both_dims
def test_the_robust_mode_rejects_the_false_loops_and_no_others(dim):
    world = World(dim, count=120, loops=150, sigma=0.01)
    graph, false = with_false_loops(world, 15)
    clean, false = graph.optimize()[graph.poses], graph.add(false, sigmas=0.01)
    result = graph.optimize(robust=True)
    assert [(one.factors, one.position) for one in result.rejected] == [
        (false, k) for k in range(15)
    ]
    assert result.rejected[0].ids == tuple(v.ids[0] for v in false.variables)
    assert_same_poses(result[graph.poses], clean, 1e-4)
    assert (graph.optimize()[graph.poses].t - clean.t).norm(dim=1).max() > 1


def test_a_trusted_edge_is_never_rejected():
    graph, false = with_false_loops(World(2, count=40, loops=40, sigma=0.01), 1)
    false = graph.add(false, sigmas=0.01, trusted=True)
    assert false not in [one.factors for one in graph.optimize(robust=True).rejected]


def test_the_robust_mode_with_nothing_trusted():
    world = World(2, count=60, loops=240, sigma=0.01)
    graph = world.graph()
    false = graph.add(
        factor.between(graph.poses[:5], graph.poses[-5:], random_poses(2, 5)), sigmas=0.01
    )
    assert [one.factors for one in graph.optimize(robust=True).rejected] == [false] * 5


def test_with_a_loss_the_start_is_not_misled_either():
    world = World(3, count=120, loops=150, sigma=0.01)
    graph, false = with_false_loops(world, 15)
    clean = graph.optimize()[graph.poses]
    graph.add(false, sigmas=0.01, loss=factor.Cauchy())
    assert_same_poses(graph.optimize()[graph.poses], clean, 0.1)


@both_dims
@pytest.mark.parametrize("sighting", ["position", "bearing"])
def test_landmarks_close_loops_that_odometry_has_long_lost(dim, sighting):
    count, angles = 400, torch.linspace(0, 8 * math.pi, 400, dtype=F64)
    pad = torch.nn.functional.pad

    def ring(radius, angle):
        return pad(radius * torch.stack([angle.cos(), angle.sin()], 1), (0, dim - 2))

    truth = Pose(pad(angles[:, None], (2 * dim - 4, 0)), ring(10, angles))
    points = ring(12, torch.arange(10, dtype=F64) * math.pi / 5)
    seer, seen = (torch.cdist(truth.t, points) < 5).nonzero().T
    local = truth[seer].inverse().transform(points[seen])
    # A gyro bias that adds up to four radians.
    drift = Pose(pad(torch.tensor([0.01]), (2 * dim - 4, 0)), torch.zeros(dim))
    costs = []
    for guess in (None, (truth, points)):
        graph = factor.Graph()
        x = graph.add_poses(guess[0] if guess else count, dim=dim)
        marks = graph.add_vectors(guess[1] if guess else 10, dim=dim)
        graph.add(factor.between(x[:-1], x[1:], (truth[1:] - truth[:-1]) + drift), sigmas=0.01)
        bearing = local if dim == 3 else local[:, 1].atan2(local[:, 0])
        graph.add(
            factor.landmark_position(x[seer], marks[seen], local)
            if sighting == "position"
            else factor.bearing_range(x[seer], marks[seen], bearing, local.norm(dim=1)),
            sigmas=0.1,
        )
        costs.append(graph.optimize(initialize=not guess).cost)
    assert costs[0] == pytest.approx(costs[1], rel=1e-6)


@both_dims
def test_a_float32_graph_solves_in_float32(dim):
    world = World(dim, count=200, loops=100)
    graph = world.graph(dtype=torch.float32)
    result = graph.optimize()
    assert result.converged and result[graph.poses].t.dtype == torch.float32
    assert result.cost == pytest.approx(world.graph().optimize().cost, rel=1e-4)


def test_a_float32_graph_solves_on_the_simulated_bangpy_kernel():
    world = World(3, count=6, loops=3)
    graph = world.graph(dtype=torch.float32)
    with bangpy_sim.card("mlu220-m2") as launches, use_backend("bangpy-sim"):
        result = graph.optimize()
    assert result.converged and result.cost == pytest.approx(
        world.graph().optimize().cost, rel=1e-4
    )
    assert len(launches) > 10 * result.iterations
    assert all(
        launch.kernel == "cross_float32" and launch.total.intrinsic_calls for launch in launches
    )


def test_importing_factor_loads_nothing_heavy():
    run_code("""
        import sys
        from torch_mlu_cross import factor
        assert not {"numba", "scipy", "matplotlib", "pymetis"} & set(sys.modules)
    """)


def test_compiling_is_announced_once_and_then_cached(tmp_path):
    code = """
        import numpy as np
        from scipy.sparse import csr_array
        from torch_mlu_cross.factor.sparse import tree
        found = tree.of(csr_array(np.ones((2, 2))), np.arange(2), np.ones(2))
        assert found.parent.tolist() == [1, -1]
    """
    first, second = (run_code(code, env={"NUMBA_CACHE_DIR": str(tmp_path)}) for _ in range(2))
    assert first.stderr.count("compiling") == 1 and second.stderr == ""


@pytest.mark.parametrize(("unit", "origin"), [(1.0, 5e7), (3e-9, 0.0)])
def test_a_custom_factor_anchors_the_graph_in_any_units(unit, origin):
    graph = factor.Graph()
    x = graph.add_poses(3, dim=2)
    graph.add(factor.between(x[:-1], x[1:], Pose(0.0, [1, 0])))
    fixes = origin + torch.tensor([[4.0, 2], [5, 2], [6, 2]], dtype=F64)
    graph.add(factor.custom(lambda pose, at: unit * (pose.t - at), x, at=fixes), sigmas=unit)
    result = graph.optimize()
    assert result.converged
    assert not result.notes
    torch.testing.assert_close(result[x].t, fixes, rtol=0, atol=1e-5)


def test_a_wall_that_the_guess_does_not_touch_is_not_taken_for_relative():
    graph = factor.Graph()
    x = graph.add_poses(2, dim=2)
    graph.add(factor.between(x[0], x[1], Pose(0.0, [20, 0])))
    graph.add(factor.custom(lambda a, b: (0.01 - (a.t - b.t).norm()).relu(), x[0], x[1]))
    assert "held" in graph.optimize().notes[0]
    # Holding pose 0 would press pose 1 into the wall, where sliding both back costs nothing.
    graph.add(factor.custom(lambda pose: (pose.t[0] - 10).relu(), x))
    with pytest.raises(UnderconstrainedError):
        graph.optimize()
