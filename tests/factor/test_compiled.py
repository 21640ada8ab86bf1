"""The compiled evaluator: against the torch one, on any number of threads, and never stale."""

import dataclasses
import functools
import gc
import os
import pickle
import sys
import types
import weakref

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor, use_backend
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.compiler import machine, programs
from torch_mlu_cross.factor.model import Factors, Model
from torch_mlu_cross.factor.model.factors import measurement_of
from torch_mlu_cross.factor.problem import recent
from torch_mlu_cross.factor.solver import hessians

from ..support import run_code
from .worlds import F64, World, problem_and_guess, random_information, random_poses


def normal(*shape):
    return torch.randn(*shape, dtype=F64)


class Circle(factor.Manifold):
    """Its `retract` picks the point on the right, so a step of zero may change what is stored."""

    size, tangent_size = 2, 1

    def identity(self):
        return torch.tensor([1.0, 0.0])

    def retract(self, x, step):
        angle = x[1].atan2(x[0]) + step
        return torch.cat([angle.cos(), angle.sin()]) * angle.cos().sign()

    def local(self, x, y):
        return ((x[0] * y[1] - x[1] * y[0]) / x.dot(y)).atan()[None]


def scene(graph):
    """Three variables of each type. Some rotations are zero, and some are past a half turn."""
    phi = normal(3, 3) * torch.tensor([[0], [1], [2.5]])
    return types.SimpleNamespace(
        x=graph.add_poses(Pose(phi, normal(3, 3))),
        flat=graph.add_poses(Pose(phi[:, :1], normal(3, 2))),
        r=graph.add_variables(factor.SO3, factor.Rotation(phi)),
        sim=graph.add_variables(factor.Sim3, factor.Similarity(phi, normal(3, 3), 1.5)),
        s=graph.add_variables(factor.S2, normal(3, 3)),
        own=graph.add_variables(Circle(), torch.tensor([[-0.6, 0.8], [1, 0], [0.8, 0.6]])),
        **{f"v{n}": graph.add_vectors(normal(3, n)) for n in (2, 3, 4, 6)},
    )


def imu(w):
    sigmas = {"accelerometer_sigma": 0.1, "gyroscope_sigma": 0.1}
    measured = factor.preintegrate(normal(2, 4, 3), normal(2, 4, 3), 0.1, **sigmas)
    return factor.imu(w.x[:2], w.v3[:2], w.x[1:], w.v3[1:], w.v6[0], measured)


GRID = factor.DistanceGrid(np.sin(np.arange(48.0)).reshape(6, 8), [-1.5, -2], 0.5)
ARM = factor.Arm([[0, 0, 1], [0, 0, 1]], [[0.6, 0, 0], [0.4, 0, 0]], radius=0.1)
FACTORS = {
    "pose prior": lambda w: factor.prior(w.x, random_poses(3, 3)),
    "direction prior": lambda w: factor.prior(w.s, normal(3, 3)),
    "own prior": lambda w: factor.prior(w.own, [0.6, 0.8]),
    "between": lambda w: factor.between(w.x[:2], w.x[1:], random_poses(3, 2)),
    "between in 2-D": lambda w: factor.between(w.flat[:2], w.flat[1:], random_poses(2, 2)),
    "between rotations": lambda w: factor.between(w.r[:2], w.r[1:], factor.Rotation(normal(2, 3))),
    "between similarities": lambda w: factor.between(
        w.sim[:2], w.sim[1:], factor.Similarity(normal(2, 3), normal(2, 3), 0.7)
    ),
    "between vectors": lambda w: factor.between(w.v2[0], w.v2[1:], normal(2, 2)),
    "landmark": lambda w: factor.landmark_position(w.x, w.v3, normal(3, 3), random_poses(3)),
    "bearing and range": lambda w: factor.bearing_range(w.x, w.v3, normal(3, 3), 2),
    "bearing and range in 2-D": lambda w: factor.bearing_range(w.flat, w.v2, normal(3), 2),
    "bearing": lambda w: factor.bearing_only(w.flat[0], w.flat[1:], normal(2)),
    "range": lambda w: factor.range_only(w.x[0], w.x, 1),
    "gps": lambda w: factor.gps(w.x, normal(3, 3), [0.1, 0.2, 0]),
    "imu": imu,
    "reprojection": lambda w: factor.reprojection(w.x, w.v3, [2, 0.01, 0.001], normal(3, 2)),
    "free intrinsics": lambda w: factor.reprojection(w.x, w.v3, w.v6, normal(3, 2)),
    "linear dynamics": lambda w: factor.linear_dynamics(
        w.v3[:2], w.v2[:2], w.v3[1:], normal(3, 3), normal(2, 3, 2)
    ),
    "dynamics": lambda w: factor.dynamics(
        lambda x, u: x.sin() * u[0], w.v3[:2], w.v2[:2], w.v3[1:]
    ),
    "smoothness": lambda w: factor.smoothness(w.v4[:2], w.v4[1:], 0.5),
    "collision": lambda w: factor.collision(w.v4[:2], w.v4[1:], GRID, 0.2, margin=0.5),
    "arm": lambda w: factor.collision(w.v4[:2], w.v4[1:], GRID, ARM, margin=0.5, samples=2),
    "joint limits": lambda w: factor.joint_limits(w.v4, [-0.5, -0.5], [0.5, 0.5], margin=0.2),
    "speed limit": lambda w: factor.speed_limit(w.v4, 0.5, margin=0.1),
    "rate limits": lambda w: factor.speed_limit(w.v4, [0.5, 0.3], margin=0.1, each=True),
    "reach": lambda w: factor.reach(w.v4, ARM, [0.3, 0.4]),
    "custom": lambda w: factor.custom(
        lambda a, p, z, k: (a - z).matrix()[k, :3][0] * a.phi.norm() + z.transform(p),
        *(w.x, w.v3),
        z=random_poses(3, 3),
        k=torch.tensor([[0], [2], [1]]),
    ),
}


