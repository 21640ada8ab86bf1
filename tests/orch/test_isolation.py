"""Whatever a cell does to what it is given, the other cells see the original."""

import collections
import copy
import dataclasses
import enum
import io
import queue
import random
import sqlite3
import threading
import time
import tracemalloc
import types

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import CellError, Dim
from torch_mlu_cross.tensor_orch.physical import loans, scheduler, store

K, LARGE = Dim("k", [2, 3, 4]), 1 << 18


@dataclasses.dataclass
class Box:
    content: object = None
    count: int = 1


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 1


class Forgetful:
    """Its pickle has neither of its attributes."""

    def __init__(self):
        self.count, self.lock = 1, threading.Lock()

    def __getstate__(self):
        return {"version": 1}


class Tagged(np.ndarray):
    pass


def tagged():
    array = np.ones(2).view(Tagged)
    array.count = 1
    return array


def with_attribute(thing):
    thing.count = 1
    return thing


def count(thing, k):
    thing.count *= k
    return thing.count


def first(thing, k):
    thing[0] *= k
    return float(thing[0])


def column(table, k):
    table.loc[0, "a"] *= k
    return float(table["a"].iloc[0])


def mode(net, k):
    was = net.training
    net.eval()
    return k * was


def twice():
    return [one := [1], one]


# Each makes a value, and a function that changes it and gives k if it had the original.
COPIED = {
    "list": (lambda: [1], first),
    "long list": (lambda: [1] * 5000, first),
    "dict": (lambda: {0: 1}, first),
    "deque": (lambda: collections.deque([1]), first),
    "bytearray": (lambda: bytearray([1]), first),
    "array": (lambda: np.ones(3), first),
    "object array": (lambda: np.array([1, None, []], object), first),
    "array subclass": (tagged, count),
    "tensor": (lambda: torch.ones(3), first),
    "tensor through NumPy": (lambda: torch.ones(3), lambda x, k: first(x.numpy(), k)),
    "dataclass": (Box, count),
    "namespace": (lambda: types.SimpleNamespace(count=1), count),
    "slots": (Slotted, count),
    "unpickled state": (Forgetful, count),
    "beside large data": (lambda: Box(np.ones(LARGE)), count),
    "one part twice": (twice, lambda pair, k: first(pair[0], k) and pair[1][0]),
    "method": (lambda: [1, 0, 0].pop, lambda pop, k: k * pop(0)),
    "stream": (lambda: io.StringIO("1"), lambda file, k: k * len(file.read())),
    "iterator": (lambda: map(int, "1"), lambda rows, k: k * sum(rows)),
    "random": (
        lambda: random.Random(0),
        lambda r, k: k * (r.random() == random.Random(0).random()),
    ),
    "table": (lambda: pandas.DataFrame({"a": np.ones(3), "b": "text"}), column),
    "large table": (lambda: pandas.DataFrame({"a": np.ones(LARGE)}), column),
    "sparse": (lambda: scipy.sparse.csr_array(np.eye(2)), lambda m, k: first(m.data, k)),
    "a module's mode": (lambda: torch.nn.Linear(1, 1), mode),
    "a large module's mode": (lambda: torch.nn.Linear(LARGE, 1), mode),
}


def counter():
    def step(k):
        nonlocal total
        total *= k
        return total

    total = 1
    return step


def filled():
    (waiting := queue.Queue()).put(1)
    return waiting


REFUSED = {
    "large array": (lambda: np.ones(LARGE), first),
    "large strided array": (lambda: np.ones((LARGE, 2))[:, 0], first),
    "large tensor": (lambda: torch.ones(LARGE), first),
    "large tensor through NumPy": (lambda: torch.ones(LARGE), lambda x, k: first(x.numpy(), k)),
    "large list": (lambda: [1] * LARGE, first),
    "many objects": (lambda: [Box() for _ in range(1001)], lambda x, k: count(x[-1], k)),
    "a tensor's attribute": (lambda: with_attribute(torch.ones(1)), count),
    "generator": (lambda: (x for x in [1]), lambda rows, k: k * sum(rows)),
    "held generator": (lambda: Box(x for x in [1]), lambda box, k: k * sum(box.content)),
    "open file": (lambda: open(__file__), lambda file, k: k * bool(file.read())),  # noqa: SIM115
    "closure": (counter, lambda step, k: step(k)),
    "queue": (filled, lambda waiting, k: k * (not waiting.empty() and waiting.get())),
    "memory view": (lambda: memoryview(bytearray([1])), first),
}


def sweeps(make, change):
    """With the value as an argument, and as the value of another cell."""
    return orch.define(change)(make(), K), orch.define(change)(orch.define(make)(), K)


