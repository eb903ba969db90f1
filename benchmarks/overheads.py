"""Print the cost of a call, of a scalar loop and of importing, each beside a peer's."""

import subprocess
import sys
import timeit

import numba
import numpy as np

import symgraph as sg
import symgraph.tensor as T
from benchmarks.measure import duration


def best(action):
    action()
    timer = timeit.Timer(action)
    calls, _ = timer.autorange()
    return min(timer.repeat(5, calls)) / calls


def call():
    x, values = T.fvector(), np.ones(3, "float32")
    f = sg.function([x], x + x)
    return "`x + x` on 3 elements", best(lambda: f(values)), "NumPy", best(lambda: values + values)


def scalar_scan():
    @numba.njit
    def smoothed(items):
        result, state = np.empty_like(items), 0.0
        for t, item in enumerate(items):
            state = result[t] = 0.99 * state + 0.01 * item
        return result

    x, values = T.dvector(), np.random.default_rng(0).random(1_000_000)
    f = sg.function([x], sg.scan(lambda item, state: 0.99 * state + 0.01 * item, x, 0.0)[0])
    np.testing.assert_allclose(f(values), smoothed(values))
    return (
        "a scalar scan of a million steps",
        best(lambda: f(values)),
        "numba",
        best(lambda: smoothed(values)),
    )


def importing():
    ours, theirs = (
        best(lambda name=name: subprocess.check_call([sys.executable, "-c", f"import {name}"]))
        for name in ("symgraph", "numpy")
    )
    return "starting Python and importing", ours, "NumPy", theirs


if __name__ == "__main__":
    print("| what | symgraph | peer | its time | ratio |\n|---|---|---|---|---|")
    for what, ours, peer, theirs in (measure() for measure in (call, scalar_scan, importing)):
        print(f"| {what} | {duration(ours)} | {peer} | {duration(theirs)} | {ours / theirs:.2f} |")
