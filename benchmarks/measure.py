"""Time one system on one workload in this process, and print the figures as JSON (null if it cannot run)."""

import json
import statistics
import sys
import time
import timeit

from benchmarks.systems import SYSTEMS, Unsupported
from benchmarks.workloads import WORKLOADS


def duration(seconds):
    scale, unit = next(pair for pair in [(1, "s"), (1e-3, "ms"), (0, "us")] if seconds >= pair[0])
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


def measure(system, name):
    build, workload = SYSTEMS[system](), WORKLOADS[name]()
    start = time.perf_counter()
    try:
        step = build(workload)
        losses = [float(step())]
    except Unsupported:
        return None
    first_call = time.perf_counter() - start
    losses += [float(step()), float(step())]
    timer = timeit.Timer(step)
    calls, _ = timer.autorange()
    return {
        "first_call": first_call,
        "step": statistics.median(timer.repeat(7, calls)) / calls,
        "losses": losses,
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
