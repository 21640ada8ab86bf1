"""The host's side of BANGPy: arrays on the device, and a built kernel that can be launched."""

from dataclasses import replace
from typing import Any

import numpy as np

from . import cards, compiler, scalars
from .buffers import DTYPES, Buffer
from .core import Core, Shared, running
from .counts import CoreCounts, Launch
from .errors import SimulationError


class Array:
    """`bangpy.Array`: a copy of a NumPy array in GDRAM."""

    def __init__(self, data: np.ndarray, device: int) -> None:
        if data.dtype.name not in DTYPES:
            raise SimulationError(f"{data.dtype} is not simulated")
        if data.nbytes >= 2**31:
            raise SimulationError(f"offsets into {data.nbytes} bytes overflow int32")
        self._data = np.array(data, order="C")

    def numpy(self) -> np.ndarray:
        return self._data.copy()


class BuiltKernel:
    """What `build_module.build` returns. Call it with the arguments of the kernel's `main`."""

    def __init__(self, kernel: object, target_tag: str, name: str) -> None:
        self._target = cards.find_target(target_tag)
        self._tag, self._name, self._constants = target_tag, name, dict(vars(kernel))
        self._class, self._parameters = compiler.translate(type(kernel))

    def __call__(self, *arguments: Any) -> None:
        if self._tag != cards.current_tag():
            raise SimulationError(f"built for {self._tag}, but the card is {cards.current_tag()}")
        if len(arguments) != len(self._parameters):
            raise SimulationError(f"main takes {len(self._parameters)} arguments")
        memory = {a: Buffer.whole("gdram", a._data) for a in arguments if isinstance(a, Array)}
        values = [_pass(*pair, memory) for pair in zip(arguments, self._parameters, strict=True)]
        shared = Shared(self._target)
        # Core 0 runs first, and its thread bindings say which others are launched.
        counts = [
            self._run_core(shared, cluster, index, values)
            if cluster < shared.extents["blockIdx.x"] and index < shared.extents["threadIdx.x"]
            else CoreCounts()
            for cluster in range(self._target.cluster_num)
            for index in range(self._target.core_num)
        ]
        cards.record(Launch(self._name, self._tag, tuple(counts)))

    def _run_core(self, shared: Shared, cluster: int, index: int, values: list[Any]) -> CoreCounts:
        """Run all of `main` on a fresh instance, so that no scalar or NRAM passes between cores."""
        core = Core(shared, cluster, index)
        instance: Any = object.__new__(self._class)
        vars(instance).update(self._constants)
        values = [replace(v, core=core.number) if isinstance(v, Buffer) else v for v in values]
        token = running.set(core)
        try:
            instance.main(*values)
        finally:
            running.reset(token)
        return core.counts


def _pass(argument: Any, kind: str, memory: dict[Array, Buffer]) -> Any:
    if kind == "handle" and isinstance(argument, Array):
        return memory[argument]
    if kind == "int32" and isinstance(argument, int):
        return scalars.derived(argument, scalars.RunTime())
    if kind == "float32" and isinstance(argument, float):
        return float(np.float32(argument))
    raise SimulationError(f"a parameter of type {kind} cannot take a {type(argument).__name__}")
