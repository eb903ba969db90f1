"""Check random programs until enough have passed in a row. Run it again with the same log to go on."""

import argparse
import itertools
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.checking import search


def batch_of(seed):
    """Its mode and size. One program in 50 goes to numba, which compiles slowly."""
    return ("numba", 20) if seed % 2 else ("llvm", 980)


def in_subprocess(seed):
    """How many programs passed, or None. A crash leaves no traceback, so each is written down first."""
    with tempfile.NamedTemporaryFile("r") as latest:
        command = [sys.executable, "-m", "tests.fuzz", "--batch", str(seed), "--latest", latest.name]
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if process.returncode < 0:
            print(f"{signal.Signals(-process.returncode).name} in\n{latest.read()}", file=sys.stderr)
    return None if process.returncode else int(process.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("programs", type=int, nargs="?", default=50_000, help="how many in a row")
    parser.add_argument("--log", type=Path, default=Path("fuzz.log"), help="a line for each batch")
    parser.add_argument("--first-seed", type=int, default=0, help="for a new log")
    parser.add_argument(
        "--batch", type=int, metavar="SEED", help="run this batch alone, and shrink a failure"
    )
    parser.add_argument("--latest", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.batch is not None:
        mode, count = batch_of(options.batch)
        write_down = lambda case: options.latest and options.latest.write_text(str(case))  # noqa: E731
        print(search(options.batch, count, mode, shrinks=not options.latest, on_case=write_down))
        return
    options.log.touch()
    batches = [json.loads(line) for line in options.log.read_text().splitlines()]
    in_a_row = sum(itertools.takewhile(bool, (batch["passed"] for batch in reversed(batches))))
    for seed in itertools.count(batches[-1]["seed"] + 1 if batches else options.first_seed):
        print(f"{in_a_row:,} in a row")
        if in_a_row >= options.programs:
            return
        passed = in_subprocess(seed)
        with options.log.open("a") as log:
            print(json.dumps({"seed": seed, "mode": batch_of(seed)[0], "passed": passed}), file=log)
        if not passed:
            sys.exit(f"To repeat and shrink it: python -m tests.fuzz --batch {seed}")
        in_a_row += passed


if __name__ == "__main__":
    main()
