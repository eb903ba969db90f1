"""The machine's limits, measured: how fast it multiplies, and how fast it reads."""

import ctypes
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def peak_rate():
    """Float32 multiply-adds a second on all threads, in a loop that does nothing else."""
    import symgraph as sg
    from symgraph_codegen import target
    from symgraph_codegen.backends.llvm import jit
    from symgraph_codegen.backends.llvm.builder import POINTER, VOID, Module
    from symgraph_codegen.backends.llvm.threads import POOL
    from symgraph_codegen.dtypes import FLOAT32

    sg.function([], sg.shared(np.ones(1)) + 1)()  # the pool now knows its threads
    module, chains, steps = Module(target.host()), 12, 1 << 23
    b, lanes = module.function("spin", VOID, data=POINTER), target.host().vector_bytes // 4
    places = [b.element(b.parameters[0], n * lanes, FLOAT32) for n in range(chains + 1)]
    factor, *sums = (b.load(place, FLOAT32, lanes) for place in places)
    with b.loop(0, steps, carried=sums) as step:
        step.carried = [b.intrinsic("fmuladd", total, factor, factor) for total in step.carried]
    for place, total in zip(places, step.carried, strict=False):
        b.store(place, total)
    b.ret()
    library = jit.load([jit.Translation(str(module), target.host()).result()], {}, ["spin"])
    spin, data = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"]), np.zeros((POOL.threads, 256), "f")
    with ThreadPoolExecutor(len(data)) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(spin, (x.ctypes.data for x in data))), number=1))
    return len(data) * steps * chains * lanes / seconds


def reading_time(size):
    import symgraph as sg

    total = sg.function([], sg.shared(np.ones(size // 4, "float32")).sum())
    return min(timeit.repeat(total, number=1, repeat=20))


def limit(workload, peak):
    """The least time for a call: that of its operations at the peak rate, or of its bytes at a sum's."""
    computing = workload.operations * np.dtype(workload.dtype).itemsize / 4 / peak
    size = max(workload.least_bytes, 1 << 20)  # a smaller sum would measure the cost of a call
    return max(computing, workload.least_bytes * reading_time(size) / size)
