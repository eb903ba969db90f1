"""Print the time of each workload's exported step beside the JIT's, on one thread. It needs a C compiler."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from benchmarks import programs, systems
from benchmarks.measure import duration, typical

TARGET = 1.1
NAMES = [
    "xor",
    "mlp_small",
    "mlp_wide",
    "tsne",
    "layer_norm",
    "gru",
    "lenet",
    "log_density_float64",
    "embedding",
]
# Memory comes from malloc, as a user's would. C repeats the calls, since ctypes is slower than a step.
DRIVER = """
#include <stdlib.h>
#include "step.h"
static void *state, *workspace;
void start(void) {
    step_init(state = malloc(step_state_bytes()));
    workspace = malloc(step_workspace_bytes(NULL));
}
int repeat(const void *const *inputs, void *const *outputs, int count) {
    int code = 0;
    while (count-- && !code) code = step(NULL, inputs, outputs, state, workspace);
    return code;
}
"""
CALLS_OF_A_TINY_STEP = 100


def row(name, f, arguments, folder):
    files = sg.export(f, Path(folder, name, "step"), *arguments, library=False)
    source, library = files.object.with_name("driver.c"), files.object.with_name("driver.so")
    source.write_text(DRIVER, "utf-8")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, files.object, "-lm", "-o", library], check=True)
    driver = ctypes.CDLL(str(library))
    driver.start()
    expected = f(*arguments)
    result, arrays = np.empty_like(expected), [np.ascontiguousarray(x) for x in arguments]
    inputs, outputs = ((ctypes.c_void_p * len(x))(*(y.ctypes.data for y in x)) for x in (arrays, [result]))
    assert driver.repeat(inputs, outputs, 1) == 0
    np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9)
    count = CALLS_OF_A_TINY_STEP if name == "xor" else 1
    ours, jit = typical(lambda: driver.repeat(inputs, outputs, count), lambda: f(*arguments))
    ratio, size = ours / count / jit, files.object.stat().st_size
    verdict = f"{TARGET}" if ratio <= TARGET else f"{TARGET}, missed"
    cells = name, duration(ours / count), duration(jit), f"{ratio:.2f}", verdict, f"{size // 1000} kB"
    print("|", " | ".join(cells), "|")


def library_routines():
    """Where the JIT calls LAPACK or pocketfft, and exported code has its own."""
    A, rng = T.dmatrix(), np.random.default_rng(0)
    square = rng.normal(size=(200, 200))
    square = square @ square.T + 200 * np.eye(200)
    yield "solve_200", sg.function([A], T.linalg.solve(A, A[0])), [square]
    yield "cholesky_200", sg.function([A], T.linalg.cholesky(A)), [square]
    yield "eigh_50", sg.function([A], T.linalg.eigh(A)[1]), [square[:50, :50].copy()]
    yield "rfft_64x1024", sg.function([A], T.fft.rfft(A)), [rng.normal(size=(64, 1024))]


def main(names):
    print("| step | exported | JIT | ratio | target | object |\n|---|---|---|---|---|---|")
    with sg.config.change_flags(num_threads=1), tempfile.TemporaryDirectory() as folder:
        for name in filter(programs.PROGRAMS.__contains__, names or NAMES):
            step = systems.symgraph()(programs.make(name))
            row(name, step.func, step.args, folder)
        for name, f, arguments in library_routines():
            if name in names or not names:
                row(name, f, arguments, folder)


if __name__ == "__main__":
    main(sys.argv[1:])
