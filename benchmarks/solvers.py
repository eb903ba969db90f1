"""An ODE's loss and gradient at equal error, beside diffrax, and SciPy's `solve_ivp` with finite differences.

Each system tries its methods at ever tighter tolerances. Its time is that of the fastest one whose loss and
gradient are within 1e-6 of the reference, in relative terms.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

from benchmarks.measure import KEEP_PAGES, duration

ERROR = 1e-6
TOLERANCES = 10 ** -np.arange(3, 13.1, 0.5)  # rtol; atol is a thousandth of it
TARGETS = {"diffrax": 3, "solve_ivp": 50}


class Model(NamedTuple):
    f: Callable  # of a library with NumPy's names, the state, the time and the parameters
    y0: np.ndarray
    parameters: np.ndarray
    ts: np.ndarray
    stiff: bool = False


def lotka_volterra():
    def f(lib, y, t, p):
        return lib.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    return Model(f, np.ones(2), np.array([1.5, 1, 1, 3]), np.linspace(0, 10, 21))


def seasonal_seir():
    def f(lib, y, t, p):
        infected = p[0] * (1 + p[1] * lib.cos(t / 10)) * y[0] * y[2]
        ill, well, waned = p[2] * y[1], p[3] * y[2], p[4] * y[3]
        return lib.stack([waned - infected, infected - ill, ill - well, well - waned])

    return Model(
        f, np.array([0.99, 0, 0.01, 0]), np.array([0.6, 0.3, 0.25, 0.2, 0.02]), np.linspace(0, 200, 51)
    )


def hires():
    def f(lib, y, t, p):
        bound = p[4] * y[5] * y[7] - 1.81 * y[6]
        rates = [
            -p[0] * y[0] + p[1] * y[1] + p[2] * y[2] + p[3],
            p[0] * y[0] - 8.75 * y[1],
            -10.03 * y[2] + p[1] * y[3] + 0.035 * y[4],
            p[2] * y[1] + p[0] * y[2] - 1.12 * y[3],
            -1.745 * y[4] + p[1] * (y[5] + y[6]),
            -p[4] * y[5] * y[7] + 0.69 * y[3] + p[0] * y[4] - p[1] * y[5] + 0.69 * y[6],
        ]
        return lib.stack([*rates, bound, -bound])

    y0, parameters = np.array([1, 0, 0, 0, 0, 0, 0, 0.0057]), np.array([1.71, 0.43, 8.32, 0.0007, 280])
    return Model(f, y0, parameters, np.linspace(0, 321.8122, 21), stiff=True)


def pendulums(count=10):
    """A ring of coupled pendulums, each with its own frequency."""

    def f(lib, y, t, p):
        angle, speed = y[:count], y[count:]
        pull = lib.roll(angle, 1) + lib.roll(angle, -1) - 2 * angle
        return lib.concatenate([speed, pull - p * lib.sin(angle) - 0.1 * speed])

    rng = np.random.default_rng(0)
    return Model(f, rng.uniform(-1, 1, 2 * count), rng.uniform(1, 2, count), np.linspace(0, 20, 41))


def food_web(count=50):
    """A generalised Lotka-Volterra system with dense interactions, and a growth rate for each species."""
    rng = np.random.default_rng(0)
    eats = rng.normal(size=(count, count)) / count**0.5
    interactions = eats - eats.T - np.eye(count) / 2

    def f(lib, y, t, p):
        return y * (p + interactions @ y)

    return Model(f, rng.uniform(0.5, 1.5, count), -interactions.sum(axis=1), np.linspace(0, 10, 21))


MODELS = {x.__name__: x for x in (lotka_volterra, seasonal_seir, hires, pendulums, food_web)}


def scipy_loss(model, method, rtol, parameters):
    def f(t, y):
        return model.f(_Arrays, y, t, parameters)

    y0 = model.y0.astype(parameters.dtype)
    return (solve_ivp(f, model.ts[[0, -1]], y0, method, model.ts, rtol=rtol, atol=rtol / 1000).y ** 2).sum()


class _Arrays:
    """NumPy, with the quickest way to make a vector of scalars."""

    stack, cos, sin, roll, concatenate = (
        np.array,
        np.cos,
        np.sin,
        staticmethod(np.roll),
        staticmethod(np.concatenate),
    )


def reference(model):
    """The loss and its gradient, by complex steps through SciPy's method of order 8."""
    steps = model.parameters + 1e-30j * np.eye(len(model.parameters))
    losses = np.array([scipy_loss(model, "DOP853", 1e-11, p) for p in steps])
    return [losses[0].real, *losses.imag * 1e30]


def symgraph(model):
    """Each system gives a builder for each of its methods, its usual one first."""
    import symgraph as sg

    def build():
        T = sg.tensor
        p, rtol = T.dvector("p"), T.dscalar("rtol")
        ys = sg.odeint(lambda y, t: model.f(T, y, t, p), model.y0, model.ts, rtol, rtol / 1000, model.stiff)
        loss = (ys**2).sum()
        f = sg.function([p, rtol], [loss, T.grad(loss, p)])
        return lambda rtol: partial(f, model.parameters, np.array(rtol))

    return {"Rodas5P" if model.stiff else "Tsit5": build}


