"""PyMC on symgraph, beside its numba and JAX back ends: a gradient, the first gradient, and a whole run.

Each figure comes from a new process with empty caches. numba takes about half a minute to compile each model.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad

from benchmarks.measure import duration, typical
from benchmarks.pymc_models import MODELS

SYSTEMS, SMALL = ("symgraph", "numba", "jax"), ("schools", "groups")


def density(system, model, point):
    """The log density and its gradient as a sampler calls them: on the flat vector, with no wrapper."""
    if system == "symgraph":
        import symgraph.pymc

        symgraph.config.num_threads = 1  # as in a chain
        compiled = symgraph.pymc.compile(model)
        native, data = compiled.function, compiled.arguments
        return lambda x: native(x, *data)
    logp = rewrite_pregrad(model.logp())
    gradient = pt.concatenate([x.ravel() for x in pt.grad(logp, model.value_vars)])
    outputs, flat = join_nonshared_inputs(point, [logp, gradient], model.value_vars)
    function = pm.compile([flat], outputs, mode=system)
    native, data = function.vm.jit_fn, [x.data for x in function.input_storage[1:]]
    if system == "numba":
        return lambda x: native(x, *data)
    import jax

    data = jax.device_put(data)
    return lambda x: jax.block_until_ready(native(x, *data))


def gradient_figures(system, model):
    point = model.initial_point()
    x = np.concatenate([point[v.name].ravel() for v in model.value_vars])
    x += np.random.default_rng(1).uniform(-0.1, 0.1, x.size)
    start = time.perf_counter()
    f = density(system, model, point)
    results = np.append(*f(x)).tolist()
    return {"first": time.perf_counter() - start, "time": typical(lambda: f(x))[0], "results": results}


def run_figures(system, model):
    options = {"draws": 1000, "tune": 1000, "chains": 4, "random_seed": 0, "quiet": True, "model": model}
    start = time.perf_counter()
    if system == "symgraph":
        import symgraph.pymc

        trace = symgraph.pymc.sample(**options)
    else:
        trace = pm.sample(nuts_sampler="nutpie", backend=system, **options)
    seconds = time.perf_counter() - start
    summary = pm.stats.summary(trace, var_names=[x.name for x in model.free_RVs], round_to="none")
    means, errors = summary["mean"].tolist(), summary["mcse_mean"].tolist()
    return {
        "time": seconds,
        "effective": float(summary["ess_bulk"].min()),
        "means": means,
        "errors": errors,
    }


def measure(system, name, what):
    with pm.Model() as model:
        MODELS[name](np.random.default_rng(0))
    return {"gradient": gradient_figures, "run": run_figures}[what](system, model)


def in_fresh_process(system, name, what):
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "SYMGRAPH_CACHE_DIR": cache,
            "NUMBA_CACHE_DIR": cache,
            "PYTENSOR_FLAGS": f"base_compiledir={cache}",
        }
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.pymc", name, "--measure", system, what]
        return json.loads(subprocess.check_output(command, env=os.environ | settings).splitlines()[-1])


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def compare_gradients(names):
    header("model", *SYSTEMS, "over the faster", "first gradient", "sooner than numba", "sooner than JAX")
    ratios = []
    for name in names:
        ours, *peers = (in_fresh_process(system, name, "gradient") for system in SYSTEMS)
        for peer in peers:
            np.testing.assert_allclose(ours["results"], peer["results"], rtol=1e-6, atol=1e-6, err_msg=name)
        ratios.append(
            [min(x["time"] for x in peers) / ours["time"], *(x["first"] / ours["first"] for x in peers)]
        )
        speed, *sooner = (f"{ratio:.1f}x" for ratio in ratios[-1])
        row(
            name,
            *(duration(x["time"]) for x in (ours, *peers)),
            f"**{speed}**",
            duration(ours["first"]),
            *sooner,
        )
    speed, numba, jax = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    worst = min(ratios)[0]
    print(f"\nA gradient: {speed:.1f}x in the geometric mean (target 3x), {worst:.1f}x at worst (target 1x).")
    print(
        f"The first gradient: {numba:.1f}x sooner than numba (target 10x), {jax:.1f}x than JAX (target 3x).\n"
    )


def compare_runs(names):
    header(
        "4 chains of 1,000 + 1,000",
        *SYSTEMS,
        "sooner (target 5x)",
        *(f"{x}: ESS/s" for x in SYSTEMS),
    )
    for name in names:
        ours, *peers = runs = [in_fresh_process(system, name, "run") for system in SYSTEMS]
        for peer in peers:
            if (
                abs(np.subtract(ours["means"], peer["means"])) > 5 * np.hypot(ours["errors"], peer["errors"])
            ).any():
                sys.exit(f"{name}: the posterior means differ by more than five standard errors")
        ratio = min(x["time"] for x in peers) / ours["time"]
        rates = (f"{x['effective'] / x['time']:.0f}" for x in runs)
        row(
            name,
            *(duration(x["time"]) for x in runs),
            f"**{ratio:.1f}x**",
            *rates,
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pymc", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument(
        "--run-all", action="store_true", help=f"sample each, and not only {' and '.join(SMALL)}"
    )
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    names = options.models or list(MODELS)
    if options.measure:
        system, what = options.measure
        print(json.dumps(measure(system, names[0], what)))
        return
    compare_gradients(names)
    compare_runs([name for name in names if options.run_all or name in SMALL])


if __name__ == "__main__":
    main()
