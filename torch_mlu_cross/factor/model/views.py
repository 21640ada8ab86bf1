"""`View`: the residual of a camera, with the parts of it that the gauge and the starts look into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses


class Inputs(NamedTuple):
    pose: Tensor
    point: Tensor
    intrinsics: Tensor
    pixel: Tensor
    sensor: Tensor | None = None


@dataclass(frozen=True)
class View:
    """The pixel at which a camera at `pose + sensor` sees a point, less the measured one.

    Its model's symmetry includes scale. Whether a rig or a depth sensor measures that after all
    depends on the values and on what is fixed, and `solver/baselines.py` finds it out.

    Attributes:
        project: takes a point in the camera's frame, and the intrinsics.
        order: the `Inputs` by name, as the factor takes them: variables, and then data.
    """

    project: Callable[[Tensor, Tensor], Tensor]
    order: tuple[str, ...]

    def named(self, inputs: Sequence[Tensor]) -> Inputs:
        return Inputs(**dict(zip(self.order, inputs, strict=True)))

    def __call__(self, *tensors: Tensor) -> Tensor:
        inputs = self.named(tensors)
        predicted = self.project(in_camera(inputs), inputs.intrinsics)
        if len(predicted) != len(inputs.pixel):
            raise GraphError(
                f"reprojection: the model gives {len(predicted)} numbers for a point, and a pixel "
                f"has {len(inputs.pixel)}"
            )
        return predicted - inputs.pixel


def in_camera(inputs: Inputs) -> Tensor:
    """The point in the camera's own frame."""
    local = poses.to_local(inputs.pose, inputs.point)
    return local if inputs.sensor is None else poses.to_local(inputs.sensor, local)
