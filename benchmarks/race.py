"""Race symgraph and its peers on one workload after another, and check that their results agree."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from benchmarks import limits, programs
from benchmarks.measure import KEEP_PAGES, hold_to_avx2
from benchmarks.systems import SYSTEMS

PEERS = list(SYSTEMS)[1:]
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "NUMBA_CPU_NAME": "haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    # With the cache of a run under AVX-512, torch.compile gives wrong results.
    "TORCHINDUCTOR_CACHE_DIR": os.path.expanduser("~/.cache/torchinductor-avx2"),
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


@dataclass
class Result:
    ours: dict
    peers: dict  # the figures of each that can run the workload
    warm: dict | None  # ours again with the cache on disk, and its variations

    @property
    def ratio(self):
        return min(figures["seconds"] for figures in self.peers.values()) / self.ours["seconds"]

    @property
    def share(self):
        return self.ours["limit"] / self.ours["seconds"]

    @property
    def first_call_ratio(self):
        return self.ours["first_call"] / self.peers["JAX"]["first_call"]


class Race(ExitStack):
    """symgraph and JAX start anew for each workload, as their first calls count. The others stay running."""

    def __init__(self, options):
        super().__init__()
        if options.avx2:
            hold_to_avx2()
        self.options, self.peak, self.running = options, limits.peak_rate(), {}

    def _start(self, system, cache=""):
        options, is_ours = self.options, system == "symgraph"
        python = sys.executable if is_ours else options.pytensor if system == "PyTensor" else options.peers
        settings = {"SYMGRAPH_CACHE_DIR": cache} if is_ours else KEEP_PAGES
        return subprocess.Popen(
            [
                python,
                "-W",
                "ignore",
                "-m",
                "benchmarks.measure",
                system,
                *(["--avx2"] if options.avx2 else []),
            ],
            env=os.environ | settings | (_AVX2 if options.avx2 else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def _ask(self, system, cache="", **request):
        with ExitStack() as fresh:
            if system in ("symgraph", "JAX"):
                process = fresh.enter_context(self._start(system, cache))
            else:
                process = self.running.get(system) or self.enter_context(self._start(system))
                self.running[system] = process
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{request['name']}: {system} failed"))

    def run(self, name):
        with tempfile.TemporaryDirectory() as cache:
            ours = self._ask("symgraph", cache, name=name, peak=self.peak)
            warm = self._ask("symgraph", cache, name=name, details=True) if self.options.details else None
        has_pytensor = self.options.pytensor and name in programs.SUITES["steps"]
        found = {x: self._ask(x, name=name) for x in PEERS if x != "PyTensor" or has_pytensor}
        peers = {system: figures for system, figures in found.items() if figures}
        for system, figures in peers.items():
            _check(name, system, figures, ours)
        return Result(ours, peers, warm)


def _check(name, system, theirs, ours):
    """Single elements of a float32 gradient are less sure than its norm, as rounding can flip a ReLU."""
    if not np.allclose(theirs["totals"], ours["totals"], rtol=1e-4 if ours["samples"] else 1e-3, atol=0):
        sys.exit(f"{name}: {system} gives {theirs['totals']}, and symgraph {ours['totals']}")
    tolerance = 1e-2 if ours["dtype"] == "float32" else 1e-8
    for position, (found, expected) in enumerate(zip(theirs["samples"], ours["samples"], strict=True)):
        if not np.linalg.norm(np.subtract(found, expected)) <= tolerance * np.linalg.norm(expected):
            sys.exit(
                f"{name}: gradient {position} is {found[:4]} in {system}, and {expected[:4]} in symgraph"
            )
