"""Time one system in this process. It reads a request from each line, and answers with a line of JSON."""

import json
import resource
import statistics
import sys
import time
import timeit

import numpy as np

from benchmarks import limits, programs
from benchmarks.systems import SYSTEMS, Unsupported

# The peers allocate on every call, and are up to 2.5 times faster when malloc keeps its pages.
KEEP_PAGES = {
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in ("mmap_threshold=2147483648", "trim_threshold=4294967296", "mmap_max=0")
    )
}
_SAMPLES, _SAMPLE_SECONDS = 9, 0.08
_COMPARED = 500  # elements of each gradient


def duration(seconds):
    scale, unit = next(pair for pair in [(1, "s"), (1e-3, "ms"), (0, "us")] if seconds >= pair[0])
    return f"{float(f'{seconds / (scale or 1e-6):.3g}'):g} {unit}"


def typical(*actions):
    """The median time of each. They take turns, so that a drift in the machine's speed affects all alike."""
    timers = [timeit.Timer(action) for action in actions]
    counts = [max(1, int(_SAMPLE_SECONDS / min(timer.repeat(3, 1)))) for timer in timers]
    samples = [
        [timer.timeit(n) / n for timer, n in zip(timers, counts, strict=True)] for _ in range(_SAMPLES)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _sample(array):
    flat = array.ravel()
    return flat[np.linspace(0, len(flat) - 1, min(len(flat), _COMPARED), dtype=int)].tolist()


def measure(build, workload):
    """The totals are a training step's first three losses, or a loss and the norm of its gradient."""
    start = time.perf_counter()
    try:
        call = build(workload)
        first = call()
    except Unsupported:
        return None, None
    figures = {"first_call": time.perf_counter() - start}
    if workload.trains:
        return call, figures | {"totals": [float(first), float(call()), float(call())], "samples": []}
    loss, *gradients = (np.asarray(x, float) for x in first)
    norm = sum((x**2).sum() for x in gradients) ** 0.5
    return call, figures | {"totals": [loss.item(), norm], "samples": [*map(_sample, gradients)]}


def variations(build, workload, call, losses):
    """Our time on one thread, and with symbolic sizes, as multiples of the usual time."""
    import symgraph as sg

    others = [build(workload, symbolic=True)] if workload.trains and workload.batch else []
    for other in others:
        np.testing.assert_allclose([other() for _ in losses], losses, rtol=1e-3)
    usual, *symbolic = typical(call, *others)
    with sg.config.change_flags(num_threads=1):
        (alone,) = typical(call)
    return {"one_thread": alone / usual, "symbolic": symbolic[0] / usual if symbolic else None}


def answer(system, build, name, peak=None, details=False):
    workload = programs.make(name)
    if system == "symgraph":
        import symgraph as sg

        sg.config.flush_denormals = workload.trains  # as XLA always does, and PyTorch does here
    call, figures = measure(build, workload)
    if not call:
        return None
    figures |= {"seconds": typical(call)[0], "memory": peak_bytes()}
    if details:
        figures |= variations(build, workload, call, figures["totals"])
    if peak:
        figures |= {"limit": limits.limit(workload, peak), "dtype": workload.dtype}
    return figures


def hold_to_avx2():
    from symgraph_codegen import target

    narrow = target.Target(target.host().triple, "haswell", "+avx2,+fma,+f16c")
    target.host = lambda: narrow


def serve(system, *flags):
    answers, sys.stdout = sys.stdout, sys.stderr  # a library may print
    if system == "symgraph" and "--avx2" in flags:
        hold_to_avx2()
    build = SYSTEMS[system]()
    for line in sys.stdin:
        print(json.dumps(answer(system, build, **json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
