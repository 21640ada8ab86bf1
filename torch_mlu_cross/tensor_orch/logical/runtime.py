"""`Runtime`: where cells are cached and run."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

from ..errors import SweepError
from ..physical.engine import Engine
from ..physical.node import Node
from . import running
from .dry_run import DryRun
from .result import Result
from .tensor_node import TensorNode


class Runtime(Engine):
    """Runs nodes. Inside its `with` block it keeps its workers, and serves `node.run()` too.

    Args:
        cache: a folder on a local disk, or None for no cache.
        executor: "serial", "threads", "processes", "dask" for a cluster on this machine, or a
            `distributed.Client` for yours.
        workers: how many threads or processes. The default is torch's number of threads.
        keep_going: after a cell fails, compute all that do not need it instead of raising.
        progress: by default, shown on a terminal once a run has taken two seconds.
        allow_pickle: whether to load cached values that are not tensors, arrays or plain
            containers. Unpickling runs code, so turn it off for a cache that you do not trust.
    """

    @overload
    def run(self, node: TensorNode) -> Result: ...
    @overload
    def run(self, node: Sequence[TensorNode]) -> list[Result]: ...
    @overload
    def run(self, node: Mapping[str, TensorNode]) -> dict[str, Result]: ...
    @overload
    def run(self, node: Node) -> Any: ...
    def run(self, node: Any) -> Any:
        """The `Result` of a tensor node, or the value of a physical one.

        A list or a dict of tensor nodes is one run, which gives a list or a dict of results. The
        `hits`, `computed` and `failures` of each are those of the whole run.

        Raises:
            CellError: a cell failed. Those that finished are in the cache.
            CacheError: the cache cannot be opened or written.
        """
        if isinstance(node, Node):
            return self._compute_one(node)
        return self._results(node, compute=True)

    def dry_run(self, node: TensorNode | Sequence[TensorNode] | Mapping[str, TensorNode]) -> DryRun:
        """Count the hits and misses that `run` would have, and say why each miss is one."""
        return running.dry_run(self, _listed(node))

    def finished(self, node: Any) -> Any:
        """As `run`, but with only the cells that the cache has now. The others are NaN.

        It computes nothing and waits for nothing, so it may be called while another process runs.
        """
        return self._results(node, compute=False)

    def _results(self, node: Any, compute: bool) -> Any:
        found = running.results(self, _listed(node), compute)
        if isinstance(node, Mapping):
            return dict(zip(node, found, strict=True))
        return found[0] if isinstance(node, TensorNode) else found


def _listed(nodes: Any) -> list[TensorNode]:
    nodes = list(nodes.values()) if isinstance(nodes, Mapping) else nodes
    nodes = list(nodes) if isinstance(nodes, list | tuple) else [nodes]
    for node in nodes:
        if not isinstance(node, TensorNode):
            raise SweepError(
                f"run takes the call of a defined function, not a {type(node).__name__}"
            )
    return nodes
