"""A graph that is too large is refused early, and long eliminations hear signals."""

import contextlib
import signal
import subprocess
import threading

import numpy as np
import pytest
import torch

from torch_mlu_cross.factor import GraphError
from torch_mlu_cross.factor.sparse import cholesky, minimum_fill, ordering, qr, signals, tree
from torch_mlu_cross.factor.sparse.analysis import Analysis
from torch_mlu_cross.factor.sparse.block_rows import Pattern
from torch_mlu_cross.factor.sparse.inverse import SelectedInverse
from torch_mlu_cross.factor.sparse.triangle import Damping

DAMPING = Damping(np.ones((1, 1)), np.zeros((1, 1)))
needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")


class Expander:
    """Variables of three scalars, joined at random, so that any order fills in much."""

    def __init__(self, count):
        rng = np.random.default_rng(0)
        pairs = np.stack([np.arange(3 * count) % count, rng.integers(count, size=3 * count)], 1)
        self.pattern = Pattern.of_rows([pairs], [3], np.full(count, 3))
        self.neighbours = ordering.adjacency(self.pattern)
        self.values = rng.standard_normal((1, 18 * len(pairs)))
        self.residuals = rng.standard_normal((1, 3 * len(pairs)))

    def order(self):
        free = np.ones(len(self.pattern.widths), bool)
        return ordering.fill_reducing(self.neighbours, self.pattern.widths, free, ~free)

    def analysis(self):
        return Analysis(self.pattern, self.neighbours, self.order())


@contextlib.contextmanager
def interrupted_inside(function):
    """Expects a KeyboardInterrupt from the fifth signal that is handled during one native call.

    Code that does not listen lets the handler run once, when it has returned.
    """
    places = []

    def handle(number, frame):
        if frame.f_code.co_name == function:
            places.append((frame, frame.f_lasti))
            if places.count(places[-1]) == 5:
                raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(signals, "WORK_BETWEEN_CHECKS", 10**5)
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@needs_timers
def test_ordering_and_analysis_hear_a_signal():
    Expander(20).analysis()
    graph = Expander(10_000)
    with interrupted_inside("listening"):
        minimum_fill.order(graph.neighbours, graph.pattern.widths, tree.MAX_ENTRIES)
    with interrupted_inside("listening"):
        Analysis(graph.pattern, graph.neighbours, np.arange(10_000))


@needs_timers
@pytest.mark.parametrize("threads", [1, 2])
def test_cholesky_stops_at_a_signal_and_can_be_done_again(threads):
    graph, before = Expander(2000), torch.get_num_threads()
    analysis = graph.analysis()
    triangle = cholesky.factorize(analysis, graph.values, DAMPING)
    pivots, last = triangle.pivots, analysis.diagonal_entries[-1]
    triangle.panels.fill(np.nan)
    torch.set_num_threads(threads)
    try:
        with interrupted_inside("__call__"):
            cholesky.factorize(analysis, graph.values, DAMPING, triangle)
        assert np.isnan(triangle.panels[0, last]), "the rest of the work is dropped"
        assert (
            cholesky.factorize(analysis, graph.values, DAMPING, triangle).pivots == pivots
        ).all()
    finally:
        torch.set_num_threads(before)


@needs_timers
def test_substitution_and_the_selected_inverse_hear_a_signal():
    small, graph = Expander(20), Expander(4000)
    SelectedInverse(cholesky.factorize(small.analysis(), small.values, DAMPING))
    triangle = cholesky.factorize(graph.analysis(), graph.values, DAMPING)
    triangle.solve(triangle.diagonal)
    with interrupted_inside("__call__"):
        triangle.solve(triangle.diagonal)
    with interrupted_inside("listening"):
        SelectedInverse(triangle)


@needs_timers
def test_qr_hears_a_signal_inside_a_single_front():
    rng = np.random.default_rng(0)
    for size in (2, 1000):
        pattern = Pattern.of_rows([np.arange(size)[None]], [size], np.ones(size, int))
        analysis = Analysis(pattern, ordering.adjacency(pattern), np.arange(size))
        assert len(analysis.fronts) == 2
        with interrupted_inside("listening") if size > 2 else contextlib.nullcontext():
            qr.factorize(analysis, rng.standard_normal((1, size**2)), np.ones((1, size)), DAMPING)


def test_only_the_main_thread_asks_for_signals():
    # Another would gain nothing by taking the GIL, and would hang on it once Python is exiting.
    listeners = []
    thread = threading.Thread(target=lambda: listeners.append(signals.new_listener()))
    thread.start()
    thread.join()
    assert signals.new_listener()[0] == signals.WORK_BETWEEN_CHECKS < 2**62 < listeners[0][0]


def test_the_greedy_ordering_gives_up_just_where_its_fill_passes_the_limit():
    graph = Expander(500)
    neighbours, widths = graph.neighbours, graph.pattern.widths
    below = tree.of(neighbours, minimum_fill.order(neighbours, widths, 2**40), widths).below
    fill = 3 * below.sum()
    assert minimum_fill.order(neighbours, widths, int(1.02 * fill)) is not None
    assert minimum_fill.order(neighbours, widths, int(0.98 * fill)) is None


@pytest.mark.parametrize("has_metis", [True, False])
def test_fill_past_the_limit_is_refused(has_metis, monkeypatch):
    if not has_metis:
        monkeypatch.setattr(ordering, "pymetis", None)
    monkeypatch.setattr(tree, "MAX_ENTRIES", 1000)
    with pytest.raises(GraphError, match="more than 1,000 entries"):
        Expander(100).analysis()


def test_fill_is_counted_without_being_visited():
    # A star whose centre goes first fills in completely: visiting that would take hours.
    count = 1_000_000
    spokes = np.stack([np.zeros(count - 1, int), np.arange(1, count)], 1)
    pattern = Pattern.of_rows([spokes], [1], np.ones(count, int))
    below = tree.of(ordering.adjacency(pattern), np.arange(count), pattern.widths).below
    assert (below == np.arange(count)[::-1]).all()


@pytest.mark.parametrize("executable", ["this", "missing"])
def test_a_large_graph_is_dissected_in_a_process_that_can_be_ended(executable, monkeypatch):
    pytest.importorskip("pymetis")
    graph, run, codes = Expander(300), subprocess.run, []
    monkeypatch.setattr(minimum_fill, "order", lambda *arguments: None)
    expected = graph.order()

    def recording(*arguments, **options):
        child = run(*arguments, **options)
        codes.append(child.returncode)
        return child

    monkeypatch.setattr(ordering, "_LINKS_IN_PROCESS", 0)
    monkeypatch.setattr(subprocess, "run", recording)
    if executable == "missing":
        monkeypatch.setattr("sys.executable", "/no/such/python")
    assert (graph.order() == expected).all()
    assert codes == ([0] if executable == "this" else [])