def assert_evaluators_agree(problem, state, tolerance=1e-10):
    assert not any(problem.why_not_compiled())
    found, step = [], np.random.default_rng(0).standard_normal(problem.held.shape)
    for backend in (use_backend("aten"), torch.no_grad()):
        with backend:
            both = [problem.evaluate(state, jacobian) for jacobian in (True, False)]
            found.append([*both[0][1:], *both[1][1:3], problem.move(state, step)])
    assert np.abs(found[0][2]).max() > 0.01
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
    # A line search compares the two.
    assert np.array_equal(both[0].costs, both[1].costs)


@pytest.mark.parametrize("name", FACTORS)
def test_the_evaluators_agree_on_each_factor(name):
    graph = factor.Graph()
    added = graph.add(FACTORS[name](scene(graph)))
    if name != "imu":
        added.update(information=random_information(measurement_of(added).size, *added.shape))
    assert_evaluators_agree(*problem_and_guess(graph))


LOSSES = [factor.Huber, factor.Cauchy, factor.GemanMcClure, factor.Tukey]
LOSSES += [factor.DynamicCovarianceScaling, lambda scale: lambda s: scale * (s + 1).sqrt()]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_the_evaluators_agree_on_losses_weights_and_batches(loss, dtype):
    graph = factor.Graph(batch=2, dtype=dtype)
    v = graph.add_vectors(normal(2, 4, 2))
    graph.add(factor.range_only(v[0], v[1:], normal(2, 3)), sigmas=0.7, loss=loss(2))
    graph.constrain(factor.prior(v[0], [1, 2]))
    problem, state = problem_and_guess(graph)
    # A factor of zero weight gives zeros, whatever it holds.
    weights, distances = torch.rand(2, 3, dtype=dtype), problem.batches[0].data[0].clone()
    weights[1, 0], distances[1, 0] = 0, torch.nan
    first = dataclasses.replace(problem.batches[0], weights=weights, data=(distances,))
    problem = dataclasses.replace(problem, batches=[first, problem.batches[1]])
    tolerance = 1e-10 if dtype == F64 else 1e-4
    assert_evaluators_agree(problem, state, tolerance)
    ours = hessians.of_batch(first, state, None)
    with use_backend("aten"):
        theirs = hessians.of_batch(first, state, None)
    torch.testing.assert_close(ours, theirs.double(), rtol=tolerance, atol=tolerance)


def test_the_evaluators_agree_on_gradients():
    leaves = [x.requires_grad_() for x in (normal(3, 2), normal(2), normal(2, 2), normal(2))]
    targets, gain, root, anchor = leaves
    found = []
    for backend in (use_backend("aten"), torch.enable_grad()):
        graph = factor.Graph()
        v, held = graph.add_vectors(torch.ones(3, 2, dtype=F64)), graph.add_vectors(anchor)
        graph.fix(held)
        graph.add(factor.prior(v, targets), information=root @ root.T + torch.eye(2))
        bent = factor.custom(lambda a, b: 0.2 * (a * gain.tanh()).sin() - b, v, held)
        graph.add(bent, loss=lambda s: (s * gain[0].exp()).log1p())
        graph.constrain(factor.custom(lambda a: a.square().sum() - 2 - gain[1].sin(), v[0]))
        with backend:
            solved = graph.optimize()[v]
            found.append(torch.autograd.grad(solved.sin().sum(), leaves))
    assert all(x.abs().max() > 1e-4 for x in found[0]) and not graph.uncompiled()
    torch.testing.assert_close(*found)