def diffrax(model):
    import diffrax as dx
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def build(solver, is_forward):
        # A checkpoint for every step spares the backward pass all recomputation.
        adjoint = dx.ForwardMode() if is_forward else dx.RecursiveCheckpointAdjoint(checkpoints=512)

        def loss(p, rtol):
            ys = dx.diffeqsolve(
                dx.ODETerm(lambda t, y, p: model.f(jnp, y, t, p)), solver(), model.ts[0], model.ts[-1], None,
                model.y0, p, saveat=dx.SaveAt(ts=model.ts), adjoint=adjoint, max_steps=4096, throw=False,
                stepsize_controller=dx.PIDController(rtol, rtol / 1000),
            ).ys  # fmt: skip
            return ((ys**2).sum(),) * 2

        both = jax.jit((jax.jacfwd if is_forward else jax.grad)(loss, has_aux=True))

        def at(rtol):
            arguments = jnp.array(model.parameters), jnp.array(rtol, float)
            return lambda: jax.block_until_ready(both(*arguments))[::-1]

        return at

    solvers = [dx.Kvaerno5] if model.stiff else [dx.Tsit5, dx.Dopri8]
    return {
        f"{solver.__name__}, {'forward' if is_forward else 'reverse'}": partial(build, solver, is_forward)
        for solver, is_forward in itertools.product(solvers, [False, True])
    }


def finite_differences(model):
    def loss_and_gradient(method, rtol):
        """Forward differences are the cheapest, but they cannot reach this error."""
        steps = 3e-5 * abs(model.parameters)
        loss = partial(scipy_loss, model, method, rtol)
        changes = [loss(model.parameters + step) - loss(model.parameters - step) for step in np.diag(steps)]
        return loss(model.parameters), np.array(changes) / (2 * steps)

    def build(method):
        return lambda rtol: partial(loss_and_gradient, method, rtol)

    return {method: partial(build, method) for method in (["LSODA"] if model.stiff else ["DOP853", "LSODA"])}


SYSTEMS = {"symgraph": symgraph, "diffrax": diffrax, "solve_ivp": finite_differences}


def measure(system, name, expected):
    """The fastest method that is accurate enough, and the shortest first call of any method."""
    found, first_calls = [], []
    for method, build in SYSTEMS[system](MODELS[name]()).items():
        start = time.perf_counter()
        at = build()
        at(TOLERANCES[0])()
        first_calls.append(time.perf_counter() - start)
        for rtol in TOLERANCES:
            loss, gradient = (call := at(rtol))()
            errors = abs(loss / expected[0] - 1), np.linalg.norm(gradient - np.array(expected[1:]))
            if errors[0] <= ERROR and errors[1] <= ERROR * np.linalg.norm(expected[1:]):
                count = max(2, int(0.5 / timeit.timeit(call, number=1)))
                seconds = min(timeit.repeat(call, number=1, repeat=count))
                found.append({"time": seconds, "method": f"{method}, rtol {rtol:.0e}"})
                break
    if not found:
        sys.exit(f"{name}: {system} does not agree with the reference at any tolerance")
    return min(found, key=lambda x: x["time"]) | {"first_call": min(first_calls)}


def in_fresh_process(python, system, name, expected):
    with tempfile.TemporaryDirectory() as cache:
        settings = {"SYMGRAPH_CACHE_DIR": cache} if system == "symgraph" else KEEP_PAGES
        command = [python, "-m", "benchmarks.solvers", name, "--system", system]
        output = subprocess.check_output(
            command, input=json.dumps(expected), env=os.environ | settings, text=True
        )
        return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.solvers", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    parser.add_argument("--system", choices=SYSTEMS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if options.system:
        print(json.dumps(measure(options.system, options.models[0], json.load(sys.stdin))))
        return
    ratios = [f"over {peer} (target {target}x)" for peer, target in TARGETS.items()]
    titles = ["model", "states", *SYSTEMS, *ratios, "first call", "diffrax's (target: longer)"]
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    for name in options.models or MODELS:
        expected = reference(model := MODELS[name]())
        found = {
            system: in_fresh_process(
                options.peers if system == "diffrax" else sys.executable, system, name, expected
            )
            for system in SYSTEMS
        }
        times = [f"{duration(x['time'])} ({x['method']})" for x in found.values()]
        ratios = [f"**{found[peer]['time'] / found['symgraph']['time']:.1f}x**" for peer in TARGETS]
        first_calls = [duration(found[system]["first_call"]) for system in ("symgraph", "diffrax")]
        print(f"| {' | '.join([name, str(len(model.y0)), *times, *ratios, *first_calls])} |", flush=True)


if __name__ == "__main__":
    main()
