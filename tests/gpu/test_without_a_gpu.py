"""What can be checked of the device code on a machine that has none."""

import importlib.metadata
import importlib.util
import re

import numpy
import pytest
import torch

from torch_mlu_cross import BackendError, use_backend
from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.cli import main
from torch_mlu_cross.tensor_orch.physical import codec

from ..mlu.test_dispatch import needs_python_device
from ..support import run_code, run_python

needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is not installed"
)
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def passed(*arguments, env=None):
    printed = run_python(
        "-m", "pytest", "-q", "--tb=short", "-m", "not cuda", *arguments, env=env
    ).stdout
    assert "skipped" not in printed
    return int(re.search(r"(\d+) passed", printed)[1])


def interpreter_is_broken():
    return importlib.metadata.version("triton").startswith("3.1.") and numpy.__version__ >= "2"


@needs_triton
def test_the_back_end_in_the_interpreter():
    if interpreter_is_broken():
        info = run_python("-m", "torch_mlu_cross", "info", env={"TRITON_INTERPRET": "1"})
        assert "gives wrong results with NumPy" in info.stdout
        pytest.skip("this Triton's interpreter needs NumPy 1")
    assert passed("tests/gpu/test_triton.py", env={"TRITON_INTERPRET": "1"}) > 35


@needs_triton
def test_an_interpreter_that_stores_nothing_is_refused():
    code = """
        import torch_mlu_cross
        from torch_mlu_cross.backends import triton
        triton._launch = lambda *arguments: None
        torch_mlu_cross.use_backend("triton").__enter__()
    """
    assert "wrong results" in run_code(code, env={"TRITON_INTERPRET": "1"}, status=1).stderr


@needs_triton
def test_the_interpreter_can_first_be_named_inside_a_transform():
    if interpreter_is_broken():
        pytest.skip("this Triton's interpreter needs NumPy 1")
    code = """
        import torch, torch_mlu_cross
        def total(a):
            with torch_mlu_cross.use_backend("triton"):
                return torch.ops.mlu.cross(a, torch.tensor([1.0, 2, 3]), 0).sum()
        print(torch.func.grad(total)(torch.ones(3)).tolist())
    """
    assert run_code(code, env={"TRITON_INTERPRET": "1"}).stdout.strip() == "[-1.0, 2.0, -1.0]"


@needs_python_device
def test_the_package_on_a_stand_in_device():
    assert passed("-p", "tests.gpu.python_device_plugin", "tests/gpu/test_devices.py") == 7


@needs_no_gpu
def test_without_a_device_it_says_why(capsys):
    with pytest.raises(BackendError, match=r"TRITON_INTERPRET=1|\[triton\]"), use_backend("triton"):
        pass
    assert main(["bench", "--device", "cuda"]) == 1 and "no CUDA device" in capsys.readouterr().err


def test_triton_is_not_imported_until_it_is_named():
    run_code("""
        import sys, torch, torch_mlu_cross
        torch.ops.mlu.cross(torch.ones(3), torch.ones(3))
        # An old torch imports Dynamo for the first call, and Dynamo imports Triton.
        assert "triton" not in sys.modules or torch.__version__ < (2, 13)
        assert "torch_mlu_cross.backends.triton_kernels" not in sys.modules
    """)


@needs_no_gpu
def test_a_tensor_cached_on_an_absent_device_is_explained(tmp_path, monkeypatch):
    node, encode = orch.define(lambda: torch.ones(2))(), codec.encode
    with monkeypatch.context() as patch:
        patch.setattr(codec, "encode", lambda value: encode(value).replace(b'"cpu"', b'"cuda:0"'))
        patch.setattr(codec, "decode", lambda data: torch.ones(2))
        orch.Runtime(tmp_path).run(node)
    with pytest.warns(UserWarning, match="computed on cuda:0, which cannot be used here"):
        assert orch.Runtime(tmp_path).run(node).computed == 1
