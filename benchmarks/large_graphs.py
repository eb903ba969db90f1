"""Print each step's processor time on graphs of 50,000 nodes, and its ratio to that at a tenth the size.

Usage: python -m benchmarks.large_graphs [nodes [shape ...]]

The nodes are those of the cost and its gradients together.
"""

import pickle
import sys
import time

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.traversal import toposort

X = np.linspace(0.1, 0.9, 40)


def weights(count, value):
    return [sg.shared(value * (1 - number / (50 * count))) for number in range(count)]


def chain(x, count):
    y = w = sg.shared(X)
    for _ in range(count):
        y = T.tanh(y * w + x)
    return y.sum(), [w]


def deep_net(x, count):
    h, parameters = x, weights(count, np.eye(len(X)))
    for W in parameters:
        h = T.tanh(h @ W)
    return h.sum(), parameters


def many_terms(x, count):
    parameters = weights(count, X)
    return sum(((x - w) ** 2).sum() for w in parameters), parameters


def many_lengths(x, count):
    parameters = [sg.shared(np.full(9000 + number, 0.5)) for number in range(count)]
    return sum(T.tanh(w * x[0]).sum() for w in parameters), parameters


def scalars(x, count):
    y, parameters = x[0], weights(count, 0.5)
    for number, w in enumerate(parameters):
        y = T.tanh(y * w + x[number % len(X)])
    return y, parameters


def lookups(x, count):
    h, parameters = x, weights(count, X)
    for w in parameters:
        h = T.tanh(h + w[T.cast(h * 30, "int64")])
    return h.sum(), parameters


def stacked(x, count):
    w = sg.shared(X)
    return T.tanh(T.stack([T.tanh(w + number / count) * x for number in range(count)])).sum(), [w]


def stacked_scalars(x, count):
    parameters = weights(count, 0.5)
    return T.tanh(T.stack([w * x[0] for w in parameters])).sum(), parameters


def host_calls(x, count):
    h, parameters = x, weights(count, X)
    for w in parameters:
        h = T.erfcx(h * w)
    return h.sum(), parameters


def branches(x, count):
    h = w = sg.shared(X)
    for number in range(count):
        h = sg.ifelse(x[0] < number + 1, T.tanh(h), x)
    return h.sum(), [w]


SHAPES = {
    shape.__name__: shape
    for shape in (
        chain,
        deep_net,
        many_terms,
        many_lengths,
        scalars,
        lookups,
        stacked,
        stacked_scalars,
        host_calls,
        branches,
    )
}


def steps(shape, count):
    """Yields each step's name once it is done."""
    x = T.dvector("x")
    cost, parameters = shape(x, count)
    yield "build"
    gradients = T.grad(cost, parameters)
    yield "differentiate"
    f = sg.function([x], cost, updates=[(w, w - g) for w, g in zip(parameters, gradients, strict=True)])
    value = f(X)
    yield "compile"
    sg.dprint([cost, *gradients], "str")
    yield "print"
    pickle.loads(pickle.dumps([f, gradients]))
    yield "pickle"
    assert np.isfinite(value)


def count_for(shape, nodes):
    def nodes_of(count):
        cost, parameters = shape(T.dvector(), count)
        return len(toposort([cost, *T.grad(cost, parameters)]))

    return -(-nodes * 10 // (nodes_of(20) - nodes_of(10)))


def seconds(shape, count):
    times, start = {}, time.process_time()
    for name in steps(shape, count):
        times[name], start = time.process_time() - start, time.process_time()
    return times


def main(nodes=50_000, *names):
    sg.config.cache_bytes = 0
    print("| graph |", " | ".join(header := seconds(chain, 3)), "|\n|" + "---|" * (1 + len(header)))
    for name in names or SHAPES:
        count = count_for(SHAPES[name], int(nodes) // 10)
        small, large = seconds(SHAPES[name], count), seconds(SHAPES[name], 10 * count)
        cells = (f"{large[step]:.2f} s ({large[step] / small[step]:.0f}x)" for step in header)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