def test_any_number_of_threads_gives_the_same_bits():
    graph = factor.Graph(batch=3)
    x = graph.add_poses(random_poses(2, 3, 3001))
    graph.add(factor.between(x[:-1], x[1:], random_poses(2, 3, 3000)), sigmas=0.1)
    problem, state = problem_and_guess(graph)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            moved = problem.move(state, np.full(problem.held.shape, 0.1))
            found.append([moved, *problem.evaluate(moved, jacobian=True)[1:]])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
    assert_evaluators_agree(problem, state)


def graph_of(function):
    graph = factor.Graph()
    v = graph.add_vectors([0.0])
    return graph, v, graph.add(factor.custom(function, v))


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], programs.trace
    monkeypatch.setattr(programs, "trace", lambda *a: found.append(a[0]) or trace(*a))
    return found


# What defines `f`, whose root is 1; what changes that to 2; and whether `f` is then traced again.
CHANGES = {
    "global": ("k = 1\nf = lambda x: x - k", "k = 2", True),
    "closure": (
        "def make(k): return lambda x: x - k\nf = make(1.0)",
        "f.__closure__[0].cell_contents = 2.0",
        True,
    ),
    "default": ("def f(x, k=1): return x - k", "f.__defaults__ = (2,)", True),
    "code": ("f = lambda x: x - 1", "f.__code__ = (lambda x: x - 2).__code__", True),
    "helper": ("g = lambda: 1\nf = lambda x: x - g()", "g = lambda: 2", True),
    "helper's global": ("k = 1\ng = lambda: k\nf = lambda x: x - g()", "k = 2", True),
    "built-in": (
        "__builtins__ = {**__builtins__, 'k': 1}\nf = lambda x: x - max(k, float(len([])))",
        "__builtins__['k'] = 2",
        True,
    ),
    "flag": ("far = False\nf = lambda x: x - 2 if far else x - 1", "far = True", True),
    "list": ("k = [[1]]\nf = lambda x: x - k[0][0]", "k[0][0] = 2", True),
    "dict": ("k = {'a': 1}\nf = lambda x: x - k['a']", "k['a'] = 2", True),
    "attribute": ("c = C()\nc.k = 1\nf = lambda x: x - c.k", "c.k = 2", True),
    "new attribute": ("c = C()\nC.k = 1\nf = lambda x: x - c.k", "c.k = 2", True),
    "class attribute": ("c = C()\nC.k = 1\nf = lambda x: x - c.k", "C.k = 2", True),
    "unnamed attribute": (
        "c = C()\nc.k = 1\nf = lambda x: x - getattr(c, 'K'.lower())",
        "c.k = 2",
        True,
    ),
    "property": (
        "C.p = property(lambda s: s.k)\nc = C()\nc.k = 1\nf = lambda x: x - c.p",
        "c.k = 2",
        True,
    ),
    "method": ("C.m = lambda s, x: x - s.k\nc = C()\nc.k = 1\nf = c.m", "c.k = 2", True),
    "callable": (
        "C.__call__ = lambda s, x: x - 1\nf = C()",
        "C.__call__ = lambda s, x: x - 2",
        True,
    ),
    "slot": ("class S: __slots__ = 'k',\nc = S()\nc.k = 1\nf = lambda x: x - c.k", "c.k = 2", True),
    "module": ("m = types.ModuleType('m')\nm.k = 1\nf = lambda x: x - m.k", "m.k = 2", True),
    "import": (
        "import own as m\nm.k = 1\ndef f(x):\n from own import k\n return x - k",
        "m.k = 2",
        True,
    ),
    "partial": ("f = functools.partial(lambda x, k: x - k, k=1)", "f.keywords['k'] = 2", True),
    "array": ("k = np.ones(1)\nf = lambda x: x - torch.from_numpy(k)", "k[0] = 2", True),
    "tensor": ("f = lambda x: x - t", "t += 1", False),
    "tensor through NumPy": ("f = lambda x: x - t", "t.numpy()[0] = 2", False),
    "tensor's storage": ("f = lambda x: x - t", "t.data = 2 * t", False),
    "other tensor": ("f = lambda x: x - t", "t = t + 1", False),
    "tensor's shape": ("f = lambda x: x - t.sum()", "t = t.repeat(2)", True),
    "tensor's dtype": ("f = lambda x: x - t", "t = 2 * t.float()", True),
    "count under a mask": ("t = torch.eye(2)\nf = lambda x: x - len(t[t < 1]) / 2", "t *= 0", True),
    "tensors that part": ("u = t\nf = lambda x: x - t * u", "u = 2 * t", True),
    "computed from a tensor": ("f = lambda x: x - t.lgamma().exp()", "t += 2", False),
    "table": ("t = t.repeat(9000)\nf = lambda x: x - t[x.long().clamp(7, 7)]", "t[7] = 2", False),
    "pose": ("p = Pose(0, [1, 0])\nf = lambda x: x - p.t[0]", "p.t[0] = 2", False),
    "parameter": (
        "n = torch.nn.PReLU(init=1, dtype=t.dtype)\nf = lambda x: x + n(-t)",
        "n.weight.data += 1",
        False,
    ),
    "operator": (
        "e = torch.eye(3).double()\nf = lambda x: x - torch.ops.mlu.cross(t * e[0], e[1], 0)[2]",
        "t += 1",
        False,
    ),
    "item": ("f = lambda x: x - t.item()", "t += 1", True),
    "branch on a tensor": ("f = lambda x: x - 2 if t > 1 else x - 1", "t += 1", True),
    "irrelevant attribute": (
        "c = C()\nc.t = t\nf = lambda x: x - c.t",
        "c.log = [open]; t += 1",
        False,
    ),
}
# Nothing shows whether these have changed, so they are traced for every solve.
HIDDEN = {
    "environment": (
        "os.environ['K'] = '1'\nf = lambda x: x - int(os.getenv('K'))",
        "os.environ['K'] = '2'",
    ),
    "file": (
        "path.write_text('1')\nf = lambda x: x - int(path.read_text())",
        "path.write_text('2')",
    ),
    "metaclass": (
        "class M(type): k = 1\nclass D(metaclass=M): pass\nf = lambda x: x - D.k",
        "M.k = 2",
    ),
    "tolist": ("f = lambda x: x - t.tolist()[0]", "t += 1"),
    "tensor from a list": ("f = lambda x: x - torch.tensor([t[0]])", "t += 1"),
    "data": ("f = lambda x: x - t.data", "t.data = 2 * t"),
    "cached helper": (
        "k = 1\ng = functools.cache(lambda: k)\nf = lambda x: x - g()",
        "k = 2; g.cache_clear()",
    ),
}


