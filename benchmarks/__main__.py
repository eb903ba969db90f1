"""Print the table of training steps. Each figure comes from a fresh process with an empty cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.measure import duration
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS


def measure(python, system, workload):
    with tempfile.TemporaryDirectory() as cache:
        command = [python, "-m", "benchmarks.measure", system, workload]
        output = subprocess.check_output(command, env=os.environ | {"BENCHMARK_CACHE": cache}, text=True)
    return json.loads(output.splitlines()[-1])


def row(workload, peers_python):
    ours = measure(sys.executable, "symgraph", workload)
    peers = {system: measure(peers_python, system, workload) for system in list(SYSTEMS)[1:]}
    for system, figures in peers.items():
        if figures and not np.allclose(figures["losses"], ours["losses"], rtol=1e-3):
            sys.exit(f"{workload}: {system} has losses {figures['losses']}, and symgraph {ours['losses']}")
    best = min(figures["step"] for figures in peers.values() if figures)
    steps = [duration(figures["step"]) if figures else "-" for figures in (ours, *peers.values())]
    first_calls = [duration(figures["first_call"]) for figures in (ours, peers["JAX"])]
    return [workload, *steps, f"**{best / ours['step']:.1f}x**", *first_calls]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    header = ["workload", *SYSTEMS, "over the best peer", "first call", "JAX's first call"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for workload in options.workloads or WORKLOADS:
        print(f"| {' | '.join(row(workload, options.peers))} |", flush=True)


if __name__ == "__main__":
    main()
