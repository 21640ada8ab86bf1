"""The four executors, failures, gradients and vectorised functions."""

import copy
import functools
import os
import random
import time

import numpy as np
import pytest
import torch
import torch.utils.checkpoint

from torch_mlu_cross import backends, use_backend
from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import CellError, Dim

from .test_dimensions import random_sweep

SCALE = 1


@orch.define
def scaled(x):
    return SCALE * x


@orch.define
def reciprocal(x, y):
    return 1 / (x - y)


def test_every_executor_gives_the_same_results(anywhere):
    for seed in range(8):
        node, _ = random_sweep(random.Random(seed))
        assert torch.equal(anywhere.run(node).tensor, orch.Runtime(None).run(node).tensor)
    assert anywhere.run(scaled(Dim("x", range(3000)))).tensor.tolist() == list(range(3000))


def test_workers_see_a_global_as_it_is_now_and_not_as_on_disk(anywhere, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 7)
    assert anywhere.run(scaled(2)).sel() == 14


def test_settings_reach_the_workers_after_a_parallel_op(anywhere):
    @orch.define
    def settings():
        product = torch.ones(2, 2).float() @ torch.ones(2, 2).float()
        return torch.is_grad_enabled(), product.dtype, torch.ones(1).dtype, backends.chosen()

    torch.ones(10**6).exp()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), use_backend("aten"):
            assert anywhere.run(settings()).sel() == (False, torch.bfloat16, torch.float64, "aten")
    finally:
        torch.set_default_dtype(torch.float32)
    assert anywhere.run(settings()).sel() == (True, torch.float32, torch.float32, None)


def test_workers_share_out_torchs_threads(anywhere):
    ours = torch.get_num_threads()
    theirs = anywhere.run(orch.define(lambda: torch.get_num_threads())()).sel()
    assert theirs <= (ours if anywhere.name == "serial" else max(1, ours // 2))
    assert torch.get_num_threads() == ours


def test_seeded_cells_are_the_same_anywhere(anywhere):
    @orch.define
    def draw(seed):
        with orch.seeded(seed):
            first = torch.rand(1)
            time.sleep(0.002)
            return first + torch.nn.Linear(1, 1).weight[0] + np.random.rand()  # noqa: NPY002

    expected = torch.stack([draw.function(seed) for seed in range(12)])
    assert torch.equal(anywhere.run(draw(Dim("seed", range(12)))).tensor, expected)


def test_a_downstream_cell_finishes_before_the_last_upstream_cell_starts(anywhere):
    up = orch.define(lambda k: (time.time(), time.sleep(0.1))[0])
    down = orch.define(lambda started: torch.tensor([started, time.time()], dtype=torch.float64))
    times = anywhere.run(down(up(Dim("k", range(8))))).tensor
    assert times[:, 1].min() < times[:, 0].max()


def test_a_failure_has_its_coordinates_and_traceback(anywhere):
    with pytest.raises(
        CellError, match=r"(?s)reciprocal failed at x=2, y=2:.*1 / \(x - y\).*ZeroDivision"
    ) as caught:
        anywhere.run(scaled(reciprocal(Dim("x", [1, 2, 3]), Dim("y", [0, 2]))))
    assert caught.value.coords == {"x": 2, "y": 2}


def test_finished_cells_are_kept_and_on_request_the_rest_go_on():
    node = scaled(reciprocal(Dim("x", [1, 2, 3]), 2))
    with pytest.raises(CellError):
        node.run()
    result = orch.Runtime(keep_going=True).run(node)
    assert (result.hits, result.computed, [e.coords for e in result.failures]) == (1, 2, [{"x": 2}])
    assert result.sel(x=[1, 3]).tensor.tolist() == [-1, 1]
    assert result.tensor.isnan().tolist() == [False, True, False]
    with pytest.raises(CellError, match="x=2"):
        result.sel(x=2)


def test_a_worker_that_dies_fails_its_cell():
    with pytest.raises(CellError, match="at k=0:\nits worker failed"):
        orch.Runtime(None, "processes", workers=1).run(
            orch.define(lambda k: os._exit(1))(Dim("k", [0]))
        )


@pytest.mark.parametrize("as_argument", [True, False])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda net: net(torch.ones(1)).backward(),
        lambda net: net.bias.data.add_(1),
        lambda net: (net.bias.detach().add_(1), 1 / 0),
    ],
    ids=["grad", "data", "and fails"],
)
def test_changing_a_shared_module_stops_the_run_before_others_use_it(spoil, as_argument):
    net, k = Net(), Dim("k", [0, 1])
    if as_argument:
        node = orch.define(lambda k, net: k or spoil(net))(k, net)
    else:
        node = orch.define(lambda k: k or spoil(net))(k)
    with pytest.raises(CellError, match=r"(?s)at k=0.*'net' in place"):
        orch.Runtime(keep_going=True).run(node)


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return SCALE * super().forward(x)


@orch.define
def trained(template, lr):
    net = copy.deepcopy(template)
    (loss := net(torch.ones(1)).square().sum()).backward()
    net.bias.data -= lr * net.bias.grad
    return {"net": net, "loss": loss}


