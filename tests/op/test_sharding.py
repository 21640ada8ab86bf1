"""The op on DTensors, in two processes that talk over loopback."""

import itertools
import sys

import pytest
import torch

from ..support import run_code
from .samples import assert_same_bits


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback interface")
def test_two_ranks(tmp_path):
    # DTensor is imported before the package here. The tests of ONNX and Inductor have it after.
    run_code(
        f"""
        import torch, torch.distributed.tensor, torch_mlu_cross
        from tests.op.test_sharding import one_rank
        torch.multiprocessing.start_processes(
            one_rank, ({(tmp_path / "store").as_uri()!r},), nprocs=2, start_method="fork"
        )
        """,
        env={"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
    )


def one_rank(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh, cross = init_device_mesh("cpu", (2,)), torch.ops.mlu.cross

    def spread(x, placement):
        return distribute_tensor(x.detach(), mesh, [placement]).requires_grad_(x.requires_grad)

    # Uneven shards, broadcasting, and shards that cut the vectors themselves.
    placements = [Replicate(), Shard(0), Shard(1), Shard(2)]
    for shape, pair in itertools.product(
        [(5, 3, 4), (1, 3, 4)], itertools.product(*[placements] * 2)
    ):
        inputs = [
            torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (shape, (5, 3, 4))
        ]
        sharded = list(map(spread, inputs, pair))
        actual, expected = cross(*sharded, -2).full_tensor(), torch.cross(*inputs, -2)
        assert_same_bits(actual, expected)
        (actual.square().sum() + expected.square().sum()).backward()
        for x, whole in zip(sharded, inputs, strict=True):
            torch.testing.assert_close(x.grad.full_tensor(), whole.grad)

    a, b = torch.randn(6, 3), torch.randn(6, 3)
    rows, others, one = spread(a, Shard(0)), spread(b, Shard(0)), spread(b[:1], Replicate())
    with CommDebugMode() as traffic:
        assert cross(rows, others, 1).placements == cross(rows, one, 1).placements == (Shard(0),)
    assert traffic.get_total_counts() == 0

    # Each shard is (3, 3), in which a missing dim would mean the other axis.
    # The collectives of torch 2.5 fail in inference mode.
    for mode in [torch.no_grad] + [torch.inference_mode] * (torch.__version__ >= "2.13"):
        with mode():
            result = cross(spread(a, Shard(0)), spread(b, Shard(0)))
            assert_same_bits(result.full_tensor(), torch.cross(a, b, 1))
    torch.distributed.destroy_process_group()
