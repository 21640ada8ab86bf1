"""Dimensions that are paired, filtered, drawn or nested, and reductions over what is left."""

import collections
import dataclasses
import os
import pickle
import random
import types

import cloudpickle
import numpy as np
import pytest
import scipy.stats
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim, SweepError

pandas = pytest.importorskip("pandas")


@orch.define
def echo(x):
    return x


@orch.define
def combine(a, b):
    return 2 * a - b


@orch.define
def mix(inputs):
    return {"sum": inputs["a"] + inputs["rest"][0], "other": None}


def spread(values):
    """Both the values and their number count."""
    return float(values.sum() + values.max() * values.numel())


def values(node, **options):
    result = orch.Runtime(None, **options).run(node)
    return result._cells.ravel()[result._positions()].tolist()


class RandomSweep:
    """A random pipeline, and the same in pandas: inner joins, queries and groups."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.labels = {name: rng.sample(range(9), rng.randint(2, 4)) for name in "pqr"}
        self.paired = {n: {x: rng.randrange(3) for x in own} for n, own in self.labels.items()}
        pool = [self.source(name) for name in rng.choices("pqr", k=5)]
        while len(pool) > 1:
            joined = self.joined(pool.pop(rng.randrange(len(pool))), pool.pop())
            pool.append(joined if joined[0] is None else self.changed(*joined))
            if pool[-1][0] is None:
                break
        self.node, self.frame = pool[-1]

    def source(self, name):
        order = self.rng.sample(self.labels[name], len(self.labels[name]))
        dim, frame = Dim(name, order), pandas.DataFrame({name: order})
        if self.rng.random() < 0.5:
            return echo(dim), frame.assign(value=order)
        own = [self.paired[name][label] for label in order]
        return echo(Dim(name * 2, own, along=dim)), frame.assign(**{name * 2: own, "value": own})

    def joined(self, first, second):
        (a, x), (b, y) = first, second
        shared = [name for name in x if name in y and name != "value"]
        frame = x.merge(y, on=shared) if shared else x.merge(y, how="cross")
        left, right = frame.pop("value_x"), frame.pop("value_y")
        if frame.columns.size and frame.empty:
            with pytest.raises(SweepError, match="no cell is left"):
                combine(a, b)
            return None, None
        if self.rng.random() < 0.3:
            return mix({"a": a, "rest": [b]})["sum"], frame.assign(value=left + right)
        return combine(a, b), frame.assign(value=2 * left - right)

    def changed(self, node, frame):
        rng, names = self.rng, [name for name in frame if name != "value"]
        if names and rng.random() < 0.7:
            a, b = rng.choices(names, k=2)
            condition = f"({a} + 2 * {b}) % 4 != {rng.randrange(4)}"
            if len(kept := frame.query(condition)):
                called = eval(f"lambda {', '.join({a, b})}: {condition}")
                node, frame = node.where(rng.choice([condition, called])), kept
        if node.dims and rng.random() < 0.4:
            gone = rng.sample(node.dims, rng.randint(1, min(2, len(node.dims))))
            left = [name for name in names if name[0] not in gone]
            node = orch.define(reduce=gone)(spread)(node)
            groups = frame.assign(every=0).groupby(["every", *left]).value
            frame = (
                (groups.sum() + groups.max() * groups.size()).reset_index().drop(columns="every")
            )
        return node, frame


@pytest.mark.parametrize(
    "seed", [*range(40), pytest.param(range(40, 2000), marks=pytest.mark.slow)]
)
def test_paired_and_filtered_sweeps_are_pandas_joins_and_both_scripts_redo_them(seed):
    for sweep in map(RandomSweep, [seed] if isinstance(seed, int) else seed):
        if sweep.node is None:
            continue
        found = orch.Runtime(None).run(sweep.node).to_pandas()
        flat = found.reset_index(drop=not sweep.node.dims)
        assert set(flat) == set(sweep.frame)
        assert sorted(flat[list(sweep.frame)].values.tolist()) == sorted(
            sweep.frame.values.tolist()
        )
        for script in (sweep.node.script, sweep.node.debug_script()):
            with orch.Runtime(None):
                exec(script, names := {})
            pandas.testing.assert_frame_equal(names["result"].to_pandas(), found)


def test_cells_that_do_not_exist_never_run_even_upstream():
    a, b = Dim("a", [0, 1, 2]), Dim("b", [0, 1, 2])
    ratio = orch.define(lambda a, b: 1 / (b - a))(a, b)
    result = echo(ratio).where("a < b").run()
    assert result.computed == 6
    np.testing.assert_equal(result.tensor[1].numpy(), [np.nan, np.nan, 1])
    with pytest.raises(SweepError, match="no cell is left at a=1, b=0"):
        result.sel(a=1, b=0)


def test_a_reduction_gets_each_argument_at_the_same_cells():
    seed, k = Dim("seed", [1, 2, 3]), Dim("k", [1, 2])
    node = combine(seed, k).where(lambda seed, k: seed != k)
    pairs = orch.define(reduce="seed")(lambda x, seed: (x.tolist(), seed.tolist()))
    assert values(pairs(node, seed)) == [([3, 5], [2, 3]), ([0, 4], [1, 3])]


def test_a_call_has_the_cells_that_all_its_inputs_have():
    first, second = echo(Dim("a", [0, 1, 2, 3])), echo(Dim("a", [3, 2, 1, 0]))
    assert values(combine(first.where("a > 0"), second.where("a < 3"))) == [1, 2]


@pytest.mark.parametrize(("condition", "shape"), [("a > 0", (2, 3)), ("a > b", (3, 1))])
def test_a_reduction_of_two_dimensions_gets_a_rectangle_if_one_is_left(condition, shape):
    node = combine(Dim("a", range(3)), Dim("b", range(3))).where(condition)
    assert values(orch.define(reduce=["a", "b"])(lambda x: tuple(x.shape))(node)) == [shape]


def test_more_trials_keep_the_earlier_points():
    def sweep(count):
        trial = Dim("trial", range(count))
        lr = Dim.random("lr", low=1e-4, high=1, log=True, along=trial)
        return combine(lr, Dim.random("width", [8, 16, 32], along=trial))

    first, more = sweep(5).run(), sweep(8).run()
    assert (more.hits, more.computed) == (5, 3) and torch.equal(more.tensor[:5], first.tensor)


def test_draws_follow_their_distributions_and_never_change():
    trial = Dim("trial", range(2000))
    a, b = (Dim.random(x, low=1e-3, high=10, log=True, along=trial).coords for x in "ab")
    assert scipy.stats.kstest(np.log10(a), "uniform", (-3, 4)).pvalue > 0.01
    assert abs(scipy.stats.spearmanr(a, b)[0]) < 0.1
    assert a != Dim.random("a", low=1e-3, high=10, log=True, along=trial, seed=1).coords
    counts = collections.Counter(Dim.random("n", range(1, 4), log=True, along=trial).coords)
    shares = np.diff(np.log([1, 2, 3, 4])) / np.log(4)
    assert scipy.stats.chisquare([counts[n] for n in (1, 2, 3)], 2000 * shares).pvalue > 0.01
    # Users' cached cells depend on these.
    assert Dim.random("x", range(1000), along=trial).coords[:4] == [271, 158, 517, 518]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int


@dataclasses.dataclass
class Derived:
    width: int
    twice: list = dataclasses.field(init=False)

    def __post_init__(self):
        self.twice = [self.width, self.width]


Pair = collections.namedtuple("Pair", "width depth")


@pytest.mark.parametrize(
    "around",
    [
        lambda x: {"model": [1, (x, "a")]},
        Frozen,
        Derived,
        lambda x: Pair(x, 2),
        lambda x: types.SimpleNamespace(inner=Frozen(x)),
        lambda x: collections.OrderedDict(width=x),
        lambda x: slice(x),
    ],
)
def test_a_dimension_anywhere_in_an_argument_sweeps_that_field(around):
    node = echo(around(Dim("width", [1, 2])))
    assert values(node) == values(pickle.loads(cloudpickle.dumps(node))) == [around(1), around(2)]
    assert values(echo(around(combine(Dim("a", [1, 2]), 0)))) == [around(2), around(4)]
    assert node.node(width=2).key == echo(around(2)).node().key
    for script in (node.script, node.debug_script()):
        exec(script, names := {})
        assert names["result"].sel(width=2) == around(2)


def test_a_dimension_in_a_default_sweeps_too():
    default = Frozen(Dim("width", [1, 2]))
    double = orch.define(lambda settings=default: 2 * settings.width)
    assert values(double()) == [2, 4] and values(double(Frozen(4))) == [8]


@pytest.mark.parametrize("executor", ["serial", "threads"])
def test_a_reduction_goes_on_without_failed_cells_and_is_then_not_cached(executor, tmp_path):
    @orch.define
    def train(k, seed, flag):
        if (k == 2 or (k, seed) == (1, 1)) and not os.path.exists(flag):
            raise ArithmeticError("diverged")
        return {"loss": 10.0 * k + seed}

    def listed(losses, seed):
        return losses.tolist(), seed.tolist()

    seed, flag = Dim("seed", range(3)), tmp_path / "mended"
    losses = echo(train(Dim("k", range(3)), seed, str(flag))["loss"])
    strict = orch.define(reduce="seed")(listed)(losses, seed)
    lenient = echo(orch.define(reduce="seed", skip_failed=True)(listed)(losses, seed))
    runtime = orch.Runtime("cache", executor, keep_going=True)
    for _ in range(2):
        whole, partial = runtime.run([strict, lenient])
        assert partial.sel(k=1) == ([10, 12], [0, 2]) and len(partial.failures) == 4
        assert partial.sel(k=0) == whole.sel(k=0) == ([0, 1, 2], [0, 1, 2])
        for result, k in ((whole, 1), (partial, 2)):
            with pytest.raises(orch.CellError, match="diverged"):
                result.sel(k=k)
    with pytest.raises(orch.CellError, match="diverged"):
        orch.Runtime("cache", executor).run(lenient)
    flag.touch()
    assert runtime.run(lenient).sel(k=1) == ([10, 11, 12], [0, 1, 2])


def test_a_reduction_cannot_do_without_an_argument_that_it_does_not_reduce():
    total = orch.define(reduce="seed", skip_failed=True)(lambda x, scale: x.sum() * scale)
    node = total(echo(Dim("seed", [1, 2])), orch.define(lambda k: 1 / k)(Dim("k", [0, 1])))
    failed, fine = values(node, keep_going=True)
    assert isinstance(failed, orch.CellError) and fine == 3


A = Dim("a", [1, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dim("b", [1], along=A), "has 1 coordinates, and cannot be paired"),
        (lambda: combine(Dim("b", [1, 2], along=A), Dim("b", [2, 1], along=A)), "two dimensions"),
        (lambda: combine(Dim("b", [1, 2], along=A), Dim("b", [1, 2])), "both along 'a' and by"),
        (lambda: echo(A).where("a > 2"), "no cell is left"),
        (lambda: echo(A).where("c > 2"), "no dimension 'c'"),
        (lambda: echo(A).where("open('made', 'w')"), "neither arithmetic nor"),
        (lambda: echo(A).where("a = 1"), "cannot be read"),
        (lambda: echo(A).where(lambda a: 1 / (a - 2)), "failed at a=2"),
        (lambda: combine(A, f"runs/{A}.pt"), "argument 'b' is text made from the dimension"),
        (lambda: echo({"a": A, "path": f"runs/{A}.pt"}), "made from a dimension"),
        (lambda: Dim("b", [{"k": A}]), "holds Dim"),
        (lambda: Dim.random("b", low=0, high=1, log=True, along=A), "positive low"),
        (lambda: orch.define(skip_failed=True), "for a reduction"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(SweepError, match=message):
        make()
