"""The laws of every manifold, and solves on the ones that are not poses or vectors."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy.spatial.transform import Rotation as ScipyRotation
from torch.autograd import gradcheck

from torch_mlu_cross import factor
from torch_mlu_cross.factor import S2, SO2, SO3, GraphError, Pose, Rotation, Sim3, Similarity
from torch_mlu_cross.factor.manifolds.custom import as_space
from torch_mlu_cross.factor.manifolds.vectors import Vectors
from torch_mlu_cross.factor.pose import POSES

from .test_factors import assert_jacobian_is_right
from .worlds import F64, World, random_poses


class Positive(factor.Manifold):
    size = tangent_size = 1

    def identity(self):
        return torch.ones(1)

    def retract(self, x, step):
        return x * step.exp()

    def local(self, x, y):
        return (y / x).log()

    def between(self, x, y):
        return y / x


class Circle(factor.Manifold):
    """Stored with a number to spare."""

    size, tangent_size = 2, 1

    def __init__(self, radius=1.0):
        self.radius = radius

    def identity(self):
        return torch.tensor([self.radius, 0.0])

    def retract(self, x, step):
        return step.cos() * x + step.sin() * torch.stack([-x[1], x[0]])

    def local(self, x, y):
        return (x[0] * y[1] - x[1] * y[0]).atan2(x @ y)[None]


TURNING = {"SO2": SO2, "SO3": SO3, "SE2": POSES[2], "SE3": POSES[3], "Sim3": Sim3, "S2": S2}
TURNING["circle"] = Circle()
MANIFOLDS = {**TURNING, "vectors": Vectors(4), "positive": Positive()}
every_manifold = pytest.mark.parametrize("manifold", MANIFOLDS.values(), ids=MANIFOLDS)


def near(manifold, x, spread):
    """Packed points a random step from the packed `x`."""
    space = as_space(manifold)
    return space.retract(x, spread * torch.randn(space.zero_step(x).shape, dtype=F64))


def random_points(manifold, count, spread=0.7):
    return near(manifold, as_space(manifold).identity()[:, None].repeat(1, count), spread)


def stored(value):
    return value if isinstance(value, torch.Tensor) else value.vector()


@every_manifold
def test_the_laws_hold_near_the_identity_and_far_from_it(manifold):
    factor.check_manifold(manifold)
    points = as_space(manifold).unpack(random_points(manifold, 50, spread=2.0))
    factor.check_manifold(manifold, points)
    factor.check_manifold(manifold, points.to(torch.float32))


@pytest.mark.parametrize("name", TURNING)
@pytest.mark.parametrize("short", [0, 1e-12, 1e-6, 1e-2])
def test_the_laws_hold_at_a_half_turn(name, short):
    space = as_space(TURNING[name])
    start = random_points(space, 12)
    start[:, :4] = space.identity()[:, None]
    step = torch.randn(space.tangent_size, 12, dtype=F64)
    turn = {"SE2": slice(2, 3), "SE3": slice(3, 6), "Sim3": slice(3, 6)}.get(name, slice(None))
    step[turn] *= (math.pi - short) / step[turn].norm(dim=0)
    end = space.retract(start, step).requires_grad_()
    factor.check_manifold(space, space.unpack(end))
    # Either way round is as short, so the step that comes back has only to lead to the same point.
    back = space.local(start, end)
    torch.testing.assert_close(back[turn].norm(dim=0), step[turn].norm(dim=0))
    assert space.local(end, space.retract(start, back)).abs().max() < 1e-8
    assert torch.autograd.grad(back.sum(), end)[0].isfinite().all()


@pytest.mark.parametrize(
    ("method", "function", "law"),
    [
        ("local", lambda self, x, y: y / x, r"local\(x, x\) is zero"),
        ("retract", lambda self, x, d: x * (d + 1e-3).exp(), r"retract\(x, 0\) is x"),
        ("local", lambda self, x, y: y - x, r"retract\(x, step\)\) is step"),
        ("retract", lambda self, x, d: x * (d.sign() * (d * d).sqrt()).exp(), "derivative"),
        ("between", lambda self, x, y: x / y, r"between\(identity, x\) is x"),
        ("local", lambda self, x, y: (y / x).log()[0], r"local must return .* \(1,\), not \(\)"),
        ("identity", lambda self: [1.0], "identity must return a tensor"),
        ("tangent_size", None, "needs a size and a tangent_size"),
    ],
)
def test_a_broken_manifold_is_told_which_law(method, function, law):
    with pytest.raises(GraphError, match=law):
        factor.check_manifold(type("Broken", (Positive,), {method: function})())


def test_rotations_and_similarities_are_their_matrices():
    a, b = (Similarity(*torch.randn(2, 5, 3, dtype=F64), torch.rand(5) + 0.5) for _ in range(2))
    rotation = ScipyRotation.from_rotvec(a.phi.numpy()).as_matrix()
    np.testing.assert_allclose(a.matrix()[:, :3, :3], a.scale[..., None].numpy() * rotation)
    torch.testing.assert_close((a + b).matrix(), a.matrix() @ b.matrix())
    torch.testing.assert_close((a - b).matrix(), b.matrix().inverse() @ a.matrix())
    torch.testing.assert_close(a.inverse().transform(a.transform(b.t)), b.t)
    for size in (1, 3):
        p, q = Rotation(a.phi[:, :size]), Rotation(b.phi[:, :size])
        expected = q.rotation_matrix().mT @ p.rotation_matrix()
        torch.testing.assert_close((p - q).rotation_matrix(), expected)
        torch.testing.assert_close(torch.vmap(lambda x, y: x - y)(p, q).phi, (p - q).phi)
    with pytest.raises(TypeError, match="a Rotation combines with a Rotation, not a Pose"):
        p + Pose.identity(3)


def test_each_manifold_moves_with_the_world_as_its_matrices_do():
    motion, scale = random_poses(3), 1.7
    turn, world = motion.rotation_matrix(), Similarity(motion.phi, motion.t, scale).matrix()

    def before_and_after(space):
        x = random_points(space, 5)
        return space.unpack(x), space.unpack(space.moved(x, motion.vector()[:, None], scale))

    x, y = before_and_after(Sim3)
    torch.testing.assert_close(y.matrix(), world @ x.matrix())
    x, y = before_and_after(POSES[3])
    torch.testing.assert_close(y.t, (world @ x.matrix())[:, :3, 3])
    for x, y in map(before_and_after, (POSES[3], SO3)):
        torch.testing.assert_close(y.rotation_matrix(), turn @ x.rotation_matrix())
    x, y = before_and_after(S2)
    torch.testing.assert_close(y, x @ turn.T)
    x, y = before_and_after(Vectors(3))
    torch.testing.assert_close(y, scale * x @ turn.T + motion.t)


def small_problem(manifold, guess, values, measured):
    """Three variables with two priors each, and a chain where there is a `between`."""
    space, graph = as_space(manifold), factor.Graph()
    x = graph.add_variables(manifold, space.unpack(guess))
    graph.add(factor.prior(x[[0, 1, 2, 0, 1, 2]], space.unpack(values)), sigmas=[[1], [2], [3]] * 2)
    if space.has_between:
        graph.add(factor.between(x[:2], x[1:], space.unpack(measured)), sigmas=2)
    return graph, x


@every_manifold
def test_jacobians_covariances_and_gradients(manifold):
    space, truth = as_space(manifold), random_points(manifold, 3, spread=0.4)
    values, measured = near(manifold, truth.repeat(1, 2), 0.3), random_points(manifold, 2, 0.3)
    graph, x = small_problem(manifold, truth, values, measured)
    assert_jacobian_is_right(graph)
    result = graph.optimize()
    system = graph.linearize(result)
    matrix = system.jacobian.to_scipy().toarray()[:, system.columns(x).ravel()]
    assert result.converged and result.covariance(x).shape == (3, *[space.tangent_size] * 2)
    np.testing.assert_allclose(
        result.joint_covariance(x), np.linalg.inv(matrix.T @ matrix), atol=1e-9
    )

    def solve(step):
        graph, x = small_problem(manifold, truth, space.retract(values, step), measured)
        return stored(graph.optimize()[x])

    step = space.zero_step(values).requires_grad_()
    assert gradcheck(solve, step, eps=1e-4, atol=1e-5, rtol=1e-3, fast_mode=True)


@pytest.mark.parametrize("group", [SO2, SO3, Sim3], ids=str)
def test_the_chordal_start_is_exact_without_noise(group):
    world, graph = World(2, count=40, loops=25), factor.Graph()
    truth = group.unpack(random_points(group, 40, spread=1.2))
    x = graph.add_variables(group, 40)
    edges = truth[world.second] - truth[world.first]
    graph.add(factor.between(x[world.first], x[world.second], edges))
    result = graph.optimize(max_iterations=0)
    assert f"held {group.noun} 0 in place" in result.notes[0]
    assert (result[x] - (truth - truth[0])).vector().abs().max() < 1e-7
    graph.add(factor.prior(x[7], truth[7]))
    assert (graph.optimize(max_iterations=0)[x] - truth).vector().abs().max() < 1e-7


def test_rotation_averaging_reaches_gtsams_optimum():
    gtsam = pytest.importorskip("gtsam")
    world, graph = World(3, count=60, loops=120, sigma=0.15), factor.Graph()
    x = graph.add_variables(SO3, 60)
    measured = Rotation(world.measured.phi)
    graph.add(factor.between(x[world.first], x[world.second], measured), sigmas=0.15)
    result = graph.optimize()

    theirs, guess = gtsam.NonlinearFactorGraph(), gtsam.Values()
    noise = gtsam.noiseModel.Isotropic.Sigma(3, 0.15)
    for i, j, phi in zip(world.first.tolist(), world.second.tolist(), measured.phi, strict=True):
        theirs.add(gtsam.BetweenFactorRot3(i, j, gtsam.Rot3.Expmap(phi.numpy()), noise))
    theirs.add(gtsam.PriorFactorRot3(0, gtsam.Rot3(), noise))
    for key, phi in enumerate(world.truth.phi):
        guess.insert(key, gtsam.Rot3.Expmap(phi.numpy()))
    settings = gtsam.GaussNewtonParams()
    settings.setRelativeErrorTol(1e-12), settings.setAbsoluteErrorTol(0)
    solved = gtsam.GaussNewtonOptimizer(theirs, guess, settings).optimize()
    assert result.converged and result.cost == pytest.approx(theirs.error(solved), rel=1e-8)
    expected = [solved.atRot3(key).matrix() for key in range(60)]
    np.testing.assert_allclose(result[x].rotation_matrix(), expected, atol=1e-4)


def test_a_loop_with_scale_drift_reaches_scipys_optimum():
    world, count = World(3, count=10, loops=0, sigma=0.03), 10
    first, second = [*range(count - 1), count - 1], [*range(1, count), 0]
    closure = world.truth[0] - world.truth[-1]
    edges = Pose.stack([*world.measured, closure])
    # The odometry's unit shrinks by 5% a step without its knowing. The closure measures the total.
    drift = 1.05 ** torch.arange(count, dtype=F64)
    scales = torch.cat([torch.ones(count - 1), drift[-1:]])
    measured = Similarity(edges.phi, edges.t * drift[:, None], scales)
    graph = factor.Graph()
    x = graph.add_variables(Sim3, count)
    graph.add(factor.between(x[first], x[second], measured), sigmas=0.05)
    result = graph.optimize()

    def matrices(rows):
        out = np.tile(np.eye(4), (len(rows), 1, 1))
        rotations = ScipyRotation.from_rotvec(rows[:, 3:6]).as_matrix()
        out[:, :3, :3], out[:, :3, 3] = np.exp(rows[:, 6:, None]) * rotations, rows[:, :3]
        return out

    def residuals(flat):
        poses = matrices(np.append(np.zeros(7), flat).reshape(-1, 7))
        error = np.linalg.inv(poses[first] @ matrices(measured.vector().numpy())) @ poses[second]
        scale = np.cbrt(np.linalg.det(error))[:, None]
        turn = ScipyRotation.from_matrix(error[:, :3, :3] / scale[..., None]).as_rotvec()
        return np.hstack([error[:, :3, 3], turn, np.log(scale)]).ravel() / 0.05

    start = torch.nn.functional.pad(world.truth.vector()[1:], (0, 1)).flatten()
    theirs = scipy.optimize.least_squares(residuals, start, ftol=1e-13)
    assert result.converged and result.cost == pytest.approx(theirs.cost, rel=1e-7)
    torch.testing.assert_close(result[x].scale[:, 0], 1 / drift, rtol=0.1, atol=0)


def test_directions_reach_scipys_optimum():
    def angles(a, b):
        return np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(-1))

    # Two walls that are each seen several times, and are known to meet at a right angle.
    seen = torch.eye(3, dtype=F64)[[0] * 5 + [1] * 5] * -3 + torch.randn(10, 3)
    graph = factor.Graph()
    normals = graph.add_variables(S2, 2)
    graph.add(factor.prior(normals[[0] * 5 + [1] * 5], seen), sigmas=0.3)
    graph.add(factor.custom(torch.dot, normals[0], normals[1]), sigmas=0.05)
    result = graph.optimize()

    def residuals(flat):
        walls = flat.reshape(2, 3) / np.linalg.norm(flat.reshape(2, 3), axis=1, keepdims=True)
        return np.append(angles(walls.repeat(5, 0), seen.numpy()) / 0.3, walls[0] @ walls[1] / 0.05)

    theirs = scipy.optimize.least_squares(residuals, [-1, 0, 0, 0, -1, 0], ftol=1e-14)
    assert result.converged and result.cost == pytest.approx(theirs.cost, rel=1e-7)
    torch.testing.assert_close(result[normals].norm(dim=1), torch.ones(2, dtype=F64))


def test_a_direction_turns_round_from_the_opposite_pole():
    graph = factor.Graph()
    down = graph.add_variables(S2, [0, 0, 2])
    graph.add(factor.prior(down, [0, 0, -9.81]))
    assert graph.optimize()[down].tolist() == pytest.approx([0, 0, -1])
    with pytest.raises(GraphError, match="between has no meaning for directions"):
        factor.between(down, down, [0, 0, 1])


def test_a_users_manifold_keeps_its_variables_on_it():
    graph = factor.Graph(batch=2)
    a, b = graph.add_variables(Positive(), 1), graph.add_variables(Positive(), [50.0])
    on_circle = graph.add_variables(Circle(2.0), 1)
    graph.add(factor.prior([a, a], [[[2.0], [8.0]], [[1e-3], [1e-5]]]))
    graph.add(factor.between(a, b, [3.0]))
    graph.add(factor.custom(lambda x: x - torch.tensor([-3, 4]), on_circle))
    result = graph.optimize()
    np.testing.assert_allclose(result[[a, b]][..., 0], [[4, 12], [1e-4, 3e-4]])
    np.testing.assert_allclose(result[on_circle][0], [[-1.2, 1.6]], atol=1e-4)
    with pytest.raises(GraphError, match="mixes points of Circle with points of Circle"):
        result[[on_circle, graph.add_variables(Circle(3.0), 1)]]


@dataclass(slots=True)
class SlottedCircle(Circle):
    radius: float


class CircleOfTensors(Circle):
    def __init__(self, radius):
        self.points = {"start": [torch.tensor([radius, 0.0])]}

    def identity(self):
        return self.points["start"][0]


@pytest.mark.parametrize("make", [SlottedCircle, CircleOfTensors])
def test_a_users_manifolds_are_one_type_if_their_attributes_are_equal(make):
    graph = factor.Graph()
    small, same, large = (graph.add_variables(make(radius), 1) for radius in (1.0, 1.0, 2.0))
    assert graph.guess()[[small, same]].tolist() == [[1, 0], [1, 0]]
    assert graph.guess()[large].tolist() == [[2, 0]]


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda g: g.add_variables(Positive, 1), "expected a manifold"),
        (lambda g: g.add_variables(SO3, random_poses(3)), "must be a 3-D Rotation, not a 3-D Pose"),
        (lambda g: g.add_variables(SO2, Rotation([0, 0, 1])), "a 2-D Rotation, not a 3-D Rotation"),
        (lambda g: g.add_variables(S2, [0, 0, 0]), "guess for direction 0 is not finite"),
        (lambda g: g.add_variables(Sim3, Similarity([0] * 3, [0] * 3, -1)), "is not finite"),
        (lambda g: Rotation([1, 2]), r"phi \(..., 1\) in 2-D"),
    ],
)
def test_a_mistake_is_named(add, message):
    with pytest.raises(GraphError, match=message):
        add(graph := factor.Graph())
        graph.cost()
