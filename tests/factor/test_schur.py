"""The solvers that eliminate a scene's points, and the choice among them."""

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose, UnderconstrainedError
from torch_mlu_cross.factor.graph import contents_of
from torch_mlu_cross.factor.solver import gauge, linear, schur, selection
from torch_mlu_cross.factor.solver.options import Options
from torch_mlu_cross.factor.sparse import conjugate_gradients, threads
from torch_mlu_cross.factor.sparse import schur as passes

from ..support import run_code
from .scenes import Scene, intrinsics_of, pixels_of
from .test_cameras import ASIDE
from .worlds import F64, assert_same_poses, random_poses

BOTH = pytest.mark.parametrize("name", ["schur", "iterative-schur"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def medley():
    """Rows of odd heights, a lens that is wider than a vector, and all that can join a point."""
    scene, graph = Scene(points=40), factor.Graph()
    x = graph.add_poses(scene.cameras + random_poses(3, 6, turn=0.01, reach=0.01))
    points = graph.add_vectors(scene.points + 0.01 * torch.randn_like(scene.points))
    wide = intrinsics_of("THIN_PRISM_FISHEYE")
    lens, sensor = graph.add_vectors(wide), graph.add_poses(ASIDE, name="sensor")
    for model, own, offset, mount in (
        ("THIN_PRISM_FISHEYE", lens, ASIDE, sensor),
        ("STEREO", intrinsics_of("STEREO"), Pose.identity(3), None),
    ):
        local = (scene.cameras + offset)[scene.seer].inverse().transform(scene.points[scene.seen])
        pixels = pixels_of(model, local, intrinsics_of(model))
        views = x[scene.seer], points[scene.seen], own, pixels + torch.randn_like(pixels)
        graph.add(factor.reprojection(*views, model=model, sensor=mount))
    graph.add(factor.prior(lens, wide), sigmas=0.1)
    graph.add(factor.between(x[:-1], x[1:], scene.cameras[1:] - scene.cameras[:-1]), sigmas=0.1)
    graph.add(factor.prior(points[:3], scene.points[:3]), sigmas=0.1)
    graph.add(factor.range_only(points[5], points[6], scene.points[5].dist(scene.points[6])))
    graph.fix(points[7]), graph.fix(points[8], entries=[1]), graph.fix(lens, entries=[2, 3])
    graph.fix(x[2])
    return graph


def linearized(graph):
    contents = contents_of(graph)
    form = contents.working_format(None)
    state = contents.start(None, form)
    problem, _ = gauge.fix(contents.problem(form), state)
    return problem, problem.evaluate(state, jacobian=True)


@pytest.mark.parametrize("damping", [0.0, 0.1])
@pytest.mark.parametrize("make", [medley, lambda: Scene().graph()])
@pytest.mark.parametrize(
    ("method", "error"), [(schur.DenseSchur, 1e-8), (schur.IterativeSchur, 3e-2)]
)
def test_a_solve_is_that_of_the_dense_normal_equations(method, error, make, damping):
    problem, here = linearized(make())
    free = ~problem.still[0]
    jacobian = np.stack([problem.times(here, x[None])[0] for x in np.eye(len(free))[free]], 1)
    matrix = jacobian.T @ jacobian
    matrix += damping * np.diag(matrix.diagonal())
    gradient = jacobian.T @ here.residuals[0]
    with np.errstate(all="ignore"):
        solver = method(problem, here, damping)
        step = solver.step(here)
        again = solver.solve(-step.gradient)
    exact = -np.linalg.solve(matrix, gradient)
    np.testing.assert_allclose(step.gradient[0, free], gradient, atol=1e-6)
    for change in (step.change[0], again[0]):
        off = change[free] - exact
        assert off @ matrix @ off < error**2 * (exact @ matrix @ exact) and not change[~free].any()
    linear_cost = np.square(here.residuals[0] + jacobian @ step.change[0, free]).sum() / 2
    assert step.predicted.sum() == pytest.approx(here.cost[0] - linear_cost, rel=1e-6)


@BOTH
def test_the_minimum_and_its_covariance_are_cholesky_s(name):
    graph = medley()
    result, usual = graph.optimize(elimination=name), graph.optimize(elimination="cholesky")
    assert result.converged and result.cost == pytest.approx(usual.cost, rel=1e-8)
    poses = graph.variables("pose")
    torch.testing.assert_close(
        result.covariance(poses), usual.covariance(poses), rtol=1e-3, atol=1e-9
    )


@BOTH
def test_each_graph_of_a_batch_and_each_part_is_solved_by_itself(name):
    scene, graph = Scene(points=30), factor.Graph(batch=2)
    pixels = scene.pixels + torch.randn(2, 1, 1) * torch.randn(2, *scene.pixels.shape, dtype=F64)
    for shift in (0, 0.5):
        x, points = graph.add_poses(scene.cameras), graph.add_vectors(scene.points)
        graph.add(
            factor.reprojection(
                x[scene.seer], points[scene.seen], scene.intrinsics[0], pixels + shift
            )
        )
    result, usual = graph.optimize(elimination=name), graph.optimize(elimination="cholesky")
    assert result.converged.all()
    torch.testing.assert_close(result.cost, usual.cost, rtol=1e-8, atol=0)


@BOTH
def test_a_graph_with_no_points_or_with_nothing_else(name):
    scene, graph = Scene(noise=0), factor.Graph()
    x = graph.add_poses(scene.cameras + random_poses(3, 6, turn=0.01, reach=0.01))
    points = graph.add_vectors(scene.points)
    graph.add(
        factor.reprojection(x[scene.seer], points[scene.seen], [500, -0.1, 0.02], scene.pixels)
    )
    graph.fix(points)
    result = graph.optimize(elimination=name, initialize=False)
    assert_same_poses(result[x], scene.cameras)
    graph.free(points), graph.fix(x, result)
    start = result.replace(points, scene.points + 0.1)
    torch.testing.assert_close(graph.optimize(start, elimination=name)[points], scene.points)


@BOTH
@pytest.mark.parametrize("joined", [False, True])
def test_a_point_with_one_ray_is_noted_and_stays_finite(name, joined):
    scene = Scene()
    graph = scene.graph(free=False)
    lone = graph.add_vectors([0.1, 0.1, 0.1], name="lone")
    graph.add(factor.reprojection(graph.poses[0], lone, scene.intrinsics[0], [3.0, 4.0]))
    if joined:
        graph.add(factor.range_only(*graph.landmarks[:2], scene.points[0].dist(scene.points[1])))
    problem, here = linearized(graph)
    with np.errstate(all="ignore"):
        added = selection.method_for(problem, Options(elimination=name))(problem, here).added
    np.testing.assert_allclose(added, linear.Cholesky(problem, here).added)
    result = graph.optimize(elimination=name)
    assert result.converged and result[lone].norm() < 10
    assert "seen too weakly to have a depth: lone 0" in result.notes


@BOTH
def test_two_scenes_that_share_one_point_are_undetermined(name):
    scene, graph = Scene(points=30), factor.Graph()
    first = graph.add_vectors(scene.points)
    second = factor.Variables.join([first[0], *graph.add_vectors(scene.points[1:])])
    for points in (first, second):
        x = graph.add_poses(scene.cameras)
        graph.add(
            factor.reprojection(x[scene.seer], points[scene.seen], [500, -0.1, 0.02], scene.pixels)
        )
    with pytest.raises(UnderconstrainedError, match="do not determine"):
        graph.optimize(elimination=name)


@BOTH
def test_the_bits_are_the_same_on_any_number_of_threads(name, monkeypatch):
    monkeypatch.setattr(threads, "WORK_FOR_A_THREAD", 1000)
    monkeypatch.setattr(passes, "_ENTRY_WORK", 1)
    monkeypatch.setattr(passes, "_WORK_OF_A_CALL", 200_000)
    graph, before, found = Scene().graph(), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            found.append(graph.optimize(elimination=name))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(x[graph.landmarks], found[0][graph.landmarks]) for x in found)
    assert found[0].cost == pytest.approx(graph.optimize().cost, rel=1e-8)


def test_conjugate_gradients_learn_from_the_earlier_steps(monkeypatch):
    graph, products, times = Scene(cameras=12, points=600).graph(), [], passes.Complement.times

    def counted(self, x):
        products[-1] += 1
        return times(self, x)

    monkeypatch.setattr(passes.Complement, "times", counted)
    for share in (0, 0.5):
        monkeypatch.setattr(schur, "_RECYCLED", share)
        products.append(0)
        result = graph.optimize(elimination="iterative-schur")
        assert result.converged and result.cost == pytest.approx(graph.optimize().cost, rel=1e-9)
    assert products[1] < 0.6 * products[0]


def ring(cameras, points, arc):
    """Only the structure counts: each point is seen by three cameras among `arc` neighbours."""
    graph, random = factor.Graph(), np.random.default_rng(0)
    x, cloud = graph.add_poses(cameras, dim=3), graph.add_vectors(points, dim=3)
    seer = (
        random.integers(cameras, size=(points, 1)) + random.integers(arc, size=(points, 3))
    ).ravel()
    seen = np.arange(points).repeat(3)
    graph.add(factor.reprojection(x[seer % cameras], cloud[seen], [500, 0, 0], [0, 0]))
    contents = contents_of(graph)
    return contents.problem(contents.working_format(None))


@pytest.mark.parametrize(
    ("cameras", "points", "arc", "method"),
    [
        (10, 100, 10, linear.Cholesky),
        (20, 5000, 20, schur.DenseSchur),
        (1000, 10_000, 6, linear.Cholesky),
        (1000, 10_000, 1000, schur.IterativeSchur),
    ],
)
def test_the_solver_that_is_chosen(cameras, points, arc, method):
    problem = ring(cameras, points, arc)
    assert issubclass(selection.method_for(problem, Options()), method)
    assert selection.method_for(problem, Options(elimination="qr")) is linear.QR


def test_a_factor_that_would_not_fit_is_never_tried(monkeypatch):
    monkeypatch.setattr(selection, "_MOST_ENTRIES", 1000)
    assert selection.method_for(ring(1000, 10_000, 6), Options()) is schur.IterativeSchur


def test_a_factorisation_takes_over_from_conjugate_gradients_that_stall(monkeypatch):
    monkeypatch.setattr(selection, "_LEAST_ROWS", 0)
    monkeypatch.setattr(selection, "_USUAL_PRODUCTS", 0)
    monkeypatch.setattr(schur, "_MOST_PRODUCTS", 2)
    graph = Scene().graph()
    assert issubclass(selection.method_for(linearized(graph)[0], Options()), schur.IterativeSchur)
    result, usual = graph.optimize(), graph.optimize(elimination="cholesky")
    assert result.converged and result.history == pytest.approx(usual.history)
    assert not graph.optimize(elimination="iterative-schur", max_iterations=30).converged


def test_the_sparse_factorisation_takes_over_from_a_dense_one_that_is_short_of_digits(monkeypatch):
    monkeypatch.setattr(selection, "_LEAST_ROWS", 0)
    graph = Scene().graph(free=False)
    assert selection.method_for(linearized(graph)[0], Options()) is schur.DenseSchur
    offset = graph.guess()[graph.poses[2]] - graph.guess()[graph.poses[1]]
    graph.add(factor.between(graph.poses[1], graph.poses[2], offset), sigmas=1e-11)
    result = graph.optimize()
    assert result.converged and any("QR" in note for note in result.notes)


def test_what_they_cannot_take_is_refused(monkeypatch):
    graph = Scene().graph()
    monkeypatch.setattr(schur, "_WIDEST", 10)
    with pytest.raises(GraphError, match=r"up to 10 unknowns .* has 54; use 'iterative-schur'"):
        graph.optimize(elimination="schur")
    graph.constrain(factor.prior(graph.landmarks[0], [0, 0, 0]))
    with pytest.raises(GraphError, match="cannot take hard constraints"):
        graph.optimize(elimination="iterative-schur")


def test_the_preconditioner_inverts_each_block():
    random, sizes = np.random.default_rng(0), [2, 5, 1, 5]
    blocks = [(x := random.standard_normal((n, n))) @ x.T for n in sizes]
    stored, added = np.concatenate([np.triu(x).ravel() for x in blocks]), random.random(13)
    inverse, pivots = conjugate_gradients.block_inverse(np.cumsum([0, *sizes]), stored, added)
    whole = torch.block_diag(*map(torch.from_numpy, blocks)).numpy() + np.diag(added)
    np.testing.assert_allclose(inverse @ whole, np.eye(13), atol=1e-10)
    np.testing.assert_allclose(pivots, np.linalg.cholesky(whole).diagonal() ** 2)


@pytest.mark.slow
def test_the_passes_on_a_processor_without_wide_vectors_or_masks(tmp_path):
    code = """
        from tests.factor import test_schur as tests
        assert tests.passes.LANES == 4
        for method, error in ((tests.schur.DenseSchur, 1e-8), (tests.schur.IterativeSchur, 3e-2)):
            tests.test_a_solve_is_that_of_the_dense_normal_equations(method, error, tests.medley, 0.1)
    """
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    run_code(code, env={**target, "NUMBA_CACHE_DIR": str(tmp_path)})
