"""Gauss-Newton on factor graphs, in torch.

graph = factor.read("sphere2500.g2o")
result = graph.optimize()
result.cost, result[graph.poses].t
"""

from .arm import Arm
from .block_rows import BlockRowMatrix
from .distance_grid import DistanceGrid
from .errors import FileFormatError, GraphError, UnderconstrainedError
from .factors.camera import reprojection
from .factors.control import dynamics, linear_dynamics, quadratic_cost
from .factors.custom import custom
from .factors.geometry import bearing_range, between, landmark_position, prior
from .factors.navigation import Preintegrated, gps, imu, preintegrate
from .factors.planning import collision, joint_limits, reach, smoothness, speed_limit
from .formats import read, write, write_kitti, write_tum
from .graph import Graph
from .losses import Cauchy, Huber
from .model import Factors
from .pose import Pose
from .result import LinearSystem, Result
from .variables import Values, Variables

__all__ = [
    "Arm",
    "BlockRowMatrix",
    "Cauchy",
    "DistanceGrid",
    "Factors",
    "FileFormatError",
    "Graph",
    "GraphError",
    "Huber",
    "LinearSystem",
    "Pose",
    "Preintegrated",
    "Result",
    "UnderconstrainedError",
    "Values",
    "Variables",
    "bearing_range",
    "between",
    "collision",
    "custom",
    "dynamics",
    "gps",
    "imu",
    "joint_limits",
    "landmark_position",
    "linear_dynamics",
    "preintegrate",
    "prior",
    "quadratic_cost",
    "reach",
    "read",
    "reprojection",
    "smoothness",
    "speed_limit",
    "write",
    "write_kitti",
    "write_tum",
]
