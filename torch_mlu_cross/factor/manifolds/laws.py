"""The laws that the solver relies on a manifold to keep."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from .custom import as_space
from .groups import Transform
from .protocol import Manifold, Space

# The points tried by default lie at these distances from the identity, along random steps.
_DISTANCES = (0.0, 1e-9, 1e-4, 0.1, 0.5, 1.0)
# Short enough to stay where `local` can invert `retract`.
_STEP = 0.1


def check_manifold(manifold: Manifold, points: Any = None) -> None:
    """Check that a manifold's methods fit each other, and that their derivatives are right.

    Args:
        points: (n, size) values at which to check. By default they lie within a unit step of the
            identity, in float64. Pass the awkward ones too, such as a half turn.

    Raises:
        GraphError: names the first law that is broken, and where.
    """
    space, generator = as_space(manifold), torch.Generator().manual_seed(0)

    def steps_from(x: Tensor) -> Tensor:
        steps = torch.randn(space.zero_step(x).shape, generator=generator, dtype=torch.float64)
        return (steps / steps.norm(dim=0)).to(x)

    with torch.inference_mode(False):
        if points is None:
            x = space.identity()[:, None].repeat(1, 4 * len(_DISTANCES))
            away = space.retract(x, steps_from(x) * x.new_tensor(_DISTANCES).repeat(4))
            x = torch.cat([x[:, :1], away], 1)
        else:
            given = space.accept(points, "points")
            given = given.vector() if isinstance(given, Transform) else given
            x = space.normalized(given.detach().reshape(-1, space.size).T.clone())
        # Half the digits: a slip in a formula costs more, and rounding less.
        tolerance = torch.finfo(x.dtype).eps ** 0.5 * x.abs().amax(0).clamp(min=1.0)
        for law, error in _errors(space, x, _STEP * steps_from(x)):
            worst = error.detach().flatten(0, -2).abs().amax(0)
            for at in (~(worst <= tolerance)).nonzero().flatten().tolist():
                raise GraphError(
                    f"{space} break the law that {law}: it is off by {float(worst[at]):.3g} "
                    f"at x = {x[:, at].tolist()}"
                )


def steps_can_keep(space: Space, entries: list[int]) -> bool:
    """Whether a step that is zero in these entries leaves the stored numbers there as they are."""
    if space.size != space.tangent_size:
        return False
    generator = torch.Generator().manual_seed(0)
    away, step = _STEP * torch.randn(2, space.size, 8, generator=generator, dtype=torch.float64)
    step[entries] = 0
    x = space.retract(space.identity()[:, None].expand_as(away), away)
    return torch.allclose(space.retract(x, step)[entries], x[entries], rtol=1e-9, atol=1e-12)


def _errors(space: Space, x: Tensor, step: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each law, and what it says is zero. `local` compares points, as one may have two forms."""
    zero, y = space.zero_step(x), space.retract(x, step)
    yield "local(x, x) is zero", space.local(x, x)
    yield "retract(x, 0) is x", space.local(x, space.retract(x, zero))
    yield "local(x, retract(x, step)) is step", space.local(x, y) - step
    back = space.retract(y, space.local(y, x))
    yield "retract(y, local(y, x)) is x", space.local(x, back)

    pull = torch.func.vjp(lambda step: space.local(x, space.retract(x, step)), zero)[1]
    eye = torch.eye(len(zero), dtype=x.dtype, device=x.device)[..., None].expand(-1, *zero.shape)
    derivative = "autograd's derivative of local(x, retract(x, step)) at step 0 is the identity"
    yield derivative, torch.vmap(pull)(eye)[0] - eye

    if space.has_between:
        identity = space.identity().to(x)[:, None].expand_as(x)
        yield "between(x, x) is the identity", space.local(identity, space.between(x, x))
        yield "between(identity, x) is x", space.local(x, space.between(identity, x))
