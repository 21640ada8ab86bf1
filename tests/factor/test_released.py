"""What users saved with release 61b4163, or copied from its manual, still works."""

from pathlib import Path

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor.model import Factors, Model, kind_of

SAVED = Path(__file__).with_name("released")


def test_saved_poses_load():
    with torch.serialization.safe_globals([factor.Pose]):
        poses = torch.load(SAVED / "poses.pt", weights_only=torch.__version__ >= "2.6")
    assert poses["2-D"].vector().tolist() == [1, 2, 0.5]
    assert poses["3-D"].vector().tolist() == [[1, 2, 3, 0.125, 0.25, 0.5], [4, 5, 6, 0, 0, 1]]
    assert (poses["3-D"] - poses["3-D"]).vector().abs().max() < 1e-6


def test_saved_losses_arms_grids_and_imu_intervals_load():
    saved = torch.load(SAVED / "settings.pt", weights_only=False)
    assert saved["losses"] == [factor.Huber(2), factor.Cauchy(0.5)]
    assert saved["arm"].positions([torch.pi / 2])[-1].tolist() == pytest.approx([0, 2, 0])
    assert saved["grid"].distance([0.5, 0.5]).item() == pytest.approx(0.5)
    assert saved["imu"].motion.t.tolist() == [0.5, 0, 0]


def test_a_model_written_as_that_manual_had_it():
    graph = factor.Graph()
    x = graph.add_poses(1, dim=3)
    kind_of(x, "altitude: pose", is_pose=True, dim=3)
    altitude = Model("altitude", lambda pose, measured: pose[2:3] - measured)
    graph.add(factor.prior(x, factor.Pose.identity(3)), sigmas=1)
    graph.add(Factors(altitude, [x], 1, {"measured": (4.0, ())}), sigmas=1)
    assert graph.optimize()[x].t[0, 2] == pytest.approx(2)
    for wrong in ({"is_pose": False}, {"dim": 2}):
        with pytest.raises(factor.GraphError, match="3-D poses"):
            kind_of(x, "altitude: pose", **wrong)
