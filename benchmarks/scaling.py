"""How well one-thread ranks share the conv net's training: mpiexec -n 2 python -m benchmarks.scaling

Efficiency is one rank's time for a step over (ranks * their time), at the same global batch. While one rank
is timed alone, the others sleep. Rounds of the two alternate, and each round gives one efficiency.
"""

import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

import symgraph as sg
from examples.nn.digits import conv
from symgraph import nn

COMM, ROWS, ROUNDS = MPI.COMM_WORLD, 3072, 9


def stepper(comm, batch_size):
    """A function that trains for an epoch and gives the seconds of a step."""
    rng = np.random.default_rng(0)
    X, y = rng.random((ROWS, 1, 28, 28), "float32"), rng.integers(10, size=ROWS)
    trainer = nn.Trainer(nn.Sequential(conv(28, 28, 10), seed=0), comm=comm, progress=False)

    def epoch():
        start = time.perf_counter()
        trainer.fit(X, y, batch_size=batch_size)
        return (time.perf_counter() - start) * batch_size / ROWS

    trainer.fit(X[:batch_size], y[:batch_size], batch_size=batch_size)
    return epoch


def meet():
    """A barrier that leaves the core idle, as MPI's own does not."""
    request = COMM.Ibarrier()
    while not request.Test():
        time.sleep(0.005)
    COMM.Barrier()


def exchange_seconds():
    weights = sum(x.get_value().size for x in nn.Sequential(conv(28, 28, 10)).parameters)
    buffer, times = np.zeros(weights, "float32"), []
    for _ in range(50):
        start = time.perf_counter()
        COMM.Allreduce(MPI.IN_PLACE, buffer)
        times.append(time.perf_counter() - start)
    return buffer.nbytes, statistics.median(times)


def main():
    sg.config.num_threads = 1
    lines = [f"| global batch | 1 rank | {COMM.size} ranks | efficiency | range |\n|---|---|---|---|---|"]
    for batch_size in map(int, sys.argv[1:] or [64, 128, 256]):
        alone = stepper(None, batch_size) if COMM.rank == 0 else lambda: 0
        together, rounds = stepper(COMM, batch_size), []
        for _ in range(ROUNDS):
            one = alone()
            meet()
            rounds.append((one, together()))
        one, many = map(statistics.median, zip(*rounds, strict=True))
        ratios = [first / second / COMM.size for first, second in rounds]
        lines.append(
            f"| {batch_size} | {one * 1e3:.1f} ms | {many * 1e3:.1f} ms | "
            f"**{statistics.median(ratios):.0%}** | {min(ratios):.0%} to {max(ratios):.0%} |"
        )
    size, seconds = exchange_seconds()
    if COMM.rank == 0:
        print(
            *lines, f"\nMPI alone sums {size / 1e6:.2f} MB of gradients in {seconds * 1e3:.2f} ms.", sep="\n"
        )


if __name__ == "__main__":
    main()
