"""`use_backend` and `accelerate`."""

import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_mlu_cross import BackendError, accelerate, use_backend

from ..support import run_code
from .samples import FLOATS, assert_same_bits, random_call

cross = torch.ops.mlu.cross


def test_the_automatic_choice_goes_by_the_size_of_the_result(launches):
    cross(*torch.randn(2, 4, 3), 1)
    cross(*torch.ones(2, 5000, 3, dtype=torch.int32), 1)
    assert launches == []
    cross(torch.randn(100, 1, 3), torch.randn(1, 100, 3), 2)
    assert launches == [(100, 100, 3)]


def test_choices_nest_and_end_on_an_error(launches):
    small, large = torch.randn(4, 3), torch.randn(5000, 3)
    with pytest.raises(KeyError), use_backend("cpu"):
        with use_backend("aten"):
            cross(large, large, 1)
        cross(small, small, 1)
        raise KeyError
    cross(small, small, 1)
    assert launches == [(4, 3)]


def test_a_choice_belongs_to_its_thread(launches):
    with use_backend("cpu"), ThreadPoolExecutor(1) as pool:
        pool.submit(cross, *torch.randn(2, 4, 3), 1).result()
    assert launches == []


def test_a_choice_reaches_both_backwards_after_its_block_and_on_another_thread(launches):
    a, b = (torch.randn(4, 3, requires_grad=True) for _ in range(2))
    with use_backend("cpu"):
        loss = cross(a, b, 1).sum()
    with ThreadPoolExecutor(1) as pool:
        (grad,) = pool.submit(torch.autograd.grad, loss, a, create_graph=True).result()
    assert len(launches) == 3
    with use_backend("aten"):
        grad.sum().backward()
    assert len(launches) == 4


def test_a_named_back_end_never_falls_back():
    a = torch.ones(4, 3, dtype=torch.int32)
    with use_backend("cpu"), pytest.raises(BackendError, match=r"torch\.int32.*float16"):
        cross(a, a, 1)
    with pytest.raises(ValueError, match=r"'gpu'; choose from cpu"), use_backend("gpu"):
        pass


@pytest.mark.parametrize(
    ("setup", "env", "reason"),
    [
        ("sys.modules['numba'] = None", {}, "Numba does not import"),
        ("", {"NUMBA_DISABLE_JIT": "1"}, "NUMBA_DISABLE_JIT"),
        ("", {"NUMBA_CPU_NAME": "generic"}, "no float16 conversions"),
    ],
)
def test_without_the_kernel_the_op_is_right_and_the_name_says_why(setup, env, reason):
    done = run_code(
        f"""
        import sys, torch, torch_mlu_cross
        {setup}
        a, b = torch.randn(2, 5000, 3).half()
        assert torch.equal(torch.ops.mlu.cross(a, b, 1), torch.cross(a, b, 1))
        try:
            with torch_mlu_cross.use_backend("cpu"):
                torch.ops.mlu.cross(a, b, 1)
        except torch_mlu_cross.BackendError as error:
            print(error)
        """,
        env=env,
    )
    assert reason in done.stdout


def test_accelerate_catches_every_spelling_and_comes_off(launches):
    a, b = torch.randn(5000, 3, requires_grad=True), torch.randn(5000, 3)
    expected = torch.cross(a, b, 1)
    (expected_grad,) = torch.autograd.grad(expected, a, b)
    table = torch._C._dispatch_dump("aten::linalg_cross")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with accelerate():
            with accelerate():
                results = [torch.cross(a, b, 1), a.cross(b, 1)]
            results.append(torch.linalg.cross(a, b))
            assert_same_bits(torch.autograd.grad(results[0], a, b)[0], expected_grad)
    assert len(launches) == 4
    for result in results:
        assert_same_bits(result, expected)
    torch.cross(a, b, 1)
    assert len(launches) == 4
    assert torch._C._dispatch_dump("aten::linalg_cross") == table


def test_accelerate_leaves_the_rest_to_torch(launches):
    a, b = torch.randn(2, 5000, 3)
    whole = torch.randint(9, (5000, 3))
    expected = torch.cross(a, b, 1), torch.cross(whole, whole.flip(0), 1)
    with accelerate():
        assert_same_bits(torch.cross(a[:0], b[:0], 1), expected[0][:0])
        assert_same_bits(torch.cross(whole, whole.flip(0), 1), expected[1])
        with use_backend("aten"):
            assert_same_bits(cross(a, b, 1), expected[0])
        with pytest.raises(IndexError):
            torch.cross(a, b, 2)
    assert launches == []


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_accelerate_keeps_the_bits_of_small_calls_too(dtype):
    rng = random.Random(1)
    calls = [random_call(rng, dtype) for _ in range(30)]
    with accelerate():
        results = [torch.cross(*call) for call in calls]
    for result, call in zip(results, calls, strict=True):
        assert_same_bits(result, torch.cross(*call))


def test_derivatives_under_accelerate():
    from .test_derivatives import CHECKS, curved, ours, torchs

    x = torch.randn(2, 3, dtype=torch.float64)
    for name in ("dual", "hessian", "double backward"):
        expected = CHECKS[name](curved(torchs), x)
        with accelerate():
            for f in (ours, torchs):
                torch.testing.assert_close(CHECKS[name](curved(f), x), expected)


def test_accelerate_keeps_the_tangent_of_a_level_opened_as_compiled_graphs_do():
    a, b, tangent = torch.randn(3, 4, 3)
    level = torch._C._enter_dual_level()
    try:
        with accelerate():
            result = cross(torch._make_dual(a, tangent, level), b, 1)
        assert_same_bits(torch._unpack_dual(result, level)[1], torch.cross(tangent, b, 1))
    finally:
        torch._C._exit_dual_level(level=level)


def test_accelerate_may_come_and_go_while_another_thread_multiplies():
    a, b = torch.randn(2, 2000, 3)
    expected, stop = torch.cross(a, b, 1), threading.Event()

    def multiply():
        while not stop.is_set():
            assert torch.equal(torch.cross(a, b, 1), expected)
            assert torch.equal(cross(a[:4], b[:4], 1), expected[:4])

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(multiply)
        try:
            for _ in range(200):
                with accelerate():
                    torch.cross(a, b, 1)
        finally:
            stop.set()
        worker.result()
