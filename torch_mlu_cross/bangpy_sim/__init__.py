"""Runs BANGPy 2 TCP Script on a CPU, refusing what a card or its compiler would.

It knows the language and the cards, and nothing about any one kernel. It is a model built from
public code that calls BANGPy: passing it is evidence, and no proof, that a card would agree.

    with bangpy_sim.card("mlu270") as launches, torch_mlu_cross.use_backend("bangpy-sim"):
        torch.ops.mlu.cross(a, b, -1)
    launches[0].bus_efficiency
"""

from .cards import card
from .counts import CoreCounts, Launch
from .errors import SimulationError

__all__ = ["CoreCounts", "Launch", "SimulationError", "card"]
