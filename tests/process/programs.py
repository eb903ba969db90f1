"""What the tests of process conditions run, here and in other processes."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np

import symgraph as sg
import symgraph.tensor as T


def pairwise(power=2):
    """A function whose kernel runs on the pool."""
    x = T.dvector()
    return sg.function([x], (abs(x[:, None] - x) ** power).sum())


def check(f, power=2, n=1500):
    gaps = np.arange(n)
    np.testing.assert_allclose(f(np.arange(float(n))), 2.0 * (n - gaps) @ gaps**power, rtol=1e-12)


def workers():
    return sum(thread.name == "symgraph-worker" for thread in threading.enumerate())


def python(script):
    """Run it with this module's names, and give what it printed. It must exit with 0 and no complaint."""
    command = [sys.executable, "-c", f"from {__name__} import *\n{textwrap.dedent(script)}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