@pytest.mark.parametrize("name", COPIED)
def test_each_cell_has_its_own_copy(name):
    for node in sweeps(*COPIED[name]):
        assert node.run().tensor.tolist() == [2, 3, 4]
        assert node.run().computed == 0
        assert orch.Runtime(None, "threads", workers=2).run(node).tensor.tolist() == [2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*not cached")
@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_copied_stops_the_run_and_poisons_nothing(name):
    make, change = REFUSED[name]
    for node in sweeps(make, change):
        with pytest.raises(CellError, match=r"changed its argument|another cell has had it"):
            orch.Runtime(keep_going=True).run(node)
    for k in K.coords:
        assert [node.sel(k=k).run().sel() for node in sweeps(make, change)[1:]] == [k]
    assert sweeps(make, change)[0].sel(k=[3, 4]).finished().hits == 0


def test_it_is_the_same_on_every_executor(anywhere):
    for name in ("dataclass", "unpickled state", "array subclass", "table", "a module's mode"):
        for node in sweeps(*COPIED[name]):
            with torch.no_grad():
                assert anywhere.run(node).tensor.tolist() == [2, 3, 4], name


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_large_array_that_one_late_cell_changes_is_noticed_in_workers(executor):
    cell = orch.define(lambda x, k: first(x, 2) if k == 70 else float(x[0]))
    with pytest.raises(CellError, match="changed its argument 'x' in place"):
        orch.Runtime(executor=executor, workers=1).run(cell(np.ones(LARGE), Dim("k", range(99))))
    stored = cell(np.ones(LARGE), Dim("k", range(99))).finished().tensor
    assert stored[0] == 1 and stored[70:].isnan().all()


def test_views_of_one_array_stay_views_or_the_run_stops():
    for step in (1, -1):
        whole = np.ones(4)
        with pytest.raises(CellError, match="changed its argument"):
            orch.define(lambda x, y, k: first(x, k) and y.max())(whole[:1], whole[::step], K).run()
    data = np.ones((3, 2))
    columns = orch.define(lambda x, y, k: first(x, k) * y[0])(data[:, 0], data[:, 1], K)
    assert columns.run().tensor.tolist() == [2, 3, 4]


def test_what_an_uncopied_part_refers_to_is_not_copied():
    box = Box()
    box.content = [Box(box) for _ in range(1001)]
    assert orch.define(lambda b: b.content[0].content is b)(box).run().sel()
    special = Slotted()
    assert (
        orch.define(lambda x, y: x is special and y is dataclasses.MISSING)(
            special, dataclasses.MISSING
        )
        .run()
        .sel()
    )


def test_a_model_and_its_optimiser_stay_together_and_can_be_trained():
    @orch.define
    def start():
        net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(net.weight)
        return {"net": net, "optimiser": torch.optim.SGD(net.parameters(), lr=1)}

    @orch.define
    def step(net, optimiser, k):
        (k * net.weight.sum()).backward()
        optimiser.step()
        return net.weight.item()

    for ks in ([2, 3], [4, 5]):
        node = step(start()["net"], start()["optimiser"], Dim("k", ks))
        assert node.run().tensor.tolist() == [1 - k for k in ks]


@pytest.mark.parametrize("make", [np.ones, torch.ones, lambda n: pandas.Series(np.ones(n))])
def test_large_data_is_not_copied(make):
    data = make(4 * LARGE)
    address = orch.define(lambda box, k: np.asarray(box.content).ctypes.data)
    tracemalloc.start()
    found = address(Box(data), K).run().tensor.tolist()
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert found == [np.asarray(data).ctypes.data] * 3 and peak < 8 * LARGE


def test_reading_a_large_value_is_no_change():
    unsorted = scipy.sparse.csr_array((np.ones(LARGE), np.arange(LARGE)[::-1].copy(), [0, LARGE]))
    assert orch.define(lambda m, k: m.max())(unsorted, K).run().computed == 3
    event = threading.Event()
    signal = orch.define(lambda box, k: box.content.set())(Box(event), K)
    assert orch.Runtime(None).run(signal).computed == 3 and event.is_set()


def test_the_only_cell_that_takes_a_value_may_change_all_of_it():
    source = orch.define(lambda: np.ones(LARGE))()
    assert orch.define(first)(source, 2).run().sel() == 2
    assert source.run().sel()[0] == 1


def test_one_closure_that_several_cells_pass_on_is_still_shared():
    unwatched = counter()
    for passed in (
        orch.define(lambda step, k: step)(counter(), K),
        orch.define(ignore="unwatched")(lambda k: unwatched)(K),
    ):
        with pytest.raises(CellError, match="changed its argument 'step'"):
            orch.Runtime(None).run(orch.define(lambda step, k: step(k))(passed, K))


def test_an_ignored_argument_is_passed_as_it_is():
    box = Box()
    orch.Runtime(None).run(orch.define(ignore="thing")(count)(box, K))
    assert box.count == 24


def test_a_vectorised_function_has_its_own_copies():
    box = Box()
    node = orch.define(vectorize=True)(lambda thing, x: count(thing, 2) * x)(box, K)
    assert node.run().tensor.tolist() == [4, 6, 8] and box.count == 1


def test_a_retry_starts_from_the_original():
    tries = []

    @orch.define(retries=1, ignore="tries")
    def flaky(thing):
        tries.append(count(thing, 2))
        return 1 / (len(tries) - 1)

    with pytest.warns(UserWarning, match="tried again"):
        flaky(orch.define(Box)()).run()
    assert tries == [2, 2]


def test_cells_that_share_something_unreadable_are_not_cached():
    connect = orch.define(lambda: sqlite3.connect(":memory:"))
    node = orch.define(lambda database, k: database.total_changes)(connect(), K)
    with pytest.warns(UserWarning) as caught:
        assert [node.run().computed for _ in range(2)] == [4, 4]
    assert any("Connection, which cannot be copied" in str(x.message) for x in caught)


@pytest.mark.parametrize("name", ["list", "table", "dataclass", "random", "a module's mode"])
def test_cells_that_change_an_outside_value_are_not_cached_nor_those_after(name):
    make, change = COPIED[name]
    torch.manual_seed(0)
    original = make()

    def sweep():
        thing = copy.deepcopy(original)
        return orch.define(abs)(orch.define(lambda k: change(thing, k))(K))

    with pytest.warns(UserWarning, match="the value thing changed while its cells ran"):
        sweep().run()
    assert sweep().dry_run().hits == 0


def test_cells_that_change_the_class_of_an_argument_are_not_cached():
    def sweep():
        class Shared:
            count = 1

        return orch.define(lambda thing, k: count(type(thing), k))(Shared(), K)

    with pytest.warns(UserWarning) as caught:
        sweep().run()
    assert "the class Shared changed" in str(caught[0].message) and sweep().dry_run().hits == 0


def test_a_long_cell_does_not_get_those_before_it_stored_unchecked(monkeypatch):
    # The last four cells are one chunk, which is checked only as it ends.
    monkeypatch.setattr(loans.Loans, "is_due", lambda self, now: False)
    monkeypatch.setattr(scheduler, "_CHUNK_SECONDS", 1e3)
    monkeypatch.setattr(store, "_FLUSH_SECONDS", 0.01)

    def sweep():
        box = Box()

        def cell(k):
            time.sleep(0.2 * (k == 3))
            return count(box, 2 if k == 1 else 1)

        return orch.define(cell)(Dim("k", range(5)))

    with pytest.warns(UserWarning, match="the value box changed"):
        sweep().run()
    assert sweep().sel(k=[2, 3, 4]).dry_run().hits == 0


class Access(enum.Flag):
    READ, WRITE = 1, 2


@pytest.mark.filterwarnings("error")
def test_what_an_outside_value_works_out_for_itself_is_no_change():
    lazy = torch.distributions.Categorical(logits=torch.zeros(2))
    node = orch.define(lambda k: lazy.probs[0] * (Access.READ | Access.WRITE).value)(K)
    assert node.run().tensor.tolist() == [1.5] * 3


def test_an_argument_that_another_function_changes_from_outside_is_not_cached():
    def sweep():
        box = Box()
        orch_count = orch.define(lambda: count(box, 5))
        return [orch_count(), orch.define(lambda thing: thing.count)(box)]

    with pytest.warns(UserWarning) as caught:
        assert [x.sel() for x in orch.Runtime().run(sweep())] == [5, 5]
    assert "an argument of <lambda> changed" in str(caught[-1].message)
    assert sweep()[1].run().sel() == 1


def test_a_fresh_value_is_the_cached_one():
    scratch = np.zeros(2)

    @orch.define(ignore="scratch")
    def cell(k):
        scratch[:] = k
        return scratch, np.ones((2, 3)).T, twice(), with_attribute(torch.ones(1))

    def seen(value):
        return value[0].tolist(), value[1].strides, value[2][0] is value[2][1], value[3].count

    for _ in range(2):
        result = cell(K).run()
        assert [seen(result.sel(k=k)) for k in K.coords] == [
            ([k, k], (8, 24), True, 1) for k in K.coords
        ]
    plain = orch.define(lambda: (np.arange(6).reshape(2, 3).T, twice()))()
    plain.run()
    array, pair = (warm := orch.Runtime(allow_pickle=False).run(plain)).sel()
    assert warm.hits and array.flags.fnc and array[2, 0] == 2 and pair[0] is pair[1]
