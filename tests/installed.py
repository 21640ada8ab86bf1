"""Uses all three parts of an installed copy. `make wheel` runs it; it needs no pytest or extra."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import torch_mlu_cross
from torch_mlu_cross import tensor_orch as orch

CHECKOUT = Path(__file__).resolve().parent.parent
package = Path(torch_mlu_cross.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not an installed copy"
assert (package / "py.typed").exists()

a, b = torch.randn(2, 10_000, 3)
with torch_mlu_cross.use_backend("cpu"):
    assert torch.equal(torch.ops.mlu.cross(a, b, -1), torch.cross(a, b, -1))
with torch_mlu_cross.use_backend("bangpy-sim"):
    torch.testing.assert_close(torch.ops.mlu.cross(a, b, -1), torch.cross(a, b, -1))


@orch.define
def square(x):
    return x * x


with tempfile.TemporaryDirectory() as folder:
    graph = Path(folder, "sphere.g2o")
    example = [CHECKOUT / "examples/pose_graph.py", "--size", "10", "--output", graph]
    subprocess.run([sys.executable, *example], check=True, stdout=subprocess.DEVNULL)
    command = Path(sys.executable).with_name("torch-mlu-cross")
    report = json.loads(subprocess.check_output([command, "solve", graph, "--json"]))
    assert report["converged"] and report["cost"] < report["initial_cost"] / 10

    with orch.Runtime(cache=folder, executor="processes", workers=1):
        cold, warm = (square(orch.Dim("x", range(4))).run() for _ in range(2))
    assert warm.tensor.tolist() == [0, 1, 4, 9] and (cold.computed, warm.computed) == (4, 0)

print(f"the op, solve and a sweep ran from {package}, on torch {torch.__version__}")
