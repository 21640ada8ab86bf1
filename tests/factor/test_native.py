"""What compiled code calls, against the same from Python."""

import time

import numba
import pytest

from torch_mlu_cross.factor.sparse import calls, compiled, signals
from torch_mlu_cross.factor.sparse.compiled import pointer


@numba.njit
def call_twice(function, listener):
    own = pointer(listener, 0)
    calls.call_python(own, function, (1, 2**40))
    calls.call_python(own, function, (-3, calls.nanoseconds()))


def test_compiled_code_calls_python_and_reads_its_clock():
    seen = []

    def note(*arguments):
        seen.append(arguments)

    before = time.perf_counter_ns()
    signals.listening(call_twice, id(note))
    assert seen[0] == (1, 2**40) and seen[1][0] == -3
    assert before < seen[1][1] < time.perf_counter_ns()


def test_what_python_raises_comes_out_and_nothing_more_is_called():
    seen = []

    def fail(*arguments):
        seen.append(arguments)
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        signals.listening(call_twice, id(fail))
    assert len(seen) == 1


def test_a_helper_is_compiled_once_and_gets_machine_code_only_inside_a_kernel():
    @compiled.helper
    def scaled(x, times):
        return x * times

    assert numba.njit(lambda x: scaled(x, 2) + scaled(x, 3))(1.5) == 7.5
    (only,) = scaled.overloads.values()
    assert not only.library.get_pointer_to_function(only.fndesc.mangled_name)
