"""Print the time of elementwise work by size, to show where `config.parallel_work` belongs."""

import numpy as np
from scipy.linalg import blas
from threadpoolctl import threadpool_limits

import symgraph as sg
import symgraph.tensor as T
from benchmarks.measure import duration, typical


def compiled(update, size, parallel_work):
    x, y = (sg.shared(np.ones(size, "float32")) for _ in range(2))
    with sg.config.change_flags(parallel_work=parallel_work):
        return sg.function([], updates={y: update(T, x, y)})


def row(name, update, size):
    x, y = np.ones((2, size), "float32")
    serial, parallel, default = (
        compiled(update, size, work) for work in (1 << 60, size, sg.config.parallel_work)
    )
    times = typical(
        serial, parallel, lambda: update(np, x, y), *[lambda: blas.saxpy(x, y, a=0.5)] * ("tanh" not in name)
    )
    default()
    choice = "parallel" if "in parallel" in default.explain("loops") else "serial"
    return [name, f"{size:,}", *[*map(duration, times), "-"][:4], choice]


if __name__ == "__main__":
    updates = {"`y + 0.5 * x`": lambda m, x, y: y + 0.5 * x, "`tanh(x + y)`": lambda m, x, y: m.tanh(x + y)}
    print(
        "| float32 | elements | serial | parallel | NumPy | BLAS, one thread | default |\n" + "|---" * 7 + "|"
    )
    with threadpool_limits(1):  # idle BLAS workers would spin on our cores
        for name, update in updates.items():
            for power in (10, 12, 14, 16, 18, 22):
                print(f"| {' | '.join(row(name, update, 1 << power))} |")