@pytest.mark.parametrize("name", [*CHANGES, *HIDDEN])
def test_a_change_between_two_solves_gives_the_new_answer(name, traces, tmp_path, monkeypatch):
    monkeypatch.setenv("K", "")
    monkeypatch.setitem(sys.modules, "own", types.ModuleType("own"))
    definition, change, *retraced = {**CHANGES, **HIDDEN}[name]
    names = {m.__name__: m for m in (torch, os, types, functools)} | {"np": np, "Pose": Pose}
    names |= {"__name__": "user", "t": torch.ones(1, dtype=F64), "path": tmp_path / "k"}
    exec(f"class C: pass\n{definition}", names)
    graph, v, _ = graph_of(names["f"])
    assert graph.optimize()[v].item() == pytest.approx(1) and not graph.uncompiled()
    if retraced:
        traces.clear()
        assert graph.optimize()[v].item() == pytest.approx(1) and not traces
    exec(change, names)
    assert graph.optimize()[v].item() == pytest.approx(2)
    assert not traces or retraced != [False]


def test_a_changed_loss_manifold_or_model_is_noticed_too():
    class Line(factor.Manifold):
        size = tangent_size = 1
        identity = staticmethod(lambda: torch.zeros(1))
        retract = staticmethod(lambda x, step: x + k * step)
        local = staticmethod(lambda x, y: (y - x) / k)

    k = 1

    graph = factor.Graph()
    graph.add(factor.prior(graph.add_variables(Line(), [0.0]), [6]), loss=lambda s: k * s)
    graph.add(Factors(Model("scaled", lambda x: k * x), [graph.add_vectors([1.0])], 1, {}))
    for k in (2, 3):
        np.testing.assert_allclose(graph.linearize().jacobian.VAL, [k**0.5, k])
        np.testing.assert_allclose(graph.linearize().residual, [-6 / k**0.5, k])


