"""Camera models. Each takes a point in the camera's frame, and intrinsics, to a pixel.

The names, the order of the intrinsics and the formulas are COLMAP's, but for the stereo pair.
Tensors have their components first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import so3

_Named = dict[str, Tensor]


@dataclass(frozen=True)
class Lens:
    """`focal * distort(flatten(point)) + centre`.

    Attributes:
        parameters: the names of the intrinsics, in their order.
        flatten: from a point to the image plane.
        distort: takes a point of that plane, and the intrinsics by name.
    """

    parameters: tuple[str, ...]
    flatten: Callable[[Tensor], Tensor]
    distort: Callable[[Tensor, _Named], Tensor]

    @property
    def pixel_size(self) -> int:
        return 3 if "baseline" in self.parameters else 2

    def __call__(self, point: Tensor, intrinsics: Tensor) -> Tensor:
        named = dict(zip(self.parameters, intrinsics.unbind(), strict=True))
        focals = 1 if "f" in named else 2
        pixel = intrinsics[:focals] * self.distort(self.flatten(point), named)
        if "cx" in named:
            pixel = pixel + intrinsics[focals : focals + 2]
        if "baseline" in named:
            disparity = named["fx"] * named["baseline"] / point[2]
            return torch.stack([pixel[0], pixel[0] - disparity, pixel[1]])
        return pixel


def lens_named(name: Any) -> Lens:
    """In capitals or not."""
    if not isinstance(name, str) or name.upper() not in LENSES:
        raise GraphError(
            f"the camera model {name!r} is not built in; choose from {', '.join(LENSES)}, or give "
            "reprojection a projection function of your own"
        )
    return LENSES[name.upper()]


def perspective(point: Tensor) -> Tensor:
    return point[:2] / point[2]


def _equidistant(point: Tensor) -> Tensor:
    """As far from the centre as the ray's angle from the axis, which may pass a right angle."""
    square, z = so3.dot(point[:2], point[:2]), point[2:]
    axial = square < 1e-6 * z * z.abs()
    radius, depth = square.masked_fill(axial, 1.0).sqrt(), z.masked_fill(~axial, 1.0)
    series = (1 + _series(square / depth**2, [-1 / 3, 1 / 5])) / depth
    return point[:2] * torch.where(axial, series, radius.atan2(z) / radius)


def _series(square: Tensor, coefficients: Sequence[Any]) -> Tensor:
    """c1 s + c2 s^2 + ..., of at least one term."""
    total = square * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = square * (coefficient + total)
    return total


def _radial(p: Tensor, named: _Named) -> Tensor:
    terms = [value for name, value in named.items() if name[0] == "k"]
    return (1 + _series(so3.dot(p, p), terms)) * p if terms else p


def _tangential(p: Tensor, along_x: Tensor, along_y: Tensor) -> Tensor:
    """The shift that a tilted lens gives."""
    tilt = torch.stack([along_x, along_y])
    return so3.dot(p, p) * tilt + 2 * so3.dot(p, tilt) * p


def _opencv(p: Tensor, named: _Named) -> Tensor:
    return _radial(p, named) + _tangential(p, named["p2"], named["p1"])


def _rational(p: Tensor, named: _Named) -> Tensor:
    above, below = (
        1 + _series(so3.dot(p, p), [named[f"k{n}"] for n in own]) for own in ("123", "456")
    )
    return above / below * p + _tangential(p, named["p2"], named["p1"])


def _thin_prism(p: Tensor, named: _Named) -> Tensor:
    return _opencv(p, named) + so3.dot(p, p) * torch.stack([named["sx1"], named["sy1"]])


def _radial_then_thin_prism(p: Tensor, named: _Named) -> Tensor:
    p = _radial(p, named)
    prism = [torch.stack([named[x], named[y]]) for x, y in (("s0", "s2"), ("s1", "s3"))]
    return p + _tangential(p, named["p0"], named["p1"]) + _series(so3.dot(p, p), prism)


def _field_of_view(p: Tensor, named: _Named) -> Tensor:
    """The radius r becomes atan(2 r tan(omega / 2)) / omega.

    Near zero the series are COLMAP's, signs and all, since its models were fitted with those.
    """
    square, omega = so3.dot(p, p), named["omega"]
    narrow, central = omega**2 < 1e-4, square < 1e-4
    angle, radius = omega.masked_fill(narrow, 1.0), square.masked_fill(central, 1.0).sqrt()
    slope = 2 * (angle / 2).tan()
    bent = torch.where(central, slope - square * slope**3 / 3, (radius * slope).atan() / radius)
    return p * torch.where(narrow, 1 + omega**2 * (square / 3 - 1 / 12), bent / angle)


def _lens(parameters: str, flatten: Any, distort: Any = _radial) -> Lens:
    return Lens(tuple(parameters.split()), flatten, distort)


LENSES = {
    "SIMPLE_PINHOLE": _lens("f cx cy", perspective),
    "PINHOLE": _lens("fx fy cx cy", perspective),
    "SIMPLE_RADIAL": _lens("f cx cy k", perspective),
    "RADIAL": _lens("f cx cy k1 k2", perspective),
    "OPENCV": _lens("fx fy cx cy k1 k2 p1 p2", perspective, _opencv),
    "FULL_OPENCV": _lens("fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6", perspective, _rational),
    "FOV": _lens("fx fy cx cy omega", perspective, _field_of_view),
    "SIMPLE_FISHEYE": _lens("f cx cy", _equidistant),
    "FISHEYE": _lens("fx fy cx cy", _equidistant),
    "SIMPLE_RADIAL_FISHEYE": _lens("f cx cy k", _equidistant),
    "RADIAL_FISHEYE": _lens("f cx cy k1 k2", _equidistant),
    "OPENCV_FISHEYE": _lens("fx fy cx cy k1 k2 k3 k4", _equidistant),
    "THIN_PRISM_FISHEYE": _lens("fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1", _equidistant, _thin_prism),
    "RAD_TAN_THIN_PRISM_FISHEYE": _lens(
        "fx fy cx cy k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3", _equidistant, _radial_then_thin_prism
    ),
    "STEREO": _lens("fx fy cx cy baseline", perspective),
}
# With no model named, the number of intrinsics chooses one of these. The first is Bundler's.
BY_SIZE = {3: _lens("f k1 k2", perspective), 6: _lens("fx fy cx cy k1 k2", perspective)}
