import platform
import sys

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import compiled
from tests.process.programs import python

PAST_INT32 = 2**31 + 70

RESIDENT = """
        import gc, psutil
        def resident():
            gc.collect()
            return psutil.Process().memory_info().rss
"""


def test_memory_is_flat_over_a_million_calls():
    script = """
        x, i, w = T.dvector(), T.lscalar(), sg.shared(np.zeros(50))
        f = sg.function([x, i], [T.nnet.softmax(x + w), x[i]], updates={w: w[::-1] + 1})
        host = sg.function([x], sg.array_op(np.sort, dtype="float64")(x))
        values, position = np.ones(50), np.array(3)
        def calls(count):
            for turn in range(count):
                f(values, position)
                if turn % 100 == 0:
                    host(values)
                    try:
                        f([0] * 50, 50)
                    except IndexError:
                        pass
            return resident()
        before = calls(20_000)
        print(calls(1_000_000) - before, int(w.get_value()[0]))
    """
    growth, calls = map(int, python(RESIDENT + script).split())
    assert (growth < 500_000, calls) == (True, 1_020_000), growth


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
def test_large_results_reuse_the_pages_of_dropped_ones():
    script = """
        import resource
        x = sg.shared(np.ones(200_000))
        f = sg.function([], [x + k for k in range(1, 7)])
        def page_faults(calls):
            for _ in range(calls):
                f()
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        before = page_faults(5)
        print(page_faults(50) - before)
    """
    assert int(python(script)) < 2000  # each call fills 2,300 pages


def test_a_dropped_function_leaves_under_60_kb():
    script = """
        def compile_and_drop(lengths):
            for n in lengths:
                x, w = T.dmatrix(), sg.shared(np.ones((n, 3)))
                cost = T.tanh(x @ w).sum()
                sg.function([x], cost, updates={w: w - T.grad(cost, w)})(np.ones((20, n)))
            return resident()
        before = compile_and_drop(range(20, 35))
        print((compile_and_drop(range(35, 95)) - before) // 60)
    """
    assert int(python(RESIDENT + script)) < 60_000


def test_impossible_scratch_is_a_memory_error_that_changes_nothing():
    n, count = T.lscalar(), sg.shared(0)
    f = sg.function([n], T.sort(T.arange(n))[n - 1], updates={count: count + 1})
    assert f(3) == 2
    for size in (2**47, 2**62):
        with pytest.raises(MemoryError):
            f(size)
    assert (f(5), count.get_value()) == (4, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_limit_on_memory_is_a_memory_error():
    script = """
        import psutil, resource
        x = T.dvector()
        f = sg.function([sg.In(x, symbolic_axes=[0])], x[:, None] * x)
        f(np.ones(10))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
        try:
            f(np.ones(20_000))
        except MemoryError:
            print(f(np.ones(1000)).sum())
    """
    assert python(script) == "1000000.0"


@pytest.fixture(scope="module")
def huge():
    """Pages that are never written take no memory."""
    array = np.zeros(PAST_INT32, "int8")
    array[[5, -9]] = 3, 7
    return array


@pytest.mark.parametrize("symbolic", [False, True])
def test_reading_past_2_to_the_31(huge, symbolic):
    def build(x, at):
        columns = x.reshape((2, -1))[:, -20:].sum(axis=0)
        return [x.sum(), x[::-1][8], x[at], x[61 :: 2**31], x[61 :: 2**26].sum(), columns[11], x.shape[0]]

    at = np.array([5, PAST_INT32 - 9, -9] * 11)
    results = compiled(build, huge, at, symbolic=symbolic)(huge, at)
    assert [x.tolist() for x in results] == [10, 7, [3, 7, 7] * 11, [0, 7], 7, 7, PAST_INT32]


def test_a_position_past_2_to_the_31(huge):
    assert compiled(T.argmax, huge)(huge) == PAST_INT32 - 9


def test_writing_past_2_to_the_31(huge):
    result = compiled(lambda x: T.inc_subtensor((x + np.int8(1))[[-2]], 1), huge)(huge)
    assert (result.shape, result[5], result[-9], result[-3:].tolist()) == (huge.shape, 4, 8, [1, 2, 1])
    assert result[::4093].min() == 1


def test_more_than_2_to_the_32_pairs():
    x = np.arange(70_000, dtype="int32")
    assert compiled(lambda x: (x[:, None] > x).sum(), x)(x) == 70_000 * 69_999 // 2
