"""Drawing one program, running it both ways, and comparing."""

from contextlib import suppress

import numpy as np
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

import symgraph as sg
from symgraph.graph.evaluation import observing
from symgraph.graph.traversal import leaves
from tests.fuzz.conditions import LAYOUTS, Conditions
from tests.fuzz.steps import program
from tests.fuzz.values import LENGTHS, Builder

_TOLERANCES = {"float32": 1e-4, "float64": 1e-11}
_REFUSALS = (ValueError, IndexError, TypeError)


class _Enough(BaseException):
    """Ends a search. Hypothesis would take an `Exception` for a failure."""


def search(first_seed, count, mode="llvm", shrinks=True, on_case=lambda case: None):
    """Check `count` different programs. A mismatch raises, with the case in its notes."""
    passed, failed = set(), []

    @seed(first_seed)
    @settings(
        max_examples=20 * count,
        deadline=None,
        database=None,
        phases=[Phase.generate, *[Phase.shrink] * shrinks],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms())
    def check(choices):
        case = Case(Builder(choices), mode)
        if case.graph in passed and not failed:
            return  # Hypothesis often varies a choice that the graph does not depend on
        note(str(case))
        on_case(case)
        try:
            case.check()
        except Exception:
            failed.append(case)
            raise
        passed.add(case.graph)
        if len(passed) == count and not failed:
            raise _Enough

    with suppress(_Enough):
        check()
    return len(passed)


class Case:
    """A program, the conditions that it runs under, and the values for one or two calls."""

    def __init__(self, b, mode):
        self.conditions, (self.outputs, self.updates) = Conditions.drawn(b, mode), program(b)
        self.results = [*self.outputs, *self.updates.values()]
        self.graph = sg.dprint(self.results, "str")
        self.leaves = leaves([*self.results, *self.updates])
        self.cells = [x for x in self.leaves if isinstance(x, sg.SharedVariable)]
        self.inputs = [x for x in self.leaves if x in b.recipes and x not in self.cells]
        first = {x: b.arrays[x] if x in b.arrays else x.get_value() for x in self.inputs + self.cells}
        self.calls = [first]
        if self.conditions.is_symbolic or b.one_in(6):
            changing = [n for n in b.lengths if n != 1 and b.one_in(2)]
            lengths = {n: b.pick([m for m in LENGTHS if m <= n + 2]) for n in changing}
            resized = {x: b.recipes[x](lambda n: lengths.get(n, n)) for x in first if x in b.recipes}
            self.calls.append(first | resized)
        self.layouts = [b.pick(["plain"] * 3 + [*LAYOUTS]) for _ in self.inputs]

    def __str__(self):
        shapes = (f"shapes: {[call[x].shape for x in self.leaves if x in call]}" for call in self.calls)
        updated = f"updated leaves: {[self.leaves.index(x) for x in self.updates]}"
        return "\n".join([str(self.conditions), self.graph, updated, f"arguments: {self.layouts}", *shapes])

    def check(self):
        oracle = sg.function(self.inputs, self.outputs, "numpy", self.updates, on_unused_input="ignore")
        with self.conditions.applied():
            is_symbolic, mode = self.conditions.is_symbolic, self.conditions.mode
            inputs = [sg.In(x, symbolic_axes=range(x.ndim * is_symbolic)) for x in self.inputs]
            f = sg.function(inputs, self.outputs, mode, self.updates, on_unused_input="ignore")
            for call in self.calls:
                self._compare_call(f, oracle, call)

    def _compare_call(self, f, oracle, call):
        with observing(rounding := _Rounding()):
            expected = self._run(oracle, call)
        actual = self._run(f, call)
        error = next((x for x in (actual, expected) if isinstance(x, Exception)), None)
        if error is None:
            for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
                rounding.compare(ours, theirs, f"result {position}")
        # New lengths may not fit. Only the oracle computes unused values, and only we check code not run.
        elif call is self.calls[0] or not (
            isinstance(expected, Exception) or "IfElse" in self.graph or "Scan" in self.graph
        ):
            raise error

    def _run(self, f, call):
        """The outputs and the new state, or the refusal. Neither may touch what it should not."""
        for x in self.cells:
            x.set_value(call[x])
        arguments = [LAYOUTS[layout](call[x]) for layout, x in zip(self.layouts, self.inputs, strict=True)]
        try:
            return [*f(*arguments), *(x.get_value() for x in self.cells)]
        except _REFUSALS as error:
            np.testing.assert_equal([x.get_value() for x in self.cells], [call[x] for x in self.cells])
            return error
        finally:
            np.testing.assert_equal(arguments, [call[x] for x in self.inputs])


class _Rounding:
    """Bounds the rounding error by the largest float that was computed with, in the narrowest type."""

    def __init__(self):
        self.largest, self.precision = 1.0, _TOLERANCES["float64"]

    def __call__(self, node, inputs, value):
        if value.dtype.kind == "f":
            self.precision = max(self.precision, _TOLERANCES[value.dtype.name])
        for x in (x for x in inputs if x.dtype.kind == "f"):
            self.largest = max(self.largest, float(np.abs(x[np.isfinite(x)]).max(initial=0)))

    def compare(self, ours, theirs, name):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(
                ours, theirs, self.precision, self.precision * self.largest, err_msg=name
            )
        else:
            np.testing.assert_array_equal(ours, theirs, name)
