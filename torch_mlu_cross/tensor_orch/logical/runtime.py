"""`Runtime`: where cells are cached and run."""

from typing import Any, overload

from ..errors import SweepError
from ..physical.engine import Engine
from ..physical.node import Node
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
    def run(self, node: Node) -> Any: ...
    def run(self, node: TensorNode | Node) -> Any:
        """The `Result` of a tensor node, or the value of a physical one.

        Raises:
            CellError: a cell failed. Those that finished are in the cache.
            CacheError: the cache cannot be opened or written.
        """
        if not isinstance(node, TensorNode | Node):
            raise SweepError(
                f"run takes the call of a defined function, not a {type(node).__name__}"
            )
        return node._run_on(self) if isinstance(node, TensorNode) else self._compute_one(node)
