"""Ctrl-C during calls that would run for hours."""

import gc
import time

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import assert_matches_oracle
from tests.platforms import press_ctrl_c_in


def batch_of_sweeps(x):
    return T.tanh(x[:, :, None] - x[:, None, :]).sum(axis=2)


def last_of(step, x):
    return sg.reduce(lambda _, h: step(h), T.arange(10**13 * (x.shape[0] - 2) + 1), x)[0]


ENDLESS = {
    "a sweep": (lambda x: T.tanh(x[:, None] - x).sum(axis=1), [2_000_000]),
    "column sums": (lambda x: T.tanh(x[:, None] - x).sum(axis=0), [2_000_000]),
    "library calls": (lambda x: T.owens_t(x[:, None], x).sum(axis=1), [500_000]),
    "a batch of sweeps": (batch_of_sweeps, [10, 500_000]),
    "triples": (lambda x: T.tanh(x[:, None, None] - x[:, None] * x).sum(axis=(1, 2)), [100_000]),
    "a scan": (lambda x: last_of(lambda h: T.sin(h) + h.mean(), x), [3]),
    "a while loop": (lambda x: sg.while_loop(lambda h: h.size > 2, T.sin, x), [3]),
    "a scan of products": (lambda x: last_of(lambda h: T.tanh(h @ x), x), [40, 40]),
    "a scan of sorts": (lambda x: last_of(lambda h: T.sort(-h), x), [30]),
    "a scan of host calls": (lambda x: last_of(sg.array_op(np.negative, dtype="float64"), x), [3]),
}


@pytest.mark.parametrize(("symbolic", "threads"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("name", ENDLESS)
def test_it_is_answered_within_a_second_and_keeps_the_state(name, symbolic, threads, rng, monkeypatch):
    build, shape = ENDLESS[name]
    x, count, total = T.tensor("float64", shape=[None] * len(shape)), sg.shared(0), sg.shared(0.0)
    option = sg.In(x, symbolic_axes=range(x.ndim * symbolic))
    f = sg.function([option], updates={count: count + 1, total: build(x).sum()})
    pressed, timers, compile_variant = [], [], f._program._compile

    def compile_then_press(arrays):
        compile_variant(arrays)
        gc.collect()  # Python discards a KeyboardInterrupt that lands in a weak reference's callback
        timers.extend(map(press_ctrl_c_in, (10, 0.02)))  # twice, so a lost press cannot hang the test
        pressed.append(time.thread_time())  # this thread's own time, which a busy machine does not stretch

    try:
        with sg.config.change_flags(num_threads=threads), monkeypatch.context() as patch:
            patch.setattr(f._program, "_compile", compile_then_press)
            with pytest.raises(KeyboardInterrupt):
                f(rng.random(shape))
            assert time.thread_time() - pressed[0] < 1
    finally:
        for timer in timers:
            timer.cancel()
    assert (count.get_value(), total.get_value()) == (0, 0)
    f(np.ones([2] * len(shape)))
    assert count.get_value() == 1


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_strips_between_polls_cover_every_element(dtype, symbolic, instruction_set, rng):
    x = rng.random((9, 701)).astype(dtype)
    assert_matches_oracle(batch_of_sweeps, x, symbolic=symbolic, slack=10)
