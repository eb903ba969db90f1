"""Whole fits on Fashion-MNIST, against PyTorch's loop. Each runs in a fresh process with an empty cache.

The clock runs from building the net to the end of the last epoch, so it counts compilation and no imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FITS = {"mlp": (10, 128), "conv": (3, 64)}  # epochs and batch size


def fit_symgraph(name, X, y, X_test):
    from examples.nn import digits
    from symgraph import nn

    start = time.perf_counter()
    net = nn.Sequential([*getattr(digits, name)(28, 28, 10), nn.Softmax()], seed=0)
    nn.Trainer(net, "cross_entropy", nn.Adam(1e-3), progress=False).fit(X, y, *FITS[name])
    return time.perf_counter() - start, net.predict(X_test)


def fit_torch(name, X, y, X_test):
    """With PyTorch's fast idioms: fused Adam, channels last, flushed subnormals and no DataLoader."""
    import torch
    import torch._dynamo  # the first optimiser would import it on the clock
    from torch import nn

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    X, y, (epochs, batch_size) = torch.tensor(X), torch.tensor(y).long(), FITS[name]
    start = time.perf_counter()
    if name == "mlp":
        net = nn.Sequential(nn.Flatten(), nn.Linear(784, 20), nn.Sigmoid(), nn.Linear(20, 10))
    else:
        net = nn.Sequential(
            *(nn.Conv2d(1, 32, 5, bias=False), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5, bias=False), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 10)),
        ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(X)).split(batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(X[rows]), y[rows]).backward()
            optimizer.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return seconds, torch.cat([net(part) for part in torch.tensor(X_test).split(256)]).numpy()


def measure(system, name, arrays):
    X, y, X_test, y_test = np.load(arrays).values()
    seconds, outputs = {"symgraph": fit_symgraph, "PyTorch": fit_torch}[system](name, X, y, X_test)
    print(json.dumps([seconds, (outputs.argmax(1) == y_test).mean()]))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--net", choices=FITS, help="by default both")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    from examples.nn.digits import idx_folder

    print("| net | symgraph | accuracy | PyTorch | accuracy | speed-up |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        arrays = Path(folder, "data.npz")
        np.savez(arrays, *(array for part in idx_folder(options.data) for array in part))
        for name in [options.net] if options.net else FITS:
            results = []
            for system, python in (("symgraph", sys.executable), ("PyTorch", options.peers)):
                command = [python, "-m", "benchmarks.training", "--measure", system, name, arrays]
                environment = os.environ | {"SYMGRAPH_CACHE_DIR": str(Path(folder, name))}
                results.append(json.loads(subprocess.check_output(command, env=environment)))
            cells = " | ".join(f"{seconds:.3g} s | {accuracy:.1%}" for seconds, accuracy in results)
            print(f"| {name} | {cells} | **{results[1][0] / results[0][0]:.2f}x** |", flush=True)


if __name__ == "__main__":
    main()
