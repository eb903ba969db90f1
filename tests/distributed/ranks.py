"""What each rank runs: python -m tests.distributed.ranks SCENARIO FOLDER."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from symgraph import distributed, nn
from symgraph.distributed.ranks import Ranks
from symgraph.ops import exchange
from tests.nn import job, tagger
from tests.nn.test_large_nets import fit_table


class Branches(nn.Layer):
    """Two exchanges that do not depend on each other, and that only a fixed order keeps apart."""

    def __init__(self):
        super().__init__()
        self.inner = [nn.BatchNorm(6), nn.Dense(6, 6, bias=False), nn.BatchNorm(6)]

    def forward(self, x, context):
        first, dense, second = self.inner
        return second(dense(x, context), context) + first(x, context)


def fit(comm, run_dir=None, epochs=3, seed=0, callbacks=(), **options):
    """Batches of 7, 7 and 2 rows: shards are uneven, and on three ranks one is empty."""
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(16, 4)), rng.integers(3, size=16), rng.integers(4, size=16)
    net = nn.Sequential([nn.Dense(4, 6, "tanh"), Branches(), nn.Dropout(0.2), nn.Dense(6, 3)], seed=seed)

    def slow_down(trainer):
        trainer.optimizer.rate *= 0.8
        trainer.evaluate(X, y)  # on one rank alone

    optimizer = nn.SGD(0.05, momentum=0.5, clip_norm=1)
    trainer = nn.Trainer(net, "cross_entropy", optimizer, run_dir, comm=comm, **options)
    history = trainer.fit(
        X, y, epochs, 7, (X, y), bool(run_dir), mask=weights, callbacks=[slow_down, *callbacks]
    )
    return outcome(net, history)


def outcome(net, history):
    values = {name: x.get_value().tolist() for name, x in net.variables().items()}
    return values | {"loss": history.loss, "validation": history.validation_loss}


def check_all_reduce(comm):
    x, n, ranks = T.dvector(), T.lscalar(), np.arange(1, comm.size + 1)
    total, count = distributed.all_reduce([x**2, n + 2**60], comm)
    slope = T.grad(n * T.sum(total), x)
    for mode in ("llvm", "numpy"):
        f = sg.function([x, n], [total, count, slope, T.grad(T.sum(slope), x)], mode)
        own = np.array([1.0, -2.0]) * (comm.rank + 1)
        expected = [
            np.array([1, 4]) * (ranks**2).sum(),
            ranks.sum() + comm.size * 2**60,
            2 * own * ranks.sum(),
            [2 * ranks.sum()] * 2,
        ]
        for result, value in zip(f(own, comm.rank + 1), expected, strict=True):
            assert np.array_equal(result, value) and result.dtype == ("float64" if result.ndim else "int64")
    state = sg.shared(float(comm.rank + 5))
    distributed.broadcast([state])
    assert state.get_value() == 5
    assert Ranks(comm).hold_alike({"a": np.arange(3)})
    assert Ranks(comm).hold_alike({"a": np.arange(3) * (comm.rank == 0)}) == (comm.size == 1)
    assert np.concatenate(comm.allgather(np.arange(4)[distributed.shard(4)])).tolist() == [0, 1, 2, 3]


def check_one_buffer_a_step(comm):
    sizes = []

    class Counting(type(comm)):
        def Allreduce(self, source, buffer):
            sizes.append(buffer.size)
            super().Allreduce(source, buffer)

    net = nn.Sequential([nn.Dense(2, 3), nn.Dense(3, 1)])
    trainer = nn.Trainer(net, "mse", comm=Counting(comm), progress=False, mode="numpy")
    trainer.fit(np.ones((8, 2)), np.ones(8), batch_size=4)
    assert sizes == [13 + 2] * 2 * (comm.size > 1)  # the gradients, the loss and the votes


def check_shared_memory(comm):
    """A window so small that the arrays go through it in pieces, which start and end inside them."""
    own = comm.Dup()
    shapes = [((3, 7), "float32"), ((0,), "float32"), ((), "float64"), ((90,), "int64"), ((201,), "float32")]
    whole = [np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype) for shape, dtype in shapes]
    whole[0][0, 0], whole[3][-1] = np.inf, 2**59 + 1
    shared = [sg.shared(x * x.dtype.type(comm.rank + 1)) for x in whole]
    with mock.patch.multiple(exchange, _FEWEST_SHARED_BYTES=0, _WINDOW_BYTES=1024):
        for mode in ("llvm", "numpy"):
            sums = sg.function([], distributed.all_reduce(shared, own), mode)()
            for found, x in zip(sums, whole, strict=True):
                assert np.array_equal(found, x * sum(range(comm.size + 1))) and found.dtype == x.dtype
    assert bool(exchange._window_of(own)) == (comm.size > 1)
    own.Free()


def table(comm):
    trainer = fit_table(comm=comm, mode="numpy")
    assert trainer._engine._sends_rows == (comm is not None and comm.size > 1)
    return {"rows": trainer.net[0].W.get_value()[-10:].tolist(), "loss": trainer.history.loss}


def train(comm, folder):
    check_shared_memory(comm)
    check_all_reduce(comm)
    check_one_buffer_a_step(comm)
    threads = []
    watch = nn.Callback(lambda _: threads.append(sg.config.num_threads), epochs=3)
    results = {"plain": fit(comm, folder / f"plain-{comm.rank}", seed=comm.rank, callbacks=[watch])}
    results["accumulated"] = tagger.fit(tagger.trainer(comm=comm), 2, 5)  # on three ranks a shard is empty
    results["table"] = table(comm)
    results["whole"] = tagger.fit(tagger.trainer(comm=comm), 10, 1)
    tagger.fit(tagger.trainer(folder / "tagger", comm=comm), stop_at=4)
    # A stateful run, which the test resumes on another number of ranks.
    job.fit(
        folder / "stateful",
        2,
        [nn.Callback(lambda t: t.step % 4 or t.stop(), steps=1)],
        comm=comm,
        mode="numpy",
    )
    (folder / f"{comm.rank}.json").write_text(json.dumps(results | {"threads": threads}))


def resume(comm, folder):
    result = outcome(*job.fit(folder, 2, comm=comm, mode="numpy"))
    if comm.rank == 2:
        print(json.dumps(result))


def failing(comm, folder, failure):
    """Rank 1 fails while it fetches its sixth batch, and rank 0 is then waiting for it."""

    def batches(epoch):
        for number in range(4):
            if (comm.rank, epoch, number) == (1, 1, 1):
                failure()
            yield np.ones((4, 2)), np.ones(4)

    trainer = nn.Trainer(nn.Dense(2, 1), "mse", run_dir=folder, comm=comm, mode="numpy", checkpoint_every=2)
    history = trainer.fit(batches, epochs=3)
    print(f"stopped by {history.stopped} at {trainer.step}")


def diverge(comm, folder):
    """Only the last rank's shard of the second batch is bad."""
    data = [(np.array([[1.0], [last]]), np.ones(2)) for last in (1, np.nan)]
    nn.Trainer(nn.Dense(1, 1), "mse", run_dir=folder, comm=comm, mode="numpy", checkpoint_every=1).fit(data)


