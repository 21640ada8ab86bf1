"""The grid that the Triton back end would give an MLU, for tensors on any device."""

from types import SimpleNamespace

import torch

from torch_mlu_cross.backends import triton


def launch_as_on_an_mlu(monkeypatch, clusters, cores):
    card = SimpleNamespace(cluster_count=clusters, core_num_per_cluster=cores)
    module = SimpleNamespace(get_device_properties={1: card}.get)
    real, on_grid = torch.get_device_module, triton._on_grid
    monkeypatch.setattr(torch, "get_device_module", lambda d: module if d == "mlu" else real(d))
    mlu = SimpleNamespace(type="mlu", index=1)
    monkeypatch.setattr(triton, "_on_grid", lambda kernel, lanes, _: on_grid(kernel, lanes, mlu))
