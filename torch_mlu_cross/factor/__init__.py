"""Gauss-Newton on factor graphs, in torch.

graph = factor.read("sphere2500.g2o")
result = graph.optimize()
result.cost, result[graph.poses].t
"""

from .block_rows import BlockRowMatrix
from .errors import FileFormatError, GraphError, UnderconstrainedError
from .factors.custom import custom
from .factors.geometry import bearing_range, between, landmark_position, prior
from .formats import read, write, write_kitti, write_tum
from .graph import Graph
from .losses import Cauchy, Huber
from .model import Factors
from .pose import Pose
from .result import LinearSystem, Result
from .variables import Values, Variables

__all__ = [
    "BlockRowMatrix",
    "Cauchy",
    "Factors",
    "FileFormatError",
    "Graph",
    "GraphError",
    "Huber",
    "LinearSystem",
    "Pose",
    "Result",
    "UnderconstrainedError",
    "Values",
    "Variables",
    "bearing_range",
    "between",
    "custom",
    "landmark_position",
    "prior",
    "read",
    "write",
    "write_kitti",
    "write_tum",
]
