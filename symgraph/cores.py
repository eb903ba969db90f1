"""How many threads to use: the user's setting, or else what the system lets this process have."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from symgraph.configuration import MAX_THREADS, config


def thread_count() -> int:
    if config.num_threads:
        return config.num_threads
    # joblib, Dask and job schedulers tell each of their workers its share through OpenMP's variable.
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(available_cores(), (share.isdecimal() and int(share)) or MAX_THREADS, MAX_THREADS)


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores() -> int:
    cores = len(allowed_cores())
    return min(cores, cpu_quota() or cores)


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that Linux's control groups allow, rounded up, as in `docker run --cpus`."""
    quotas = []
    for folder in _control_groups(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, version 1
            with suppress(OSError, ValueError):  # no such file, or the word "max"
                quota, period = (int(x) for name in files for x in (folder / name).read_text().split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and all above them. A container sees its own group as the topmost."""
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount, group = root / "sys/fs/cgroup" / (controllers and "cpu"), PurePosixPath(path[1:])
                yield from (mount / folder for folder in (group, *group.parents))