def test_a_trained_copy_comes_back_as_the_users_own_class(anywhere):
    template, forward = Net(), Net.forward
    found, expected = anywhere.run(trained(template, 0.1)).sel(), trained.function(template, 0.1)
    assert type(found["net"]) is Net and Net.forward is forward
    assert found["net"].bias == expected["net"].bias and found["net"].bias.grad is None
    assert found["loss"] == expected["loss"] and not found["loss"].requires_grad


def test_a_trained_copy_is_cached_and_so_is_what_follows():
    evaluate = orch.define(lambda fit: fit["net"](torch.ones(1)))
    node = evaluate(trained(Net(), Dim("lr", [0.1, 0.2])))
    assert [node.run().computed for _ in range(2)] == [4, 0]


@pytest.mark.parametrize("way", ["argument", "upstream", "ignored", "checkpoint"])
def test_gradients_reach_a_module_that_is_not_copied(way):
    net, one = Net(), torch.ones(1)
    apply = orch.define(lambda model: model(one))
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    node = {
        "argument": apply(net),
        "upstream": apply(orch.define(lambda: net)()),
        "ignored": orch.define(ignore="net")(lambda: net(one))(),
        "checkpoint": orch.define(lambda: checkpoint(net, torch.ones(1, requires_grad=True)))(),
    }[way]
    scaled(node).run().tensor.backward()
    assert net.bias.grad == 1


@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else SCALE


@functools.singledispatch
def doubled(x):
    return [doubled(item) for item in x]


@doubled.register
def _(x: int):
    return 2 * x


class Lazily:
    @functools.cached_property
    def value(self):
        return 5


def test_decorated_helpers_and_gradients_reach_the_workers(anywhere, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 7)
    factorial.cache_clear()
    net = Net()
    net(torch.ones(1)).backward()
    cell = orch.define(lambda net: (factorial(3), doubled([1]), Lazily().value, net.bias.grad))
    assert anywhere.run(cell(net)).sel() == (42, [2], 5, 7)


def test_a_cell_gets_the_same_layout_from_a_fresh_input_as_from_a_cached_one():
    source = orch.define(lambda: {"t": torch.ones(2, 3).T, "c": torch.tensor([1j]).conj()})()
    layout = orch.define(lambda x, run: (x["t"].stride(), x["c"].is_conj()))
    assert layout(source, "fresh").run().sel() == layout(source, "cached").run().sel()


def test_a_cell_that_returns_a_node_is_told_what_to_call():
    with pytest.raises(CellError, match=r"returned <TensorNode scaled.*f\.function"):
        orch.define(lambda: scaled(1))().run()


@pytest.mark.parametrize("executor", ["serial", "threads"])
@pytest.mark.parametrize("vectorize", [False, True])
def test_gradients_flow_on_every_run_with_a_cache(executor, vectorize):
    weight, rates = (
        torch.tensor(3.0, requires_grad=True),
        torch.tensor([1.0, 2.0], requires_grad=True),
    )
    product = orch.define(vectorize=vectorize)(lambda rate: weight**2 * rate)
    node = orch.define(reduce="rate")(lambda x: x.sum())(product(Dim("rate", rates)))
    with torch.no_grad():
        assert [orch.Runtime().run(node).hits for _ in range(2)] == [0, 1]
    for _ in range(2):
        total = orch.Runtime(executor=executor).run(node).tensor
        gradients = torch.autograd.grad(total, (weight, rates), retain_graph=True)
        assert [g.tolist() for g in gradients] == [18, [9, 9]]


def test_where_gradients_cannot_flow_the_run_says_why(anywhere):
    node = scaled(torch.ones(1, requires_grad=True))
    if anywhere.name in ("serial", "threads"):
        assert anywhere.run(node).tensor.requires_grad
    else:
        with pytest.raises(CellError, match="gradients, which cannot flow between processes"):
            anywhere.run(node)


def test_a_vectorised_function_makes_one_call_for_its_missing_cells():
    calls = []

    @orch.define(vectorize=True, ignore="calls")
    def power(x, n, kind):
        calls.append(kind)
        return {"y": sum(x for _ in range(n)) * len(kind)}

    assert power(scaled(Dim("x", [1.0, 2.0])), 3, "a").run().sel(x=2.0)["y"] == 6
    node = power(scaled(Dim("x", [1.0, 2.0, 3.0, 4.0])), 3, "a")
    result = node.run()
    assert calls == ["a", "a"] and (result.hits, result.computed) == (2, 4)
    exec(node.debug_script(), names := {})
    assert names["result"].sel(x=4.0)["y"].dtype == result.sel(x=4.0)["y"].dtype == torch.float64
    calls.clear()
    assert (
        power(Dim("x", [1.0, 2.0]), 1, Dim("kind", ["a", "bb"])).run().sel(x=2.0, kind="bb")["y"]
        == 4
    )
    assert calls == ["a", "bb"]


def test_progress_shows_hits_and_misses(capsys):
    scaled(Dim("x", range(2))).run()
    assert capsys.readouterr().err == ""
    orch.Runtime(progress=True).run(scaled(Dim("x", range(5))))
    assert "2 hits, 3 misses: 100%" in capsys.readouterr().err
