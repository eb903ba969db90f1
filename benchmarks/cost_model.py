"""The cost model against the clock: each kernel's estimated time beside its measured time, on one thread.

    python -m benchmarks.cost_model [--all]

The scheduler only compares estimates, so what matters is that the ratio is about the same for every kernel.
"""

import argparse
import math
import statistics
from dataclasses import replace

import numpy as np
from scipy.stats import spearmanr

import symgraph as sg
import symgraph.tensor as T
from benchmarks.limits import peak_rate
from symgraph_codegen import target
from symgraph_codegen.dtypes import FLOAT32
from symgraph_codegen.passes.cost import elements, multiply_add_cycles, traffic_cycles
from symgraph_codegen.passes.fusion import StorageClass
from symgraph_codegen.passes.task_cost import NestModel
from symgraph_codegen.runtime.lock import compiling

SHORTEST = 3e-6  # seconds; the clock's own cost would distort a shorter kernel
rng = np.random.default_rng(0)


def array(*shape, dtype="float32"):
    return sg.shared((0.3 * rng.standard_normal(shape)).astype(dtype))


def with_gradient(cost, *wrt):
    return [cost, *T.grad(cost, list(wrt))]


def chain(n):
    x = array(n)
    return [(T.tanh(x) * T.exp(-x * x) / (2 + x)).sum()]


def dot(n):
    return [array(n, dtype="float64") @ array(n, dtype="float64")]


def row_and_column_sums(width):
    x = array(200_000 // width, width)
    return [(x * x).sum(0), abs(x).sum(1)]


def softmax(classes):
    x = array(100_000 // classes, classes)
    return with_gradient((T.nnet.softmax(x) ** 2).sum(), x)


def unit_vectors(d):
    x = array(100_000 // d, d)
    return with_gradient(T.tanh(x / T.sqrt((x * x).sum(1, keepdims=True) + 1)).sum(), x)


def regression(d):
    x, w = array(100_000 // d, d, dtype="float64"), array(d, dtype="float64")
    return with_gradient(T.nnet.softplus(x @ w).sum(), w)


def mixture(components):
    x, means, weights = (array(n, dtype="float64") for n in (5000, components, components))
    return with_gradient(T.logsumexp(weights - (x[:, None] - means) ** 2, axis=1).sum(), means, weights)


def distances(d):
    x = array(600, d)
    return with_gradient(T.exp(-((x[:, None] - x) ** 2).sum(2)).sum(), x)


def stacked_products(d):
    a, b = (array(1000, d, d, dtype="float64") for _ in range(2))
    return [((a @ b) ** 2).sum()]


def lookups(width):
    table, rows = array(500, width), sg.shared(rng.integers(500, size=20_000))
    return with_gradient((table[rows] * array(20_000, width)).sum() ** 2, table)


def laplacian(side):
    u = array(side, side)
    around = sum(T.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
    return [((around - 4 * u) ** 2).sum()]


def transposed_sum(side):
    return [(array(side, side).T * array(side, side)).sum()]


def dense_layer(width):
    return [T.tanh(array(256, width) @ array(width, width)).sum()]


PROGRAMS = {
    chain: (20_000, 1_000_000),
    dot: (20_000, 300_000, 4_000_000),
    row_and_column_sums: (3, 20, 1000),
    softmax: (2, 5, 17, 100),
    unit_vectors: (2, 3, 9, 50),
    regression: (3, 15, 100),
    mixture: (2, 3, 7, 30),
    distances: (2, 4, 9, 40),
    stacked_products: (2, 3, 5, 8),
    lookups: (1, 3, 32),
    laplacian: (100, 700),
    transposed_sum: (100, 700),
    dense_layer: (64, 256),
}


def estimated_cycles(function):
    """For each kernel, the longer of the time of its nests and of its traffic with the arrays in memory."""
    compilation = function._program.executables[-1].compilation
    machine = compilation.target
    with compiling(compilation.interned):
        groups = replace(compilation).schedule.results["name_kernels"].main.groups
        layouts = {task.stage: task.layout for group in groups for task in group.tasks}
        estimates = {}
        for group in groups:
            stages = {x for task in group.tasks for x in (task.stage, *(load.source for load in task.loads))}
            in_memory = [x for x in stages if group.storage.get(x) in (None, StorageClass.MEMORY)]
            moved = sum(elements(x.shape) * x.dtype.itemsize for x in in_memory)
            computing = sum(nest_cycles(nest, layouts, machine) for nest in group.nests)
            estimates[group.name] = max(computing, traffic_cycles(moved, moved, machine))
    return estimates


def nest_cycles(nest, layouts, machine):
    if nest[0].contraction:
        return multiply_add_cycles(elements(x.extent for x in nest[0].loops), nest[0].stage.dtype, machine)
    return NestModel(nest, machine).fastest(layouts).cycles


def measured_seconds(function):
    """The least time of each kernel in 20 calls."""
    least = {}
    for _ in range(20):
        function.profile.reset()
        function()
        for name, _, seconds, _ in function.profile.kernels:
            least[name] = min(seconds, least.get(name, math.inf))
    return least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="list every kernel, not only the worst")
    options = parser.parse_args()
    sg.config.num_threads = 1
    clock = peak_rate() * multiply_add_cycles(1, FLOAT32, target.host())  # cycles a second
    kernels = []
    for program, sizes in PROGRAMS.items():
        for size in sizes:
            outputs = program(size)
            function = sg.function([], outputs, profile=True)
            for actual, expected in zip(function(), sg.function([], outputs, mode="numpy")(), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max())
            measured = measured_seconds(function)
            kernels += [
                (f"{program.__name__}({size}) {name}", cycles / clock, measured[name])
                for name, cycles in estimated_cycles(function).items()
                if measured[name] >= SHORTEST
            ]
    kernels.sort(key=lambda kernel: kernel[2] / kernel[1])
    print(f"{'kernel':32}{'estimated':>14}{'measured':>14}{'ratio':>8}")
    for name, estimated, measured in kernels if options.all else kernels[:4] + kernels[-4:]:
        print(f"{name:32}{estimated * 1e6:11.1f} us{measured * 1e6:11.1f} us{measured / estimated:8.2f}")
    _, estimates, measurements = zip(*kernels, strict=True)
    deciles = statistics.quantiles(np.divide(measurements, estimates), n=10)
    programs = sum(map(len, PROGRAMS.values()))
    print(f"\n{len(kernels)} kernels of {programs} programs, at {clock / 1e9:.1f} GHz")
    print(f"measured over estimated: median {deciles[4]:.2f}, 80% from {deciles[0]:.2f} to {deciles[-1]:.2f}")
    print(f"spread {deciles[-1] / deciles[0]:.2f}, the 90th percentile over the 10th")
    correlation = spearmanr(estimates, measurements).statistic
    print(f"rank correlation {correlation:.3f}")


if __name__ == "__main__":
    main()
