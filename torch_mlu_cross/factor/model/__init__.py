"""What a graph is made of: variables, models of factors, their data, noise and losses."""

from ..errors import GraphError
from ..manifolds.vectors import Vectors
from ..pose import Poses
from .factors import Factors
from .model import Model
from .variables import VariablesLike, space_of

__all__ = ["Factors", "Model", "kind_of"]


def kind_of(
    variables: VariablesLike, what: str, is_pose: bool | None = None, dim: int | None = None
) -> None:
    """`space_of`, as the first release's manual had users call it in a model of their own."""
    family = {None: None, True: Poses, False: Vectors}[is_pose]
    space = space_of(variables, what, family)
    if dim not in (None, space.world_dim if isinstance(space, Poses) else space.size):
        raise GraphError(f"{what} must have {dim} dimensions; these are {space}")