def slope_diverges(comm, folder):
    """The loss is finite, and only the last rank's gradient is not."""
    net = nn.Dense(1, 1, "tanh")
    with pytest.raises(nn.DivergedError, match="a gradient of step 1"):
        nn.Trainer(net, "mse", comm=comm, mode="numpy").fit([(np.array([[1.0], [np.inf]]), np.zeros(2))])
    assert np.isfinite(net.W.get_value()).all()


def large(comm, folder):
    """Before MPI 4, a communicator's methods for objects fail above 2 GiB. A later MPI imitates that."""
    from mpi4py import MPI

    class Limited(type(comm)):
        def bcast(self, *_):
            raise OverflowError("the message is too large")

        allgather = bcast

    size = 2**31 + 64 if MPI.Get_version() < (4, 0) else 2**16
    value, ranks = np.zeros(size * (comm.rank == 0), "uint8"), Ranks(Limited(comm))
    value[-1:] = 7
    for send in (ranks.from_first, lambda x: ranks.gathered(x)[0]):
        received = send(value)
        assert (received.size, received[-1]) == (size, 7)


SCENARIOS = {
    "slope": slope_diverges,
    "large": large,
    "terminate": lambda *args: failing(*args, lambda: signal.raise_signal(signal.SIGTERM)),
    "nan": diverge,
    "train": train,
    "resume": resume,
    "kill": lambda *args: failing(*args, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "raise": lambda *args: failing(*args, lambda: 1 / 0),
    "exit": lambda *args: failing(*args, sys.exit),
    "interrupt": lambda *args: failing(*args, lambda: signal.raise_signal(signal.SIGINT)),
    "outside": lambda comm, _: sg.function(
        [], distributed.all_reduce(1.0) / (1 / (1 - comm.rank)), "numpy"
    )(),
    "unequal": lambda comm, _: fit(comm, epochs=1 + comm.rank),
}

if __name__ == "__main__":
    from mpi4py import MPI

    sys.modules["matplotlib"] = None  # its import would be most of the run
    SCENARIOS[sys.argv[1]](MPI.COMM_WORLD, Path(sys.argv[2]))
