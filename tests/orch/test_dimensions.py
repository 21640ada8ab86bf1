"""The logical layer: alignment, reduction, selection, results and scripts."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim, SweepError

from ..support import run_python

xarray = pytest.importorskip("xarray")


@orch.define
def combine(a, b=0.0):
    return 2 * a - b


@orch.define
def echo(x):
    return x


@orch.define(reduce="seed")
def mean(x):
    return x.mean(0)


def random_sweep(rng):
    """A random pipeline, and the same arithmetic in xarray."""
    labels = {name: rng.sample(range(20), rng.randint(1, 3)) for name in "pqrs"}
    pool = []
    for name in rng.choices("pqrs", k=5):
        order = rng.sample(labels[name], len(labels[name]))
        values = [rng.random() for _ in order]
        dim = Dim(name, dict(zip(order, values, strict=True)))
        pool.append((echo(dim), xarray.DataArray(values, {name: order}, [name])))
    while len(pool) > 1:
        (a, x), (b, y) = pool.pop(rng.randrange(len(pool))), pool.pop()
        node, array = combine(a, b), 2 * x - y
        if node.dims and rng.random() < 0.3:
            names = rng.sample(node.dims, min(len(node.dims), rng.randint(1, 2)))
            node = orch.define(reduce=names)(lambda t: t.sum(0).max())(node)
            array = array.sum(names[0]).max(names[1:]) if names[1:] else array.sum(names[0])
        elif node.dims and rng.random() < 0.3:
            name = rng.choice(node.dims)
            wanted = rng.choice([labels[name][0], labels[name][::-1]])
            node, array = node.sel(**{name: wanted}), array.sel({name: wanted}, drop=True)
        pool.append((node, array))
    return pool[0]


@pytest.mark.parametrize("seed", range(60))
def test_alignment_reduction_and_selection_are_xarrays(seed):
    node, expected = random_sweep(random.Random(seed))
    result = node.run()
    assert (result.dims, result.tensor.shape, result.tensor.dtype) == (
        expected.dims,
        node.shape,
        torch.float64,
    )
    xarray.testing.assert_allclose(result.to_xarray(), expected.sel(result.coords))
    if seed < 15:
        for script in (node.script, node.debug_script()):
            exec(script, names := {})
            assert names["result"].coords == result.coords
            assert torch.equal(names["result"].tensor, result.tensor)


def test_only_a_dim_broadcasts():
    node = combine(torch.ones(4), Dim("b", torch.tensor([0.1, 0.2])))
    assert (node.dims, node.shape, node.function, list(node.alignment)) == (
        ("b",),
        (2,),
        combine,
        ["b"],
    )
    result = node.run()
    assert result.tensor.shape == (2, 4) and result.sel(b=0.1).tolist() == pytest.approx([1.9] * 4)
    assert echo([1, 2]).shape == () and echo([1, 2]).run().sel() == [1, 2]
    assert echo(Dim("row", torch.eye(3))).run().coords == {"row": [0, 1, 2]}


def test_a_function_without_a_signature_and_narrow_numpy_labels():
    assert orch.define(torch.neg)(torch.ones(1)).run().tensor == -1
    assert echo(Dim("x", np.float32([0.1, 0.2]))).run().sel(x=0.2) == np.float32(0.2)


def test_a_reduction_with_inputs_that_lack_its_dimension():
    weighted = orch.define(reduce="seed")(lambda x, seed, scale: scale * (x * seed).sum())
    seed = Dim("seed", [1, 2])
    assert weighted(combine(seed), seed, Dim("scale", [1, 10])).run().tensor.tolist() == [10, 100]


def test_selection_computes_only_its_cells():
    node = mean(combine(Dim("a", map(float, range(50))), Dim("seed", range(4))))
    result = node.sel(a=[7, 3]).run()
    assert (result.computed, result.tensor.tolist()) == (2 * 4 + 2, [12.5, 4.5])


def test_cells_that_do_not_stack():
    result = orch.define(lambda n, k: {"size": n * k, "ones": torch.ones(n)})(
        Dim("n", [1, 2]), Dim("k", [3])
    ).run()
    assert result.sel(n=2).sel(k=3)["ones"].tolist() == [1, 1]
    with pytest.raises(SweepError, match="do not stack"):
        _ = result.tensor
    assert (
        result.to_pandas().loc[(2, 3), "size"]
        == result.to_xarray().sel(n=2, k=3).item()["size"]
        == 6
    )
    ragged = orch.define(lambda n: torch.ones(n))(Dim("seed", [1, 2]))
    assert orch.define(reduce="seed")(lambda xs: torch.cat(xs))(ragged).run().tensor.shape == (3,)


def test_a_dimensions_function_that_grows_computes_one_more_cell():
    Path("sizes").write_text("1 2")
    sizes = orch.define(depends=[orch.File("sizes")])(
        lambda: list(map(int, Path("sizes").read_text().split()))
    )
    with orch.Runtime():
        assert combine(Dim("n", sizes)).run().computed == 2
        Path("sizes").write_text("1 2 3")
        result = combine(Dim("n", sizes())).run()
    assert (result.tensor.tolist(), result.hits, result.computed) == ([2, 4, 6], 2, 1)


def test_a_chain_1500_deep():
    node = echo(Dim("x", [1.0, 2.0]))
    for _ in range(1500):
        node = echo(node)
    assert node.run().tensor.tolist() == [1, 2] and node.run().hits == 2
    assert node.script.count("\n") > 1500 and node.node(x=1).run() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: combine(Dim("x", [1, 2]), Dim("x", [2, 3])), r"\[1, 2\] and another \[2, 3\]"),
        (
            lambda: combine(
                *(
                    Dim("x", torch.linspace(0, 1, 11, dtype=d))
                    for d in (torch.float32, torch.float64)
                )
            ),
            r"0\.10000000149.*0\.1, ",
        ),
        (lambda: orch.Runtime(cache=False), "None for no cache"),
        (lambda: Dim("x", [1, 1]), "label 1 twice"),
        (lambda: Dim("x", "abc"), "ordered sequence"),
        (lambda: Dim("x", range(10**30)), "from 1 to 5,000,000"),
        (lambda: combine(Dim("x", range(10**4)), Dim("y", range(10**4))), "100,000,000 cells"),
        (lambda: mean(Dim("sead", [1])), "reduces 'seed', but its inputs have"),
        (lambda: echo(Dim("x", [1])).sel(x=2), r"no label 2; it has \[1\]"),
        (lambda: echo(Dim("x", [1])).run().sel(y=1), "no dimension 'y'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(SweepError, match=message):
        make()


def test_the_script_is_short_and_the_debug_script_has_a_line_a_cell():
    small, large = (mean(combine(Dim("a", range(n)), Dim("seed", range(n)))) for n in (2, 9))
    assert len(small.script) == len(large.script)
    assert large.debug_script().count("\n") - small.debug_script().count("\n") == 90 - 6


def test_labels_stay_text_in_scripts_that_run_in_a_new_process(tmp_path):
    labels = ["'); raise SystemExit(9) #", '"""\n\\', "caf\u00e9 {x}", float("nan")]
    offset = np.arange(100.0)
    local = orch.define(lambda text, **more: len(str(text)) + offset[sum(more.values())])
    node = local(Dim("not a name\nimport x", labels), **{"a b": 1}).sel(
        **{"not a name\nimport x": labels[::-1]}
    )
    expected = node.run().tensor.tolist()
    check = f"assert result.tensor.tolist() == {expected}\n"
    cell = node.node(**{"not a name\nimport x": labels[0]})
    (tmp_path / "all.py").write_text(
        node.script
        + check
        + node.debug_script()
        + check
        + cell.script
        + f"assert result == {expected[-1]}"
    )
    run_python("all.py", cwd=tmp_path)
