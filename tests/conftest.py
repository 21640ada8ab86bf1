import pytest
import torch

from torch_mlu_cross.tensor_orch.logical.config import config


@pytest.fixture(autouse=True)
def same_start():
    torch.manual_seed(0)
    # Loading an Inductor kernel of torch 2.5 makes this thread alone flush subnormals.
    torch.set_flush_denormal(False)


@pytest.fixture(autouse=True)
def no_functions_from_other_tests(monkeypatch):
    """A configuration takes the name of any function that has been defined for a section."""
    monkeypatch.setattr(config, "_defined", {k: set(x) for k, x in config._defined.items()})
