"""Whole t-SNE fits at each library's defaults. Each runs in a fresh process with an empty cache.

The rows are Fashion-MNIST's (Debian's dataset-fashion-mnist), reduced to 50 columns by PCA. Past its 70,000
they are synthetic. The time includes imports, the neighbour search and compilation. The memory is the
whole process's peak, preparing the rows included.
"""

import argparse
import gzip
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.neighbors import NearestNeighbors

SYSTEMS = ["symgraph", "scikit-learn", "openTSNE"]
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
    labels, rows = rng.integers(30, size=size), rng.normal(0, 0.3, (size, 50))
    for label in range(30):
        members = labels == label
        centre, axes = rng.normal(0, 2, 50), rng.normal(0, 0.4, (10, 50))
        rows[members] += centre + rng.normal(size=(members.sum(), 10)) @ axes
    return rows.astype("float32"), labels


def fit(system, rows):
    if system == "symgraph":
        from symgraph.manifold import TSNE

        return TSNE(random_state=0).fit_transform(rows)
    if system == "scikit-learn":
        from sklearn.manifold import TSNE

        return TSNE(random_state=0, n_jobs=-1).fit_transform(rows)
    from openTSNE import TSNE

    return np.array(TSNE(random_state=0, n_jobs=-1).fit(rows))


def measure(system, size, folder):
    rows, labels = fashion(folder, size) if size <= FASHION_ROWS else synthetic(size)
    start = time.perf_counter()
    points = fit(system, rows)
    seconds = time.perf_counter() - start
    sample = np.random.default_rng(0).permutation(size)[:2000]
    before, after = (NearestNeighbors().fit(x).kneighbors(x[sample], 11)[1][:, 1:] for x in (rows, points))
    recall = (before[:, :, None] == after[:, None]).any(axis=2).mean()
    agreement = (labels[after] == labels[sample, None]).mean()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"| {size:,} | {system} | {seconds:.3g} s | {megabytes} MB | {recall:.3f} | {agreement:.3f} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tsne", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2500, 10_000, FASHION_ROWS])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has benchmarks/peers.txt")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, *options.sizes, options.data)
        return
    print(f"| rows | library | time | peak memory | recall | label agreement |\n|{'---|' * 6}", flush=True)
    for size, system in product(options.sizes, options.systems):
        python = sys.executable if system == "symgraph" else options.peers
        command = [python, "-m", "benchmarks.tsne", str(size), "--measure", system, "--data", options.data]
        with tempfile.TemporaryDirectory() as cache:
            subprocess.run(command, env=os.environ | {"SYMGRAPH_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()
