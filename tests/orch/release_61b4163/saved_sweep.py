"""The sweeps from which release 61b4163 wrote the other files here. Never write those again.

It ran on CPython 3.11 and torch 2.13.0+cpu. Editing a function here changes its cache keys.

| file | what it is |
| --- | --- |
| `imported.*.txt` | `sweep().script`, its `debug_script()`, and the `script` of its cell at scale 3 |
| `embedded.*.txt` | the same with this file as `__main__`, so they hold its functions' bytecode |
| `nodes.pickle` | `totals()`, and its cell at scale 3 |
| `tensor_orch.sqlite3` | the cache of `sweep().run()` |
"""

import fractions
import operator

import torch

from torch_mlu_cross import tensor_orch as orch

OFFSET = torch.tensor(0.5, dtype=torch.float64)


def weighted(values, weight):
    return float(weight) * values.sum()


@orch.define
def train(seed, values, weight):
    return seed + weighted(values, weight)


@orch.define(vectorize=True)
def scaled(loss, scale):
    return scale * loss + OFFSET


@orch.define(reduce="seed")
def mean(losses):
    return losses.mean(0)


def sweep():
    """-(scale * (seed + 4950 / 2) + 0.5), averaged over the seeds 1 and 3."""
    values = torch.arange(100, dtype=torch.float64)
    losses = train(orch.Dim("seed", range(4)), values, weight=fractions.Fraction(1, 2))
    means = mean(scaled(losses.sel(seed=[3, 1]), orch.Dim("scale", [2.0, 3.0])))
    return orch.define(operator.neg)(means)


def totals():
    """scale * (1 + 2 + 3)."""
    products = orch.define(operator.mul)(orch.Dim("scale", [2, 3]), orch.Dim("x", [1, 2, 3]))
    return orch.define(reduce="x")(sum)(products)
