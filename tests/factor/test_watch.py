"""A `Watch` sees every change that a new walk over the captures would."""

import pytest

from torch_mlu_cross.factor.compiler import captures

SOURCE = """
import collections, functools, types, numpy, torch
number, unused, items, table, array = 1.5, 0, [1, [2]], {"a": 1}, numpy.ones(2)
tensor, queue, module = torch.ones(2), collections.deque([1]), types.ModuleType("own")
module.gain = 1
class Plant:
    gain = 1
    def __call__(self): return self.gain + self.mass
class Other(Plant): pass
class Slotted:
    __slots__ = ("gain",)
plant, slotted, layer = Plant(), Slotted(), torch.nn.Linear(1, 1)
plant.mass = slotted.gain = 1
def helper(a=1, *, b=2): return abs(a)
partial = functools.partial(helper, b=3)
def make(inner=1):
    def function():
        return inner, number, items, table, array, tensor, queue, module.gain, plant, slotted, layer, partial
    return function
function = make()
"""
CHANGES = [
    "number = 2.5",
    "del number",
    "items.append(3)",
    "items[1][0] = 3",
    "table['a'] = 2",
    "table['b'] = table.pop('a')",
    "queue.clear()",
    "array[0] = 2",
    "tensor.requires_grad_()",
    "tensor.resize_(3)",
    "tensor.gain = 1",
    "module.gain = 2",
    "module.__getattr__ = print",
    "plant.mass = 2",
    "plant.gain = 2",
    "plant.__dict__ = {'mass': 2}",
    "plant.__class__ = Other",
    "Plant.gain = 2",
    "Plant.__add__ = helper",
    "slotted.gain = 2",
    "del slotted.gain",
    "layer.eval()",
    "layer.bias = None",
    "partial.keywords['b'] = 4",
    "helper.__defaults__ = (2,)",
    "helper.__kwdefaults__['b'] = 3",
    "helper.__code__ = (lambda a, *, b: a).__code__",
    "helper.gain = 2",
    "abs = max",
    "function.__closure__[0].cell_contents = 2",
    "del function.__closure__[0].cell_contents",
]


def watched():
    names, watch = {"__name__": "user"}, captures.Watch()
    exec(SOURCE, names)
    return names, watch, watch.captures((names["function"],))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change):
    names, watch, before = watched()
    exec(change, names)
    after, walked = (look((names["function"],)) for look in (watch.captures, captures.captures))
    assert (after and after.key) == (walked and walked.key) != before.key


def test_what_is_not_reached_costs_no_walk():
    names, watch, before = watched()
    exec("unused = 1; new = 2", names)
    assert watch.captures((names["function"],)) is before
    assert watch.captures((names["helper"],)).key != before.key
