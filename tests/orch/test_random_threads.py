"""Cells on threads never keep each other's random numbers."""

import random
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim

from .machines import wait_until
from .test_bad_cells import tries

GENERATORS = {
    "torch": (torch.manual_seed, lambda: torch.rand(()).item()),
    "numpy": (lambda k: np.random.seed(k), lambda: np.random.rand()),  # noqa: NPY002
    "random": (lambda k: random.seed(k), lambda: random.random()),
}
SEEDS = Dim("k", range(6))


def on_threads(node):
    return orch.Runtime(executor="threads", workers=3).run(node)


@pytest.mark.parametrize("name", GENERATORS)
def test_cells_that_seed_a_global_generator_get_their_own_numbers_and_a_warning(name):
    seed, draw = GENERATORS[name]

    @orch.define(ignore=["seed", "draw"])
    def cell(k):
        seed(k)
        return sum((time.sleep(0.01), draw())[1] for _ in range(3))

    expected = [cell.function(k) for k in range(6)]
    with pytest.warns(UserWarning, match="cell draws from a global random generator"):
        assert on_threads(cell(SEEDS)).tensor.tolist() == expected
    assert (warm := cell(SEEDS).run()).hits == 6 and warm.tensor.tolist() == expected


@pytest.mark.filterwarnings("ignore:.*To run them at once")
@pytest.mark.parametrize("size", [3, 10**6])
def test_a_cell_that_is_run_again_does_not_see_what_it_changed(size):
    @orch.define
    def cell(data):
        data += 1
        return (torch.rand(()), time.sleep(0.03), float(data[0]))[2]

    node = cell(orch.define(np.full)(size, SEEDS))
    assert on_threads(node).tensor.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_cell_that_restores_the_generator_is_seen_too():
    @orch.define
    def cell(k):
        with torch.random.fork_rng([]):
            torch.manual_seed(k)
            return sum((time.sleep(0.01), torch.rand(()).item())[1] for _ in range(3))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert on_threads(cell(SEEDS)).tensor.tolist() == [cell.function(k) for k in range(6)]


@orch.define
def in_a_block(k):
    with orch.seeded(k):
        return sum((time.sleep(0.02), torch.rand(()).item())[1] for _ in range(2))


def test_waiting_for_a_seeded_block_is_warned_of():
    with pytest.warns(UserWarning, match="cells of in_a_block wait for each other"):
        found = on_threads(in_a_block(SEEDS)).tensor.tolist()
    assert found == [in_a_block.function(k) for k in range(6)]


@pytest.mark.filterwarnings("ignore:.*To run them at once")
def test_a_seeded_block_is_safe_from_another_function_that_draws():
    noise = orch.define(lambda k: [(time.sleep(0.005), torch.rand(()))[1] for _ in range(9)] and 0)
    node = orch.define(lambda x, y: x + y)(in_a_block(SEEDS), noise(SEEDS))
    assert on_threads(node).tensor.tolist() == [in_a_block.function(k) for k in range(6)]


@pytest.mark.filterwarnings("error")
def test_cells_with_generators_of_their_own_run_at_once_and_only_once():
    @orch.define
    def cell(k):
        count = tries(".", k)
        tries(".", "all")
        wait_until(lambda: Path("tries all").stat().st_size >= 3)
        return count + 0 * torch.rand((), generator=torch.Generator().manual_seed(k)).item()

    assert on_threads(cell(SEEDS)).tensor.tolist() == [1] * 6
