"""A run with every kind of state, for tests that kill it or share it out: job.py RUN_DIR."""

import sys

import numpy as np

from symgraph import nn


def net():
    layers = [
        nn.Embedding(6, 4),
        nn.GRU(4, 5, stateful=True),
        nn.BatchNorm(5),
        nn.Dropout(0.2),
        nn.Dense(5, 6),
    ]
    return nn.Sequential(layers, seed=0)


def fit(run_dir, epochs, callbacks=(), **options):
    tokens = np.random.default_rng(0).integers(6, size=(28, 5))
    optimizer = nn.Adam(0.01, schedule=nn.inverse_time_decay(0.1), clip_norm=1)
    trainer = nn.Trainer(net(), "cross_entropy", optimizer, run_dir, progress=False, **options)
    options = {"resume": bool(run_dir), "shuffle": True, "keep_best": True, "callbacks": callbacks}
    return trainer.net, trainer.fit(tokens[:, :-1], tokens[:, 1:], epochs, 4, validation=0.15, **options)


if __name__ == "__main__":
    sys.modules["matplotlib"] = None  # its import would be most of the run
    report = nn.Callback(lambda trainer: print(trainer.step, flush=True), steps=1)
    fit(sys.argv[1], 15, [report], checkpoint_every=1)
    input()  # until the test, which may be slower than this run, has killed it
