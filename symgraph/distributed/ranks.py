"""What the ranks of a communicator do together outside the graph. With no communicator, there is one rank."""

import hashlib
import pickle
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

from symgraph.configuration import config
from symgraph.cores import allowed_cores, available_cores, thread_count


def mpi() -> Any:
    try:
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second is mpi4py without an MPI library
        raise ImportError(
            f"this needs mpi4py and an MPI, which symgraph's mpi extra installs ({error})"
        ) from None


def communicator(comm: Any) -> Any:
    """`comm`, or for None every rank of the job."""
    comm = mpi().COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi().Intracomm):
        raise TypeError(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}")
    if comm.size > 1:
        _end_job_on_uncaught_errors()
    return comm


@cache
def _end_job_on_uncaught_errors() -> None:
    """Otherwise the rank waits in MPI_Finalize for the others, which wait for it."""
    sys.excepthook = lambda kind, error, trace: abort(error)


def abort(error: BaseException) -> NoReturn:
    world = mpi().COMM_WORLD
    report = "".join(traceback.format_exception(error))
    sys.stdout.flush()
    print(f"\nrank {world.rank} of {world.size} failed:\n{report}", end="", file=sys.stderr, flush=True)
    time.sleep(0.2)  # mpiexec drops what it has not yet forwarded when the abort reaches it
    world.Abort(1)
    raise SystemExit(1)


class Ranks:
    def __init__(self, comm: Any) -> None:
        self.size: int = 1 if comm is None else communicator(comm).size
        self.comm = comm if self.size > 1 else None
        self.rank: int = 0 if comm is None else comm.rank
        self.is_first = self.rank == 0
        # Before MPI 4, a communicator's own methods for Python objects fail on a message of over 2 GiB.
        self._objects: Any = None if self.comm is None else import_module("mpi4py.util.pkl5").Intracomm(comm)

    def shard(self, rows: int) -> slice:
        share, extra = divmod(rows, self.size)
        start = self.rank * share + min(self.rank, extra)
        return slice(start, start + share + (self.rank < extra))

    def from_first(self, value: Any) -> Any:
        return value if self.comm is None else self._objects.bcast(value)

    def gathered(self, value: Any) -> list[Any]:
        return [value] if self.comm is None else list(self._objects.allgather(value))

    def hold_alike(self, value: Any) -> bool:
        """Whether every rank has this value, by a digest, which is far cheaper than sending its arrays."""
        digest = hashlib.sha256()
        digest.update(pickle.dumps(value, 5, buffer_callback=lambda array: digest.update(array.raw())))
        return len(set(self.gathered(digest.digest()))) == 1

    def require_equal(self, **values: Any) -> None:
        """Ranks that disagree on how many exchanges there are would wait for each other for ever."""
        for rank, theirs in enumerate(self.gathered(values)):
            for name, value in values.items():
                if theirs[name] != value:
                    raise ValueError(
                        f"every rank must be given the same data and options, but {name} is {value} "
                        f"on rank {self.rank} and {theirs[name]} on rank {rank}"
                    )

    @contextmanager
    def failing_together(self, *common: type[BaseException]) -> Iterator[None]:
        """An exception ends the job, unless it is of a `common` kind, which all ranks raise at once."""
        try:
            yield
        except BaseException as error:
            if self.comm is None or isinstance(error, common):
                raise
            abort(error)

    @contextmanager
    def sharing_cores(self) -> Iterator[None]:
        """Unless the number of threads is set, each rank takes its share of the cores that it may use."""
        if self.comm is None:
            yield
            return
        cores = allowed_cores()
        machine = self.comm.Split_type(mpi().COMM_TYPE_SHARED)
        rivals = sum(not cores.isdisjoint(theirs) for theirs in machine.allgather(cores))
        machine.Free()
        share = min(max(available_cores() // rivals, 1), thread_count())
        with config.change_flags(num_threads=config.num_threads or share):
            yield
