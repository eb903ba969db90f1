"""Training steps and single predictions of real architectures, against PyTorch at its best and ONNX Runtime.

Each system runs in a fresh process. A task's limit is the time of its multiply-adds at the processor's peak,
or of reading its weights at the speed of a sum. Where PyTorch is above 60% of the limit, or the target would
pass the limit, the target is 80% of the limit.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import timeit

import numpy as np

from benchmarks.architectures import TASKS
from benchmarks.limits import peak_rate, reading_time
from benchmarks.measure import KEEP_PAGES, duration
from benchmarks.net_systems import SYSTEMS

_SECONDS = 1.5  # of timing, for each system and task


def median_time(action):
    times, start = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - start < _SECONDS:
        times.append(timeit.timeit(action, number=1))
    return statistics.median(times)


def measure(system, name):
    """The time of a call, and the first results. Those of a training step show its update too."""
    task = TASKS[name]()
    if task.trains and system == "ONNX Runtime":
        return None
    call = SYSTEMS[system](task)
    results = np.concatenate([np.ravel(np.asarray(call()))[:1000] for _ in range(2)]).tolist()
    return {"results": results, "seconds": median_time(call), "bytes": getattr(call, "weight_bytes", None)}


def run(python, system, name):
    environment = os.environ | ({} if system == "symgraph" else KEEP_PAGES)
    command = [python, "-W", "ignore", "-m", "benchmarks.nets", "--measure", system, name]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


def race(name, peers_python, peak):
    task = TASKS[name]()
    found = {x: run(sys.executable if x == "symgraph" else peers_python, x, name) for x in SYSTEMS}
    ours = found["symgraph"]
    # Adam's first step has the sign of each gradient, which rounding decides where that is near zero.
    tolerance = (1e-3 if task.trains else 1e-4) * np.abs(ours["results"]).max()
    for system, figures in found.items():
        if figures and not np.allclose(figures["results"], ours["results"], rtol=0, atol=tolerance):
            sys.exit(f"{name}: {system} gives {figures['results'][:4]}, and symgraph {ours['results'][:4]}")
    limit = max(task.multiply_adds * (3 if task.trains else 1) / peak, reading_time(ours["bytes"]))
    best = min(found[x]["seconds"] for x in ("PyTorch", "torch.compile"))
    is_near_limit = limit / best > 0.6 or best / task.target < limit
    goal = limit / 0.8 if is_near_limit else best / task.target
    times = [f"{duration(x['seconds'])} ({limit / x['seconds']:.0%})" if x else "-" for x in found.values()]
    target = f"80% of the limit ({best / goal:.2f}x)" if is_near_limit else f"{task.target}x"
    verdict = "met" if ours["seconds"] <= goal else "missed"
    return [name, duration(limit), *times, f"**{best / ours['seconds']:.2f}x**", target, verdict]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nets", description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(*options.measure)))
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    peak = peak_rate()
    print(
        f"The peak is {peak / 1e9:.0f} billion multiply-adds a second. Shares of the limit are in brackets.\n"
    )
    titles = ["task", "limit", *SYSTEMS, "over PyTorch's best", "target", ""]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in options.tasks or TASKS:
        print(f"| {' | '.join(race(name, options.peers, peak))} |", flush=True)


if __name__ == "__main__":
    main()
