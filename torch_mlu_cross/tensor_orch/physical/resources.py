"""Shares out one machine's threads and devices among the cells that run at once."""

import os
import threading
from fractions import Fraction
from typing import NamedTuple

import torch

from ..errors import SweepError
from .calls import Task


class Grant(NamedTuple):
    """`share` is the part that it has of each of its `devices`."""

    threads: int
    devices: tuple[str, ...] = ()
    share: Fraction = Fraction(0)


def device_variable() -> str:
    """The environment variable that limits which accelerators a process sees."""
    return "MLU_VISIBLE_DEVICES" if hasattr(torch, "mlu") else "CUDA_VISIBLE_DEVICES"


def visible_devices() -> list[str]:
    """As that variable names them. A scheduler such as Slurm sets it to those of the job."""
    if (listed := os.environ.get(device_variable())) is None:
        return [str(index) for index in range(getattr(torch, "mlu", torch.cuda).device_count())]
    names: dict[str, None] = {}
    for name in map(str.strip, listed.split(",")):
        # CUDA, too, reads no further than the first entry that is not a device.
        if not name.isdigit() and not name.startswith(("GPU-", "MIG-", "MLU-")):
            break
        names[name] = None
    return list(names)


class Allotment:
    """Each of `workers` cells has an equal share of torch's threads, unless its function asks."""

    def __init__(self, workers: int) -> None:
        self.threads_each = max(1, torch.get_num_threads() // workers)
        self._threads = self._free_threads = max(torch.get_num_threads(), workers)
        self._loads: dict[str, Fraction] = {}
        self._lock = threading.Lock()

    def check(self, task: Task) -> None:
        """Raise `SweepError` if this machine could never run a cell of it."""
        if not task._gpus:
            return
        with self._lock:
            self._loads = {name: self._loads.get(name, Fraction(0)) for name in visible_devices()}
        if task._gpus > len(self._loads):
            raise SweepError(
                f"{task._name} asks for gpus={task._gpus}, and this process sees "
                f"{len(self._loads)} ({device_variable()} is {os.environ.get(device_variable())!r})"
            )

    def fits(self, task: Task) -> bool:
        """Whether it can start now. One that asks for more threads than there are runs alone."""
        wanted = min(task._threads or self.threads_each, self._threads)
        return wanted <= self._free_threads and self.has_devices_for(task)

    def has_devices_for(self, task: Task) -> bool:
        with self._lock:
            grant = self._choose(task)
            return all(self._loads[name] + grant.share <= 1 for name in grant.devices)

    def take(self, task: Task) -> Grant:
        """Its threads, and the least loaded devices."""
        with self._lock:
            self._add(grant := self._choose(task), 1)
            return grant

    def give_back(self, grant: Grant) -> None:
        with self._lock:
            self._add(grant, -1)

    def _choose(self, task: Task) -> Grant:
        threads = task._threads or self.threads_each
        if not task._gpus:
            return Grant(threads)
        least = sorted(self._loads, key=self._loads.__getitem__)[: max(1, int(task._gpus))]
        share = Fraction(min(task._gpus, 1)).limit_denominator(1000)
        return Grant(threads, tuple(name for name in self._loads if name in least), share)

    def _add(self, grant: Grant, sign: int) -> None:
        self._free_threads -= sign * grant.threads
        for name in grant.devices:
            self._loads[name] += sign * grant.share
