"""Classify scikit-learn's 1,797 small digits, or images in MNIST's format, with an MLP or a conv net.

python examples/nn/digits.py
python examples/nn/digits.py --data /usr/share/datasets/fashion-mnist --net conv --epochs 3
mpiexec -n 2 python examples/nn/digits.py --net conv
"""

import argparse
import gzip
import os
import re
import sys
import zlib
from pathlib import Path

import numpy as np

from symgraph import config, nn


def read_idx(path, axes):
    """An IDX file is two zero bytes, 8 for unsigned bytes, the number of axes, their sizes, and the data."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        if data[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it starts with other bytes")
        return np.frombuffer(data, "uint8", offset=4 + 4 * axes).reshape(np.frombuffer(data, ">u4", axes, 4))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole IDX file of bytes with {axes} axes: {error}") from None


def find_idx(folder, part, kind, axes):
    """Downloads often hold a file twice, packed and unpacked. Two that differ are two data sets."""
    pattern = f"[^.]*({part}).{kind}"
    paths = sorted(x for x in folder.rglob("*") if x.is_file() and re.match(pattern, x.name.lower()))
    if not paths:
        raise ValueError(f"{folder} has no file with a name like {part.split('|')[0]}-{kind}-idx{axes}-ubyte")
    array = read_idx(paths[0], axes)
    for other in paths[1:]:
        if not np.array_equal(read_idx(other, axes), array):
            raise ValueError(f"{paths[0]} and {other} differ: name a folder that holds one data set")
    return array


def idx_folder(folder):
    """Training and test sets, each as (count, 1, height, width) images from 0 to 1, and labels."""
    return [
        (find_idx(folder, part, "images", 3)[:, None] / np.float32(255), find_idx(folder, part, "labels", 1))
        for part in ("train", "t10k|test")
    ]


def small_digits():
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, is_test = (digits.images[:, None] / 16).astype("float32"), np.arange(len(digits.target)) % 5 == 0
    return [(images[rows], digits.target[rows]) for rows in (~is_test, is_test)]


def mlp(height, width, classes):
    return [nn.Flatten(), nn.Dense(height * width, 20, activation="sigmoid"), nn.Dense(20, classes)]


def conv(height, width, classes):
    """LeNet's shape. Small images are padded, or nothing would be left of them."""
    size, padding, lost = (5, "valid", 3) if min(height, width) >= 16 else (3, "same", 0)
    return [
        nn.Conv2D(1, 32, size, padding=padding, activation="relu", bias=False),
        nn.MaxPool2D(2),
        nn.Conv2D(32, 64, size, padding=padding, activation="relu", bias=False),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(64 * (height // 4 - lost) * (width // 4 - lost), 256, activation="relu"),
        nn.Dense(256, classes),
    ]


def communicator():
    """Every launcher of MPI sets one of these. Without one, the example needs no mpi4py."""
    if not {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & set(os.environ):
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a folder of IDX files, gzipped or not")
    parser.add_argument("--net", choices=["mlp", "conv"], default="mlp")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, help="by default 128 for the MLP and 64 for the conv net")
    parser.add_argument("--rate", type=float, help="by default 0.001, and 0.01 for the small digits")
    parser.add_argument("--run-dir", help="keep a log, a plot and checkpoints here, and resume from them")
    parser.add_argument("--mode", default=config.mode, help="cuda runs on an NVIDIA GPU")
    options, comm = parser.parse_args(), communicator()
    config.mode = options.mode

    (X, y), test = idx_folder(options.data) if options.data else small_digits()
    layers = (mlp if options.net == "mlp" else conv)(*X.shape[2:], classes=int(y.max()) + 1)
    net = nn.Sequential([*layers, nn.Softmax()], seed=0)
    optimizer = nn.Adam(options.rate or (1e-3 if options.data else 1e-2))
    trainer = nn.Trainer(net, "cross_entropy", optimizer, options.run_dir, comm=comm)
    batch_size = options.batch_size or (128 if options.net == "mlp" else 64)
    trainer.fit(X, y, options.epochs, batch_size, validation=test, resume=bool(options.run_dir))
    if comm is None or comm.rank == 0:
        print(net.summary(X.shape[1:]))
        print(f"test accuracy {trainer.evaluate(*test).accuracy:.2%}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, nn.DivergedError) as error:
        if communicator():
            from mpi4py.run import set_abort_status

            set_abort_status(1)  # or the other ranks would wait for this one
        sys.exit(f"error: {error}")
