"""How far a result may rightly be from its reference, judged from the values that the reference meets."""

import numpy as np

from symgraph.graph.traversal import toposort
from symgraph.ops import reductions, scalar
from symgraph.ops.convolution import Conv
from symgraph.ops.cumulative import TruePositions
from symgraph.ops.scan import Scan
from symgraph.ops.softmax import Softmax
from symgraph.ops.views import SumTo
from tests.fuzz.values import MAX_INEXACT

# Programs use float16 only where all systems round alike.
_TOLERANCES = {np.float16: 0, np.float32: 1e-4, np.float64: 1e-11}


class Rounding:
    """Bounds the rounding error by the largest float that was computed with, in the narrowest type.

    No step gives a value above `MAX_INEXACT`. A larger one is a guard against overflow, or random bits, and
    counting it would allow any error.
    """

    def __init__(self):
        self.largest, self.precision = 1.0, _TOLERANCES[np.float64]

    sums = frozenset()  # the gradients of broadcasts that added floats
    may_sum_one_term = False  # a gradient of a broadcast met -0.0, on an axis of 1 that may be symbolic
    sums_one_term = False  # the same, where a count sets the sizes, so that any of them might be 1
    multiplies_non_finite = False  # a matmul or a convolution had an inf or a NaN in an operand
    may_skip_zeros = False  # a matmul had a sparse operand, and the other's inf or NaN need not spread
    may_select_others = False  # a mask came after that, so even sizes may differ
    underflows = False  # in a softmax whose log is taken, which the compiler's stable form gets right

    @property
    def is_no_reference(self):
        return self.may_skip_zeros or self.underflows

    def __call__(self, node, inputs, value):
        if isinstance(node.op, reductions.Dot | Conv):
            self.multiplies_non_finite |= not all(np.isfinite(x).all() for x in inputs)
        if isinstance(node.op, reductions.Dot):
            pairs = (inputs, inputs[::-1])
            self.may_skip_zeros |= any(
                2 * np.count_nonzero(x) <= x.size and not np.isfinite(y).all() for x, y in pairs
            )
        if node.op is scalar.Log and isinstance(node.inputs[0].op, Softmax):
            self.underflows |= (inputs[0] < np.finfo(inputs[0].dtype).tiny).any()
        self.may_select_others |= self.may_skip_zeros and isinstance(node.op, TruePositions)
        if value.dtype.kind == "f":
            self.precision = max(self.precision, _TOLERANCES[value.dtype.type])
            if isinstance(node.op, SumTo) and value.size < inputs[0].size:
                self.sums = self.sums | {node}
            if isinstance(node.op, SumTo) and np.signbit(value[value == 0]).any():
                self.may_sum_one_term |= 1 in value.shape
                self.sums_one_term |= any(map(_is_count, toposort(node.inputs[1:])))
        for x in (x for x in inputs if x.dtype.kind == "f"):
            size = float(np.abs(x[np.isfinite(x)]).max(initial=0))
            if size <= MAX_INEXACT:
                self.largest = max(self.largest, size)

    def compare(self, ours, theirs, name):
        wide = (x.astype(float) for x in (ours, theirs))  # the tolerance may not fit a narrower float
        np.testing.assert_allclose(*wide, self.precision, self.precision * self.largest, err_msg=name)


def _is_count(x):
    """Whether `x` counts what the data select, or is a loop that the data stop."""
    if isinstance(x.op, Scan):
        return x.op.sets_sizes
    return isinstance(x.op, reductions.Sum) and x.dtype == "int64"
