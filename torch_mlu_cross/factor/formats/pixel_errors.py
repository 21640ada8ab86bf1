"""How far each of a scene's observations is from where its point projects."""

import numpy as np
import torch

from ..graph import Graph, contents_of
from ..model.values import Values, snapshot_of
from ..model.views import View


def pixel_errors(graph: Graph, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """The `FactorBatch.origin` of all reprojections, and their errors, whatever noise or loss."""
    # It loads the compiler, which importing the package must not.
    from ..compiler.mapping import mapped

    contents, given = contents_of(graph), snapshot_of(values)
    form = contents.working_format(given)
    origins, errors = [np.zeros((2, 0), np.int64)], [np.zeros(0)]
    with torch.no_grad():
        state = contents.state(given, form)
        for batch in contents.store.read(form, contents.rosters):
            if isinstance(batch.model.residual, View):
                residuals = mapped(batch.model.residual, *batch.gather(state), *batch.data)
                origins.append(batch.origin)
                errors.append(np.linalg.norm(residuals[:, 0].cpu().numpy(), axis=0))
    return np.concatenate(origins, 1), np.concatenate(errors)
