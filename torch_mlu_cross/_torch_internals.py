"""The one home of torch's private names."""

import torch

# The classes of `torch.ops.aten.add` and of `torch.ops.aten.add.Tensor`.
OP_TYPES = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))
