"""A machine with a card, made of the Python-defined device and the simulator.

`install()` it in a new process, or give pytest `-p tests.mlu.stand_in`.
"""

import sys
import types

import torch

from torch_mlu_cross.bangpy_sim import facade, runtime

from . import python_device

builds = []


class TimedKernel(runtime.BuiltKernel):
    def __init__(self, kernel, target_tag, name):
        super().__init__(kernel, target_tag, name)
        builds.append((target_tag, name))

    def time_evaluator(self, number, repeat, min_repeat_ms):
        """The simulator has no clock, so every kernel takes a microsecond."""

        def run(*arguments):
            self(*arguments)
            return types.SimpleNamespace(median=1e-6)

        return run


def install(card_name="MLU370-S4", bangpy_version="2.1.2", build=TimedKernel):
    python_device.install(card_name)
    _module("torch_mlu", __version__=f"1.0.0+torch{torch.__version__}")
    if bangpy_version:
        _module("bangpy.common.dtypes", **vars(facade.MODULES["bangpy.common.dtypes"]))
        builder = types.SimpleNamespace(build=build)
        script = _module("bangpy.script", **{**vars(facade.script), "build_module": builder})
        _module("bangpy", **{**vars(facade.bangpy), "script": script}, __version__=bangpy_version)
    else:
        sys.modules["bangpy"] = None


def _module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


def pytest_configure():
    install()
