"""Print the costs around a step, each beside what it is compared with."""

import subprocess
import sys
import time

import numba
import numpy as np

import symgraph as sg
import symgraph.tensor as T
from benchmarks import programs, systems
from benchmarks.measure import duration, typical


def python(script):
    return subprocess.check_output([sys.executable, "-c", script])


def call():
    x, values = T.fvector(), np.ones(3, "float32")
    f = sg.function([x], x + x)
    return "`x + x` on 3 elements", "NumPy", *typical(lambda: f(values), lambda: values + values)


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
    return "a scalar scan of a million steps", "numba", *typical(lambda: f(values), lambda: smoothed(values))


def importing():
    times = typical(lambda: python("import symgraph"), lambda: python("import numpy"))
    return "starting Python and importing", "NumPy", *times


def deep_net():
    def first_call(layers):
        start, h = time.perf_counter(), sg.shared(np.ones((64, 64)))
        weights = [sg.shared(np.eye(64)) for _ in range(layers)]
        for W in weights:
            h = T.tanh(h @ W)
        with sg.config.change_flags(cache_bytes=0):
            sg.function(
                [], updates={W: W - g for W, g in zip(weights, T.grad(h.sum(), weights), strict=True)}
            )()
        return time.perf_counter() - start

    return "compiling 200 layers", "20 layers", *(min(map(first_call, [layers] * 3)) for layers in (200, 20))


def busy_core():
    step = systems.symgraph()(programs.make("mlp_wide"))
    (quiet,) = typical(step)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            (crowded,) = typical(step)
        finally:
            spinner.kill()
    return "`mlp_wide` beside a busy process", "alone", crowded, quiet


if __name__ == "__main__":
    # First, since a child's peak starts from its parent's.
    step = "systems.symgraph()(programs.make('kernel', 100_000))()"
    peak = int(
        python(f"from benchmarks import measure, programs, systems; {step}; print(measure.peak_bytes())")
    )
    print(f"`kernel` at n = 100,000 peaks at {peak / 1e6:.0f} MB.\n")
    print("| what | its time | beside | its time | ratio |\n|---|---|---|---|---|")
    for measure in (call, scalar_scan, importing, deep_net, busy_core):
        what, other, ours, theirs = measure()
        print(f"| {what} | {duration(ours)} | {other} | {duration(theirs)} | {ours / theirs:.2f} |")
