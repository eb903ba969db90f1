"""Print the tables of training steps, once the systems' losses agree. Each runs in a fresh process."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.measure import duration
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS

PEERS = list(SYSTEMS)[1:]


def measure(python, system, workload, extent, cache):
    command = [python, "-m", "benchmarks.measure", system, workload, extent]
    output = subprocess.check_output(command, env=os.environ | {"SYMGRAPH_CACHE_DIR": cache}, text=True)
    return json.loads(output.splitlines()[-1])


def race(workload, peers_python):
    """Our figures, and each peer's. A first call is the median of three, taken in turn with JAX's."""
    cold, jax = [], []
    for is_last in (False, False, True):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(measure(sys.executable, "symgraph", workload, "first call", cache))
            if is_last:
                ours = measure(sys.executable, "symgraph", workload, "variations", cache)
        jax.append(measure(peers_python, "JAX", workload, "step" if is_last else "first call", ""))
    ours["cold"], ours["jax_cold"] = (statistics.median(x["first_call"] for x in xs) for xs in (cold, jax))
    peers = {x: jax[-1] if x == "JAX" else measure(peers_python, x, workload, "step", "") for x in PEERS}
    for system, figures in peers.items():
        if figures and not np.allclose(figures["losses"], ours["losses"], rtol=1e-3):
            sys.exit(f"{workload}: {system} has losses {figures['losses']}, and symgraph {ours['losses']}")
    return ours, {system: figures for system, figures in peers.items() if figures}


def steps_row(ours, peers):
    ratios = {system: figures["step"] / ours["step"] for system, figures in peers.items()}
    cells = {x: f"{duration(peers[x]['step'])} ({ratios[x]:.1f}x)" if x in peers else "-" for x in PEERS}
    return {"symgraph": duration(ours["step"]), **cells, "over the best": f"**{min(ratios.values()):.1f}x**"}


def details_row(ours, peers):
    names = {"one_thread": "one thread", "avx2": "AVX2", "symbolic": "symbolic sizes"}
    return {
        "share of the limit": f"{ours['limit']:.0%}",
        "cold first call": duration(ours["cold"]),
        "of JAX's": f"{ours['cold'] / ours['jax_cold']:.2f}",
        "warm": duration(ours["first_call"]),
        "peak MB": f"{ours['memory'] / 1e6:.0f}",
        "leanest peer's": f"{min(x['memory'] for x in peers.values()) / 1e6:.0f}",
    } | {title: f"{ours[key]:.2f}" if key in ours else "-" for key, title in names.items()}


def draw(results, path):
    from matplotlib import pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.28 * len(results)), layout="constrained")
    for system, marker in zip(PEERS, "osD^v", strict=True):
        rows = {k: (ours, peers) for k, (ours, peers) in enumerate(results.values()) if system in peers}
        ratios = [peers[system]["step"] / ours["step"] for ours, peers in rows.values()]
        axes.plot(ratios, list(rows), marker, label=system, alpha=0.8)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="time of a step, as a multiple of symgraph's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    parser.add_argument("--chart", help="also draw the ratios in this file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    results = {}
    for workload in options.workloads or WORKLOADS:
        results[workload] = race(workload, options.peers)
        print(workload, steps_row(*results[workload]), details_row(*results[workload]), file=sys.stderr)
    for make_row in (steps_row, details_row):
        rows = [{"workload": workload} | make_row(*result) for workload, result in results.items()]
        lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
        print("".join(f"| {' | '.join(line)} |\n" for line in lines))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