def test_a_changed_number_needs_no_new_machine_code():
    for gain in (1.5, 2.5):
        misses = machine.compiled.cache_info().misses
        graph, v, _ = graph_of(lambda x, gain=gain: gain * x - 7)
        assert graph.optimize()[v].item() == pytest.approx(7 / gain)
    assert machine.compiled.cache_info().misses == misses


def test_code_that_is_no_longer_kept_is_freed_and_made_again(monkeypatch):
    made = []
    monkeypatch.setattr(programs, "_MOST_KEPT", 1)
    monkeypatch.setattr(recent, "_LARGEST", 0)
    for name in ("_by_captures", "_by_expressions"):
        monkeypatch.setattr(programs, name, type(getattr(programs, name))())
    monkeypatch.setattr(machine, "compiled", lambda *a: made.append(machine.Code(*a)) or made[-1])
    for _ in range(2):
        graph, v, _ = graph_of(lambda x: x.sinh() - 0.75)
        assert graph.optimize()[v].item() == pytest.approx(np.log(2))
        first = weakref.ref(made[0])
        del graph
        made.clear(), gc.collect()
        assert first() is None


def test_a_long_function_is_compiled_without_optimising_and_gives_the_same():
    network = torch.nn.Sequential(
        *(torch.nn.Linear(3, 24), torch.nn.Tanh(), torch.nn.Linear(24, 24), torch.nn.Tanh()),
        torch.nn.Linear(24, 3),
    ).double()
    graph = factor.Graph()
    graph.add(factor.custom(network, graph.add_vectors(normal(2, 3))))
    with torch.no_grad():
        assert_evaluators_agree(*problem_and_guess(graph))


def test_what_is_left_to_torch_is_named_and_solved_beside_the_rest():
    network = torch.nn.Sequential(torch.nn.Linear(1, 3000), torch.nn.Linear(3000, 1)).double()
    graph, v, large = graph_of(lambda x: network(x) - network(torch.ones_like(x)))
    odd = graph.add(
        factor.custom(lambda x: (x + 3).digamma() - torch.tensor(4.0, dtype=F64).digamma(), v)
    )
    plain = graph.add(factor.prior(v, [1]))
    reasons = graph.uncompiled()
    assert list(reasons) == [large, odd]
    assert "better left to torch" in reasons[large] and "aten.digamma" in reasons[odd]
    assert graph.optimize()[v].item() == pytest.approx(1)
    with use_backend("aten"):
        assert graph.uncompiled()[plain] == "the back end 'aten' was chosen by name"


def test_an_index_out_of_range_raises_as_in_torch():
    table = torch.ones(3, dtype=F64)
    graph, v, _ = graph_of(lambda x: x * table[x.long()])
    graph.linearize()
    with pytest.raises(IndexError, match="out of bounds"):
        graph.linearize(graph.guess().replace(v, [3.5]))


def test_integers_too_large_for_a_float_keep_their_digits():
    graph = factor.Graph()
    v, stamps = graph.add_vectors([0.0]), torch.tensor([2**60, 2**60 + 3])
    graph.add(factor.custom(lambda x, at: x - (at[1] - at[0]), v, at=stamps))
    assert graph.optimize()[v].item() == pytest.approx(3)


def test_a_captured_tensor_may_be_overwritten_before_the_backward_pass():
    gain = torch.tensor([2.0], dtype=F64, requires_grad=True)
    graph, v, _ = graph_of(lambda x: gain * x - 1)
    solved = graph.optimize()[v]
    gain.data += 5
    solved.backward()
    assert gain.grad.item() == pytest.approx(-1 / 4)


def test_a_table_that_is_looked_up_gets_its_gradient():
    table = torch.tensor([0.7, 0.2, 0.4], dtype=F64, requires_grad=True)
    graph, v, _ = graph_of(lambda x: 2 * x - table[x.long() + 1])
    graph.optimize()[v].backward()
    assert table.grad.tolist() == pytest.approx([0, 0.5, 0]) and not graph.uncompiled()


def test_a_result_pickles_without_its_code_and_still_has_covariances():
    graph = World(2).graph()
    result = graph.optimize()
    again, same = pickle.loads(pickle.dumps((graph, result)))
    torch.testing.assert_close(same.covariance(again.poses), result.covariance(graph.poses))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its own vmap loads dynamo")
def test_a_custom_solve_loads_no_dynamo():
    run_code("""
        import sys
        from torch_mlu_cross import factor
        graph = factor.Graph()
        graph.add(factor.custom(lambda x: x.sin() - 0.5, graph.add_vectors([0.0])))
        assert "llvmlite" not in sys.modules
        assert graph.linearize().jacobian.VAL == 1 and "torch._dynamo" not in sys.modules
    """)
