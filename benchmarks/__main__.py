"""Print each workload's time beside the peers', with its share of the machine's limit."""

import argparse
import statistics
import sys

from benchmarks.measure import duration
from benchmarks.programs import PROGRAMS, SUITES
from benchmarks.race import PEERS, Race

# Over the best peer. The others must reach 1.5, and 80% of the limit meets any target.
TARGETS = {
    **{"xor": 15, "mlp_small": 2.5, "tsne": 10, "kernel": 15, "layer_norm": 4, "gru": 3, "lenet": 2.5},
    **{"small_solves": 10, "kalman": 5, "gp_small": 3, "sliced_transport": 3, "transformer": 2, "counts": 3},
}


def speed_row(name, result, peers):
    target = TARGETS.get(name, 1.5)
    is_met = result.ratio >= target or result.share >= 0.8
    return {
        "workload": name,
        "symgraph": duration(result.ours["seconds"]),
        **{x: duration(result.peers[x]["seconds"]) if x in result.peers else "-" for x in peers},
        "over the best": f"**{result.ratio:.2f}x**",
        "target": f"{target}" if is_met else f"{target}, missed",
        "of the limit": f"{result.share:.0%}",
        "first call": duration(result.ours["first_call"]),
        "of JAX's": f"{result.first_call_ratio:.2f}",
    }


def details_row(name, result):
    return {
        "workload": name,
        "warm first call": duration(result.warm["first_call"]),
        "peak MB": f"{result.ours['memory'] / 1e6:.0f}",
        "JAX's": f"{result.peers['JAX']['memory'] / 1e6:.0f}",
        "one thread": f"{result.warm['one_thread']:.2f}",
        "symbolic sizes": f"{result.warm['symbolic']:.2f}" if result.warm["symbolic"] else "-",
    }


def print_table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines))


def spread(ratios):
    least, most = (
        f"{ratios[name]:.2f}x ({name})" for name in (f(ratios, key=ratios.get) for f in (min, max))
    )
    return f"{statistics.geometric_mean(ratios.values()):.2f}x in the geometric mean, from {least} to {most}"


def report(results):
    peers = [x for x in PEERS if any(x in result.peers for result in results.values())]
    print_table([speed_row(name, result, peers) for name, result in results.items()])
    print(f"Over the best peer: {spread({name: x.ratio for name, x in results.items()})}.")
    print(f"First call over JAX's: {spread({name: x.first_call_ratio for name, x in results.items()})}.\n")
    if rows := [details_row(name, result) for name, result in results.items() if result.warm]:
        print_table(rows)


def draw(results, path):
    from matplotlib import pyplot as plt

    names = sorted(results, key=lambda name: results[name].ratio)
    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.19 * len(names)), layout="constrained")
    for system, marker in zip(PEERS, "osD^vP", strict=True):
        rows = {k: results[name] for k, name in enumerate(names) if system in results[name].peers}
        ratios = [x.peers[system]["seconds"] / x.ours["seconds"] for x in rows.values()]
        axes.plot(ratios, list(rows), marker, label=system, alpha=0.8, markersize=5)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="time of a call, as a multiple of symgraph's", ylim=(-1, len(names)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(names)), names)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*SUITES, *PROGRAMS])}; by default all")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    parser.add_argument("--pytensor", help="a Python that has the current PyTensor, to race it on the steps")
    parser.add_argument("--avx2", action="store_true", help="keep every system from using AVX-512")
    parser.add_argument("--details", action="store_true", help="also give memory and other settings")
    parser.add_argument("--chart", help="also draw the ratios in this file")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SUITES, *PROGRAMS}:
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    wanted = {name for x in options.names or SUITES for name in SUITES.get(x, [x])}
    results = {}
    with Race(options) as race:
        print(f"The peak is {race.peak / 1e9:.0f} billion float32 multiply-adds a second.\n")
        for suite, members in SUITES.items():
            names = [name for name in members if name in wanted]
            for name in names:
                results[name] = race.run(name)
                print(*speed_row(name, results[name], PEERS).values(), sep=" | ", file=sys.stderr)
            if names:
                print(f"## {suite}\n")
                report({name: results[name] for name in names})
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
