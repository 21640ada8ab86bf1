import pytest

from torch_mlu_cross import tensor_orch as orch

from .machines import Cluster, kept


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def dask_cluster(tmp_path_factory):
    """Two `dask worker` processes in folders of their own. One has two make-believe GPUs."""
    pytest.importorskip("distributed")
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start("plain")
        cluster.start("rich", "--resources", "GPU=2 CPU=3", CUDA_VISIBLE_DEVICES="4,7")
        cluster.client.wait_for_workers(2)
        yield cluster


@pytest.fixture(scope="package")
def dask_client(dask_cluster):
    return dask_cluster.client


@pytest.fixture(scope="package")
def processes():
    """A runtime without a cache whose two worker processes last, as each takes seconds to start."""
    with kept(orch.Runtime(None, "processes", workers=2)) as runtime:
        runtime.name = "processes"
        yield runtime


@pytest.fixture(scope="module", params=["serial", "threads", "processes", "dask"])
def anywhere(request):
    """A runtime without a cache on each executor."""
    if request.param == "processes":
        yield request.getfixturevalue("processes")
        return
    executor = request.getfixturevalue("dask_client") if request.param == "dask" else request.param
    with kept(orch.Runtime(None, executor, workers=2)) as runtime:
        runtime.name = request.param
        yield runtime


@pytest.fixture(params=["processes", "dask"])
def apart(request):
    """The same, on the executors whose workers are other processes."""
    if request.param == "processes":
        return request.getfixturevalue("processes")
    runtime = orch.Runtime(None, request.getfixturevalue("dask_client"))
    runtime.name = "dask"
    return runtime
