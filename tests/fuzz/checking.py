"""Drawing one program, running it both ways, and comparing."""

import faulthandler
import itertools
import math
import sys
from unittest import mock

import numpy as np

import symgraph as sg
from symgraph.graph.evaluation import evaluate, observing
from symgraph.graph.traversal import leaves
from symgraph.ops import reductions
from tests.fuzz.conditions import LAYOUTS, Conditions
from tests.fuzz.rounding import Rounding
from tests.fuzz.steps import program
from tests.fuzz.training import Training
from tests.fuzz.values import LENGTHS, Builder, Choices, Unfit, WideBuilder

_SUM_ULPS = 200
REFUSALS = (ValueError, IndexError, TypeError)
_SECONDS = 600  # for one case, after which the process ends. The slowest, in numba, take a tenth of this.


def search(seed, count, mode="llvm", kind=None, on_number=lambda number: None):
    """Check `count` different programs. A mismatch raises, with the case in its notes.

    `kind(choices, mode)` draws a case, or None. By default, each compares native code with the NumPy mode.
    """
    passed = set()
    try:
        for number in itertools.count():
            on_number(number)
            faulthandler.dump_traceback_later(_SECONDS, exit=True, file=sys.__stderr__)
            case = (kind or drawn_case)(Choices(seed, number), mode)
            if case and case.graph not in passed:
                _check(case, f"case {number} of batch {seed}")
                passed.add(case.graph)
            if len(passed) >= count:
                return len(passed)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _check(case, name):
    try:
        case.check()
    except Exception as error:
        error.add_note(f"{name}:\n{case}")
        raise


def drawn_case(choices, mode):
    kind = choices.randint(0, 19)
    if kind == 10:
        return Training(Builder(choices), mode)
    return Case((WideBuilder if kind % 5 in (1, 3) else Builder)(choices), mode)


class Case:
    """A program, the conditions that it runs under, and the values for up to eight calls."""

    def __init__(self, b, mode):
        self.conditions, (outputs, updates) = Conditions.drawn(b, mode), program(b)
        self.outputs, self.updates = (
            [x.variable for x in outputs],
            {x: y.variable for x, y in updates.items()},
        )
        self.results = [*self.outputs, *self.updates.values()]
        self.graph = sg.dprint(self.results, "str")
        self.leaves = leaves([*self.results, *self.updates])
        self.cells = [x for x in self.leaves if isinstance(x, sg.SharedVariable)]
        self.inputs = [x for x in self.leaves if x in b.recipes and x not in self.cells]
        first = {x: b.arrays[x] if x in b.arrays else x.get_value() for x in self.inputs + self.cells}
        self.calls, self.is_wide = [first], b.is_wide
        new_state = [updates[x].is_bitwise if x in updates else True for x in self.cells]
        self.is_bitwise = [*(x.is_bitwise for x in outputs), *new_state]
        self.error_scales = {n: x.error_scale for n, x in enumerate(outputs) if x.error_scale is not None}
        for _ in range(b.pick([1, 1, 1, 7]) if self.conditions.is_symbolic or b.one_in(4) else 0):
            changing = [n for n in b.lengths if n != 1 and b.one_in(2)]
            lengths = {n: b.pick([m for m in LENGTHS if m <= n + 2]) for n in changing}
            resized = {x: b.recipes[x](lambda n, new=lengths: new.get(n, n)) for x in first if x in b.recipes}
            self.calls.append(first | resized)
        self.layouts = [b.pick(["plain"] * 3 + [*LAYOUTS]) for _ in self.inputs]

    def __str__(self):
        shapes = (f"shapes: {[call[x].shape for x in self.leaves if x in call]}" for call in self.calls)
        updated = f"updated leaves: {[self.leaves.index(x) for x in self.updates]}"
        return "\n".join([str(self.conditions), self.graph, updated, f"arguments: {self.layouts}", *shapes])

    def check(self):
        oracle = sg.function(self.inputs, self.outputs, "numpy", self.updates, on_unused_input="ignore")
        with self.conditions.applied():
            is_symbolic = self.conditions.is_symbolic
            inputs = [sg.In(x, symbolic_axes=range(x.ndim * is_symbolic)) for x in self.inputs]
            f = self.conditions.function(inputs, self.outputs, self.updates)
            for call in self.calls:
                self._compare_call(f, oracle, call)

    def _compare_call(self, f, oracle, call):
        rounding = Rounding()
        try:
            with observing(rounding if call is self.calls[0] else _unless_huge(rounding)):
                expected = self._run(oracle, call)
        except Unfit:
            return
        if call is self.calls[0]:
            self.first_sums = rounding.sums
        actual = self._run(f, call)
        error = next((x for x in (actual, expected) if isinstance(x, Exception)), None)
        if rounding.is_no_reference if error is None else rounding.may_select_others:
            return
        if error is None:
            for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
                name = f"result {position}"
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
                if ours.tobytes() == theirs.tobytes():
                    continue
                if ours.dtype.kind != "f" or self.is_bitwise[position]:
                    if rounding.sums <= self.first_sums:  # a new length of 1 can turn a gradient into a sum
                        loses_signs = self.conditions.is_symbolic and rounding.may_sum_one_term
                        loses_signs |= rounding.sums_one_term
                        _compare_bits(ours, theirs, name, with_signs=self.is_wide and not loses_signs)
                elif position in self.error_scales:
                    with mock.patch.object(reductions, "wide", _extended):
                        precise, scale = evaluate([self.outputs[position], self.error_scales[position]], call)
                    _compare_sums(ours, precise, scale, name)
                else:
                    rounding.compare(ours, theirs, name)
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
        except REFUSALS as error:
            _require_unchanged([x.get_value() for x in self.cells], [call[x] for x in self.cells])
            return error
        finally:
            _require_unchanged(arguments, [call[x] for x in self.inputs])


def _unless_huge(observer):
    """New data may give an empty array two long axes, and the oracle would then fill the memory.

    It may do so with one value, such as a sum over the empty axis, or with the many steps of a loop.
    """
    total = 0

    def observe(node, inputs, value):
        nonlocal total
        total += value.size
        if math.prod(max(n, 1) for n in value.shape) > 1 << 28 or total > 1 << 30:
            raise Unfit
        observer(node, inputs, value)

    return observe


def _require_unchanged(arrays, originals):
    for array, original in zip(arrays, originals, strict=True):
        assert (array.shape, array.astype(original.dtype).tobytes()) == (original.shape, original.tobytes())


def _compare_bits(ours, theirs, name, with_signs):
    np.testing.assert_array_equal(ours, theirs, name)
    if with_signs and ours.dtype.kind == "f":
        np.testing.assert_array_equal(
            *(np.signbit(x[x == 0]) for x in (ours, theirs)), f"{name}: signs of zero"
        )


def _extended(x):
    """NumPy adds down a column in order. Over 70,001 rows of float64, that alone can miss the tolerance."""
    return x.astype(np.longdouble) if x.dtype.kind == "f" else x


def _compare_sums(ours, theirs, scale, name):
    """Each element, relative to the sizes of its own terms, unless some order of adding them overflows."""
    info = np.finfo(ours.dtype)
    fits = scale < info.max / 2
    error = abs(ours[fits].astype(float) - theirs[fits])
    allowed = _SUM_ULPS * float(info.eps) * (scale[fits] + 1000 * float(info.tiny))
    assert (error <= allowed).all(), f"{name}: errors of {error[~(error <= allowed)]}"
