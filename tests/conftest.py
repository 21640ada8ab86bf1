import pytest
import torch


@pytest.fixture(autouse=True)
def same_start():
    torch.manual_seed(0)
    # Loading an Inductor kernel of torch 2.5 makes this thread alone flush subnormals.
    torch.set_flush_denormal(False)
