import contextvars

import pytest

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch.physical.cluster import LOOPBACK_CLUSTER


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def dask_client():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_CLUSTER) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module", params=["serial", "threads", "processes", "dask"])
def anywhere(request):
    """A runtime without a cache on each executor, whose workers last for the module."""
    executor = request.getfixturevalue("dask_client") if request.param == "dask" else request.param
    runtime, elsewhere = orch.Runtime(None, executor, workers=2), contextvars.copy_context()
    runtime.name = request.param
    # Entered in a context of its own, so that it does not serve the other tests' `node.run()`.
    yield elsewhere.run(runtime.__enter__)
    elsewhere.run(runtime.__exit__)
