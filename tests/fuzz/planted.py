"""Show that the search can fail: plant each of these bugs in a copy of the source, and look for it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SEEDS = [0, 2, 4]

# For each: the file, the right text and the wrong one.
BUGS = {
    "a tail mask one lane too long": (
        "codegen/backends/llvm/builder.py",
        "int(lane < count)",
        "int(lane <= count)",
    ),
    "a sum that ignores its tail mask": (
        "codegen/backends/llvm/emitter.py",
        "b.select(self.mask, new, old) if self.mask and old.lanes > 1 else new",
        "new",
    ),
    "a division whose idle lanes LLVM takes for zeros": (
        "codegen/backends/llvm/scalar.py",
        'b.intrinsic("arithmetic.fence", quotient) if quotient.lanes > 1 else quotient',
        "quotient",
    ),
    "swapped axes in a transposed temporary": (
        "codegen/passes/storage.py",
        "[self.shape[axis] for axis in axes]",
        "self.shape",
    ),
    "an update in place while the old value is read": (
        "codegen/passes/fusion.py",
        "position if _is_pointwise(task, load) else position + 1",
        "position",
    ),
    "an arena slot reused one kernel early": (
        "codegen/passes/allocation.py",
        "live[buffer][-1] == position",
        "live[buffer][-1] == position + 1",
    ),
    "a maximum that drops NaN": (
        "codegen/backends/llvm/scalar.py",
        'return b.select(b.compare(y, "uno", y), y, result)',
        "return result",
    ),
    "a multiply fused into an add": (
        "codegen/backends/llvm/values.py",
        "        lanes = max(arg.lanes for arg in args)\n",
        "        if op == 'add' and expr.is_float and expr.args[0].op == 'mul':\n"
        "            x, y = expr.args[0].args\n"
        "            return self.expr(x.apply('fma', y, expr.args[1]))\n"
        "        lanes = max(arg.lanes for arg in args)\n",
    ),
    "a division by a shared reciprocal": (
        "symgraph/compile/rules/elementwise.py",
        "    if op is scalar.Sqr:\n",
        "    if op is scalar.Div and not args[1].free:\n"
        "        return args[0] * (1 / args[1])\n"
        "    if op is scalar.Sqr:\n",
    ),
    "flushed subnormals": (
        "symgraph/configuration.py",
        "flush_denormals: bool = False",
        "flush_denormals: bool = True",
    ),
    "an update applied term by term": (
        "symgraph/compile/rules/indexing.py",
        "if len(terms) == 1 and not may_repeat(groups[0][1:]):",
        "if len(terms) == 1 and op.scalings:",
    ),
}
# The search for these compares the transforms with each other.
TRANSFORM_BUGS = {
    "a loop's tangent that skips a step": (
        "symgraph/ops/scan_jvp.py",
        "found.get(next_values[x]) or nothing_like(x)",
        "seed",
    ),
    "a row that runs on after it has stopped": (
        "symgraph/ops/scan_batch.py",
        "updates = held | ",
        "updates = updates | ",
    ),
}


def is_caught(name, seed, programs):
    """Whether the search fails, in a copy of the source that has this bug."""
    path, right, wrong = (BUGS | TRANSFORM_BUGS)[name]
    source = (ROOT / path).read_text()
    if source.count(right) != 1:
        raise LookupError(f"{path} has changed, so {name!r} needs a new place")
    with tempfile.TemporaryDirectory() as folder:
        for package in ("symgraph", "codegen", "tests"):
            shutil.copytree(ROOT / package, Path(folder, package))
        Path(folder, path).write_text(source.replace(right, wrong))
        Path(folder, "codegen").rename(Path(folder, "symgraph_codegen"))
        kind = "transforms.Transformed" if name in TRANSFORM_BUGS else None
        script = "from tests.fuzz import checking, transforms\n"
        script += f"checking.search({seed}, {programs}, kind={kind})"
        process = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    if process.returncode not in (0, 1) or any(x in process.stderr for x in ("AssertionError", "Timeout")):
        return True
    process.check_returncode()
    return False


if __name__ == "__main__":
    escaped = []
    for name in BUGS | TRANSFORM_BUGS:
        seed = next((seed for seed in _SEEDS if is_caught(name, seed, 980)), None)
        print(f"{name}: {'NOT CAUGHT' if seed is None else f'caught with seed {seed}'}", flush=True)
        if seed is None:
            escaped.append(name)
    sys.exit(1 if escaped else 0)
