"""A call keeps the arrays that it began with, whatever other code does to its shared variables meanwhile."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph.compile import native, variant

every_host_mode = pytest.mark.parametrize("mode", ["llvm", "numba", "numpy"])
CHANGES = {
    "set_value": lambda w: w.set_value(np.full(4, 7.0)),
    "an update that changes the shape": lambda w: sg.function([], updates={w: T.tile(w, 2) * 7})(),
    "an update in the NumPy mode": lambda w: sg.function([], updates={w: w * 7}, mode="numpy")(),
}


@pytest.mark.parametrize("mode", ["llvm", "numba"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("borrow", [False, True])
def test_the_old_array_lives_until_the_call_ends_and_no_longer(mode, change, borrow):
    w, x, was_alive = sg.shared(np.ones(4), borrow=borrow), T.dvector(), []

    @sg.array_op
    def interrupt(values):
        if values[0]:
            CHANGES[change](w)
            sg.free_resources()
            was_alive.append(old() is not None)
        return values

    f, old = sg.function([x], (w * interrupt(x + 0)).sum(), mode), weakref.ref(w.storage.array)
    f(np.zeros(4))
    assert (f(np.ones(4)), was_alive, old()) == (4, [True], None)


@pytest.mark.parametrize("check_memory", [False, True])
def test_no_way_out_of_a_call_keeps_a_reference(check_memory):
    w, i, n = sg.shared(np.ones(4)), T.lscalar(), T.lscalar()
    invert = sg.array_op(lambda a: np.array(1 / int(a)), dtype="float64")
    with sg.config.change_flags(check_memory=check_memory):
        scratch = sg.function([i, n], w[i] + invert(i) + T.sort(T.arange(n))[n // 2])
        output = sg.function([n], T.arange(n) + w[0])
    scratch(1, 1), output(1)
    before = sys.getrefcount(w.storage.array)
    for error, f, arguments in [
        (IndexError, scratch, (9, 1)),
        (ZeroDivisionError, scratch, (0, 1)),
        (MemoryError, scratch, (1, 2**47)),
        (MemoryError, output, (2**47,)),
    ]:
        try:
            f(*arguments)
        except error:
            continue
        pytest.fail(f"no {error.__name__}")
    scratch(1, 1)
    after = sys.getrefcount(w.storage.array)
    assert after == before


def test_a_mask_and_its_count_come_from_the_same_value(monkeypatch):
    w, run = sg.shared(np.array([-1.0, 2, 3, -4])), native.NativeProgram.run
    f = sg.function([], w[w > 0])

    def run_and_set(program, arguments):
        result = run(program, arguments)
        w.set_value([-5.0, -6, -7, 8])
        return result

    monkeypatch.setattr(native.NativeProgram, "run", run_and_set)
    assert (f().tolist(), f().tolist()) == ([2, 3], [8])


def test_a_shape_that_changes_during_every_compilation(monkeypatch):
    variables, lower_variant = [sg.shared(np.ones(3)) for _ in range(4)], variant.lower_variant
    unchanged = list(variables)

    def compile_and_resize(*arguments):
        if unchanged:
            unchanged.pop().set_value(np.ones(5))
        return lower_variant(*arguments)

    monkeypatch.setattr(variant, "lower_variant", compile_and_resize)
    assert sg.function([], sum(x.sum() for x in variables))() == 20


@every_host_mode
def test_another_thread_replaces_the_value_throughout(mode):
    w, x, done = sg.shared(np.ones((300, 16))), T.dvector(), threading.Event()
    f, scores = sg.function([x], w[T.argsort(x)[:10]].sum(), mode), np.arange(300.0)
    f(scores)

    def replace():
        while not done.wait(1e-4):
            for rows in (300, 400):
                w.set_value(np.ones((rows, 16)), borrow=rows == 300)
                np.full((rows, 16), 7.0)  # which takes the memory that was just freed
                sg.free_resources()

    with ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(replace)
        try:
            assert {float(f(scores)) for _ in range(3000)} == {160}
        finally:
            done.set()
    replacing.result()
