"""Gauss-Newton on factor graphs, in torch.

graph = factor.read("sphere2500.g2o")
result = graph.optimize()
result.cost, result[graph.poses].t
"""

import sys

from .errors import FileFormatError, GraphError, UnderconstrainedError
from .factors.arm import Arm
from .factors.camera import reprojection
from .factors.collision import collision, self_collision
from .factors.control import dynamics, linear_dynamics, quadratic_cost
from .factors.custom import custom
from .factors.distance_grid import DistanceGrid
from .factors.geometry import between, prior
from .factors.navigation import bias_walk, gps, imu
from .factors.planning import joint_limits, reach, smoothness, speed_limit
from .factors.preintegration import Preintegrated, Preintegrator, preintegrate
from .factors.sightings import bearing_only, bearing_range, landmark_position, range_only
from .formats import read, write, write_kitti, write_tum
from .graph import Graph
from .manifolds.directions import S2
from .manifolds.laws import check_manifold
from .manifolds.protocol import Manifold
from .manifolds.rotations import SO2, SO3, Rotation
from .manifolds.similarities import Sim3, Similarity
from .model.factors import Factors
from .model.losses import Cauchy, DynamicCovarianceScaling, GemanMcClure, Huber, Tukey
from .model.values import Values
from .model.variables import Variables
from .online.estimate import Estimate
from .online.smoother import Smoother
from .pose import Pose
from .problem.linear_system import BlockRowMatrix, LinearSystem
from .result import Result

# Pickles name a class's module, and those that the first release saved name these.
for _old, _moved in {"arm": Arm, "distance_grid": DistanceGrid, "losses": Huber}.items():
    sys.modules[f"{__name__}.{_old}"] = sys.modules[_moved.__module__]

__all__ = [
    "S2",
    "SO2",
    "SO3",
    "Arm",
    "BlockRowMatrix",
    "Cauchy",
    "DistanceGrid",
    "DynamicCovarianceScaling",
    "Estimate",
    "Factors",
    "FileFormatError",
    "GemanMcClure",
    "Graph",
    "GraphError",
    "Huber",
    "LinearSystem",
    "Manifold",
    "Pose",
    "Preintegrated",
    "Preintegrator",
    "Result",
    "Rotation",
    "Sim3",
    "Similarity",
    "Smoother",
    "Tukey",
    "UnderconstrainedError",
    "Values",
    "Variables",
    "bearing_only",
    "bearing_range",
    "between",
    "bias_walk",
    "check_manifold",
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
    "range_only",
    "reach",
    "read",
    "reprojection",
    "self_collision",
    "smoothness",
    "speed_limit",
    "write",
    "write_kitti",
    "write_tum",
]
