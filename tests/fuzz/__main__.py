"""Check random programs until enough have passed in a row. Run it again with the same folder to go on."""

import argparse
import gc
import io
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.fuzz import rare
from tests.fuzz.checking import drawn_case, search
from tests.fuzz.transforms import Transformed
from tests.fuzz.values import Choices

# Batches take these names and sizes in turn. All but the first are slow, and so get few programs.
_BATCHES = [("llvm", 940), ("numba", 20), ("transforms", 100), ("llvm", 940), ("export", 100)]


def batch_of(seed):
    """Its mode, what draws its cases, and its size."""
    from mpi4py import MPI

    rare.communicator = MPI.COMM_SELF
    name, count = _BATCHES[seed % len(_BATCHES)]
    return ("llvm", Transformed, count) if name == "transforms" else (name, drawn_case, count)


def run_batch(seed, folder):
    """A crash leaves no traceback, so each case's number is written down before it is drawn."""
    (mode, kind, count), latest = batch_of(seed), folder / f"{seed}.latest"
    gc.freeze()
    gc.set_threshold(100_000)  # the collector would take a tenth of the time
    passed = search(seed, count, mode, kind, lambda number: latest.write_text(str(number)))
    latest.unlink()
    return passed


def run_case(seed, number, left_out=()):
    mode, kind, _ = batch_of(seed)
    print(case := kind(Choices(seed, number, left_out), mode), flush=True)
    case.check()


def _run_silently(*case):
    sys.stdout = sys.stderr = io.StringIO()
    run_case(*case)


def needless_steps(seed, number):
    """The steps without which a case still fails. Each try has a process of its own, as it may crash."""
    (mode, kind, _), left_out, before = batch_of(seed), set(), None
    kind(choices := Choices(seed, number), mode)
    while left_out != before:
        before = set(left_out)
        for step in (n for n in reversed(choices.steps) if n not in before):
            process = multiprocessing.Process(target=_run_silently, args=(seed, number, left_out | {step}))
            process.start()
            process.join()
            left_out |= {step} if process.exitcode else set()
    return left_out


def batches_from(first_seed, folder, jobs):
    """Each seed in turn with its finished process, while later ones run."""

    def in_subprocess(seed):
        command = [sys.executable, "-m", "tests.fuzz", "--folder", str(folder), "--batch", str(seed)]
        quiet = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # its idle workers spin
        return seed, subprocess.run(command, stdout=subprocess.PIPE, text=True, env=quiet)

    pool, ahead = ThreadPoolExecutor(jobs), deque()
    try:
        for seed in itertools.count(first_seed):
            ahead.append(pool.submit(in_subprocess, seed))
            if len(ahead) >= 3 * jobs - 2:  # enough that no job waits behind a long batch
                yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_batches(wanted, folder, first_seed, jobs):
    log = folder / "log.jsonl"
    log.touch()
    done = [json.loads(line) for line in log.read_text().splitlines()]
    in_a_row = sum(itertools.takewhile(bool, (batch["passed"] for batch in reversed(done))))
    first_seed = done[-1]["seed"] + 1 if done else first_seed
    with closing(batches_from(first_seed, folder, jobs)) as batches:
        while in_a_row < wanted:
            seed, process = next(batches)
            passed = 0 if process.returncode else int(process.stdout.split()[-1])
            with log.open("a") as file:
                name = _BATCHES[seed % len(_BATCHES)][0]
                print(json.dumps({"seed": seed, "mode": name, "passed": passed}), file=file)
            if not passed:
                number = (folder / f"{seed}.latest").read_text()
                sys.exit(f"Batch {seed} ended with {process.returncode}. See --batch {seed} --case {number}")
            in_a_row += passed
            print(f"{in_a_row:,} in a row", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("programs", type=int, nargs="?", default=50_000, help="how many in a row")
    parser.add_argument("--folder", type=Path, default=Path("fuzz-run"), help="for the log")
    parser.add_argument("--first-seed", type=int, default=0, help="for a new folder")
    parser.add_argument("--jobs", type=int, default=1, help="how many batches run at once")
    parser.add_argument("--batch", type=int, metavar="SEED", help="run this batch alone")
    parser.add_argument("--case", type=int, metavar="NUMBER", help="print this case of it, and run it")
    parser.add_argument("--shrink", action="store_true", help="leave out the steps that it does not need")
    options = parser.parse_args()
    if options.case is not None:
        if options.batch is None:
            parser.error("--case needs --batch")
        case = options.batch, options.case
        run_case(*case, needless_steps(*case) if options.shrink else ())
        return
    options.folder.mkdir(exist_ok=True)
    if options.batch is None:
        run_batches(options.programs, options.folder, options.first_seed, options.jobs)
    else:
        print(run_batch(options.batch, options.folder))


if __name__ == "__main__":
    main()
