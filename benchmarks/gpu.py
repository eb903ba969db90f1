"""Training steps on an NVIDIA GPU, against JAX and torch.compile. Each system runs in a fresh process.

All hold their data on the GPU, multiply in full float32, and bring the loss to the host at every step.
"""

import argparse
import json
import subprocess
import sys

import numpy as np

from benchmarks import programs
from benchmarks.measure import duration, typical
from benchmarks.systems import SYSTEMS

PEERS = ["JAX", "torch.compile"]
TARGETS = {"tsne": 3, "kernel": 3, "mlp_wide": 1}  # over the best peer


def on_gpu(system, workload):
    """The system's step, or an exception if it would run anywhere else."""
    if system == "symgraph":
        import symgraph
        from symgraph_codegen.backends.cuda.devices import Gpu, device

        if not isinstance(device(), Gpu):
            raise RuntimeError("the simulator's times mean nothing: unset NUMBA_ENABLE_CUDASIM")
        symgraph.config.mode = "cuda"
        workload.batch = {name: device().arrays.asarray(x) for name, x in workload.batch.items()}
    elif system == "JAX":
        from jax import config

        config.update("jax_platforms", "cuda")
        config.update("jax_default_matmul_precision", "highest")
    else:
        import torch

        torch.set_default_device("cuda")
    step = SYSTEMS[system]()(workload)
    return lambda: float(step())


def measure(system, name, size):
    step = on_gpu(system, programs.make(name) if name == "mlp_wide" else programs.make(name, size))
    return {"losses": [step() for _ in range(3)], "step": typical(step)[0]}


def row(name, options):
    figures = {}
    for system in ["symgraph", *PEERS]:
        python = sys.executable if system == "symgraph" else options.peers
        command = [python, "-m", "benchmarks.gpu", "--size", str(options.size), "--only", system, name]
        figures[system] = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        losses, ours = figures[system]["losses"], figures["symgraph"]["losses"]
        if not np.allclose(losses, ours, rtol=1e-3):
            sys.exit(f"{name}: {system} has losses {losses}, and symgraph {ours}")
    ratio = min(figures[peer]["step"] for peer in PEERS) / figures["symgraph"]["step"]
    return [name, *(duration(x["step"]) for x in figures.values()), f"{ratio:.1f}x", f"{TARGETS[name]}x"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has both, built for CUDA")
    parser.add_argument("--size", type=int, default=20_000, help="the points of tsne and kernel")
    parser.add_argument("--only", nargs=2, metavar=("SYSTEM", "WORKLOAD"), help="print its figures as JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(*options.only, options.size)))
        return
    heading = ["workload", "symgraph", *PEERS, "over the best", "target"]
    for line in [heading, ["---"] * len(heading), *(row(name, options) for name in TARGETS)]:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
