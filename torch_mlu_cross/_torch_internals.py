"""The one home of torch's private names."""

import torch
from torch.utils._pytree import register_pytree_node as register_pytree_node

# The classes of `torch.ops.aten.add` and of `torch.ops.aten.add.Tensor`.
OP_TYPES = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))
