"""Whole t-SNE fits at each library's defaults. Each runs in a fresh process with an empty cache.

The rows are Fashion-MNIST's (Debian's dataset-fashion-mnist), reduced to 50 columns by PCA. Past its 70,000
they are synthetic. The time includes imports, the neighbour search and compilation. The memory is the
whole process's peak, preparing the rows included. The peers run with malloc told to keep its pages.
Recall is the share of a point's 10 nearest neighbours that the map keeps, and label agreement is the share
of its 10 nearest in the map that have its label.
"""

import argparse
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.neighbors import NearestNeighbors

SYSTEMS = ["symgraph", "intelex", "scikit-learn", "openTSNE"]
# By dimensions and peer: how many times as fast symgraph should be, from each number of rows on.
TARGETS = {(2, "intelex"): {2500: 2, 10_000: 3}, (3, "scikit-learn"): {10_000: 3}}
MOST_TIME_IN_3D = 4  # as a multiple of the time in two dimensions
FASHION_ROWS = 70_000


def fashion(folder, size):
    def read(kind, offset):
        files = (folder / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k"))
        return np.concatenate(
            [np.frombuffer(gzip.decompress(x.read_bytes()), "u1", offset=offset) for x in files]
        )

    pixels = read("images-idx3", 16).reshape(-1, 784)[:size].astype("float32") / 255
    pixels -= pixels.mean(axis=0)
    axes = np.linalg.eigh(pixels.T @ pixels).eigenvectors[:, ::-1]
    return pixels @ axes[:, :50], read("labels-idx1", 8)[:size]


def synthetic(size):
    """Thirty clusters in 50 dimensions, each a Gaussian of ten dimensions with a little noise."""
    rng = np.random.default_rng(0)
    labels, rows = rng.integers(30, size=size), 0.3 * rng.standard_normal((size, 50), "float32")
    for label in range(30):
        members = labels == label
        centre, axes = rng.normal(0, 2, 50), rng.normal(0, 0.4, (10, 50))
        rows[members] += centre + rng.normal(size=(members.sum(), 10)) @ axes
    return rows, labels


def fit(system, rows, dimensions, verbose):
    if system == "symgraph":
        from symgraph.manifold import TSNE

        return TSNE(dimensions, random_state=0, verbose=verbose).fit_transform(rows)
    if system == "intelex":
        from sklearnex.manifold import TSNE

        return TSNE(dimensions, random_state=0).fit_transform(rows)
    if system == "scikit-learn":
        from sklearn.manifold import TSNE

        return TSNE(dimensions, random_state=0, n_jobs=-1).fit_transform(rows)
    from openTSNE import TSNE

    method = "auto" if dimensions < 3 else "bh"  # it has no grid in three dimensions
    return np.array(TSNE(dimensions, random_state=0, n_jobs=-1, negative_gradient_method=method).fit(rows))


def measure(system, size, dimensions, options):
    rows, labels = fashion(options.data, size) if size <= FASHION_ROWS else synthetic(size)
    start = time.perf_counter()
    points = fit(system, rows, dimensions, options.verbose)
    seconds = time.perf_counter() - start
    sample = np.random.default_rng(0).permutation(size)[:2000]
    before, after = (NearestNeighbors().fit(x).kneighbors(x[sample], 11)[1][:, 1:] for x in (rows, points))
    recall = (before[:, :, None] == after[:, None]).any(axis=2).mean()
    agreement = (labels[after] == labels[sample, None]).mean()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {"seconds": seconds, "megabytes": megabytes, "recall": recall, "agreement": agreement}


def in_fresh_process(system, size, dimensions, options):
    """The run with the median time."""
    from benchmarks.measure import KEEP_PAGES  # a process that measures must import nothing ahead of its time

    python, settings = (sys.executable, {}) if system == "symgraph" else (options.peers, KEEP_PAGES)
    command = [python, "-m", "benchmarks.tsne", str(size), "--measure", system, "--data", options.data]
    command += ["--dimensions", str(dimensions), *(["--verbose"] if options.verbose else [])]
    runs = []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as cache:
            output = subprocess.check_output(
                command, env=os.environ | settings | {"SYMGRAPH_CACHE_DIR": cache}
            )
        runs.append(json.loads(output.splitlines()[-1]))
    return sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]


def comparison(system, size, dimensions, seconds):
    """`seconds` holds this size's times so far, by system and dimensions."""
    own = seconds[system, dimensions]
    if system == "symgraph" and dimensions == 3 and (flat := seconds.get((system, 2))):
        return f"{own / flat:.1f}x its time in 2-D (at most {MOST_TIME_IN_3D}x)"
    if system == "symgraph" or ("symgraph", dimensions) not in seconds:
        return ""
    targets = [ratio for rows, ratio in TARGETS.get((dimensions, system), {}).items() if rows <= size]
    return f"{own / seconds['symgraph', dimensions]:.1f}x" + (f" (target {targets[-1]}x)" if targets else "")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tsne", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2500, 10_000, FASHION_ROWS])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--dimensions", nargs="+", type=int, choices=[2, 3], default=[2])
    parser.add_argument("--repeats", type=int, default=1, help="runs of each fit, of which the median counts")
    parser.add_argument("--verbose", action="store_true", help="show symgraph's progress bar")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure, *options.sizes, *options.dimensions, options)))
        return
    columns = [
        "rows",
        "dimensions",
        "library",
        "time",
        "over symgraph's",
        "peak memory",
        "recall",
        "label agreement",
    ]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for size in options.sizes:
        seconds = {}
        for dimensions in sorted(options.dimensions):
            for system in sorted(options.systems, key=SYSTEMS.index):
                run = in_fresh_process(system, size, dimensions, options)
                seconds[system, dimensions] = run["seconds"]
                cells = [f"{size:,}", str(dimensions), system, f"{run['seconds']:.3g} s"]
                cells += [comparison(system, size, dimensions, seconds), f"{run['megabytes']} MB"]
                print(f"| {' | '.join(cells)} | {run['recall']:.3f} | {run['agreement']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
