"""Real ranks, on this machine."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from symgraph import nn
from tests.distributed import ranks
from tests.nn import job, tagger
from tests.platforms import LACKS_MPI

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(LACKS_MPI, reason="no MPI is installed")


def mpiexec(count, *arguments):
    launcher = shutil.which(
        "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    assert launcher, "these tests need the mpi extra"
    command = [launcher, "-n", str(count), sys.executable, *arguments]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "120", "SYMGRAPH_NUM_THREADS": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=150)


def scenario(count, name, folder):
    return mpiexec(count, "-m", "tests.distributed.ranks", name, folder)


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


@cache
def alone():
    return (
        ranks.fit(None, mode="numpy"),
        ranks.outcome(*job.fit(None, 2, mode="numpy")),
        tagger.fit(tagger.trainer()),
        ranks.table(None),
    )


@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_number_of_ranks_trains_to_the_same_weights(count, tmp_path):
    run = scenario(count, "train", tmp_path)
    assert run.returncode == 0, run.stderr
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(count))
    assert_close(first["plain"], alone()[0])
    assert_close(first["table"], alone()[3])
    assert all(other == first | {"threads": []} for other in others)
    resumed = tagger.fit(tagger.trainer(), resume=max(tmp_path.glob("tagger/checkpoints/*")))
    for found in (first["accumulated"], first["whole"], resumed):
        assert_close(found, alone()[2])
    assert [x.name for x in tmp_path.glob("plain-*")] == ["plain-0"]
    assert run.stderr.count("epoch 3: loss") == 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert first["threads"] == [None if count == 1 else max(cores // count, 1)]
    assert [x.stem for x in tmp_path.glob("stateful/checkpoints/*")] == ["step-00000004"]
    assert_close(ranks.outcome(*job.fit(tmp_path / "stateful", 2, mode="numpy")), alone()[1])


def test_a_checkpoint_of_one_process_resumes_on_three(tmp_path):
    job.fit(tmp_path, 2, [nn.Callback(lambda trainer: trainer.stop(), steps=3)], mode="numpy")
    run = scenario(3, "resume", tmp_path)
    assert run.returncode == 0, run.stderr
    assert_close(json.loads(run.stdout), alone()[1])


@pytest.mark.parametrize(
    ("name", "message"),
    [("kill", "Killed"), ("raise", "ZeroDivisionError"), ("exit", "rank 1 of 2 failed")],
)
def test_a_failing_rank_ends_the_job_and_leaves_a_whole_checkpoint(name, message, tmp_path):
    run = scenario(2, name, tmp_path)
    assert run.returncode != 0 and message in run.stdout + run.stderr
    assert "TIMED OUT" not in run.stdout.upper()
    newest = max(tmp_path.glob("checkpoints/step-*"))
    assert newest.stem == "step-00000004" and np.isfinite(nn.load(newest).W.get_value()).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [("outside", "ZeroDivisionError"), ("unequal", "but epochs is"), ("nan", "The last good checkpoint is")],
)
def test_other_slips_end_the_job_too(name, message, tmp_path):
    run = scenario(2, name, tmp_path)
    assert run.returncode == 1 and message in run.stderr


def test_ctrl_c_on_one_rank_stops_all_after_the_same_step(tmp_path):
    run = scenario(2, "interrupt", tmp_path)
    assert run.returncode == 0 and run.stdout.count("stopped by interrupt at 6") == 2


def test_sigterm_on_one_rank_ends_the_job_at_a_checkpoint(tmp_path):
    run = scenario(2, "terminate", tmp_path)
    assert run.returncode != 0 and "stopped by" not in run.stdout and "Traceback" not in run.stderr
    assert max(tmp_path.glob("checkpoints/step-*")).stem == "step-00000006"


@pytest.mark.parametrize("name", ["slope", "large"])
def test_a_nan_gradient_stops_all_ranks_and_a_broadcast_may_exceed_2_gib(name, tmp_path):
    run = scenario(2, name, tmp_path)
    assert run.returncode == 0, run.stderr


def test_the_digits_example_ends_when_one_rank_cannot_read_its_data(tmp_path):
    example = "examples/nn/digits.py"
    run = mpiexec(1, example, ":", "-n", "1", sys.executable, example, "--data", tmp_path)
    assert run.returncode == 1 and "has no file with a name like" in run.stderr


def test_the_digits_example_runs_on_two_ranks():
    run = mpiexec(2, "examples/nn/digits.py")
    assert run.returncode == 0 and run.stdout.count("test accuracy") == 1, run.stderr
    assert float(run.stdout.split()[-1].rstrip("%")) > 90
