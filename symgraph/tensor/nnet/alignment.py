"""Connectionist temporal classification."""

import math
from typing import Any

from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_variable
from symgraph.ops.host import Assert
from symgraph.ops.scalar import Maximum, Switch
from symgraph.ops.views import reshape, sizes_of
from symgraph.tensor.arranging import pad
from symgraph.tensor.control import reduce
from symgraph.tensor.creation import arange, full
from symgraph.tensor.elementwise import cast, eq, logaddexp, neq
from symgraph.tensor.nnet.activations import log_softmax
from symgraph.tensor.shaping import stack

_IMPOSSIBLE = -1e30  # -inf would make the gradient NaN


def ctc(activations: Any, labels: Any, input_lengths: Any) -> Variable:
    """For each example, minus the log of the chance of its labels, summed over their alignments.

    `activations` is (time, batch, classes) before the softmax, and class 0 is the blank. A row of `labels`
    ends with negative numbers if it is short. Labels that cannot fit cost inf, with a gradient of zero.
    """
    scores, rows, lengths = log_softmax(activations), as_variable(labels), as_variable(input_lengths)
    if (scores.ndim, rows.ndim, lengths.ndim) != (3, 2, 1):
        raise rejection("ctc needs 3, 2 and 1 axes in {0}, {1} and {2}", scores, rows, lengths)
    steps, batch, _ = sizes_of(scores)
    rows = Assert("a label is the blank, 0", "ValueError")(rows, neq(rows, 0))
    lengths = Assert("a length is negative or too long", "ValueError")(
        lengths, lengths >= 0, lengths <= steps
    )
    # The states are the labels with a blank before, between and after them.
    pairs = reshape(stack([rows * 0, Maximum(rows, 0)], axis=2), [batch, 2 * sizes_of(rows)[1]])
    states, examples = pad(pairs, [(0, 0), (0, 1)]), arange(batch)
    may_skip = neq(states, _shifted(states, 2, 0))

    def advance(time: Variable, emitted: Variable, total: Variable) -> Variable:
        skipping = Switch(may_skip, _shifted(total, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        arriving = logaddexp(logaddexp(total, _shifted(total, 1, _IMPOSSIBLE)), skipping)
        return Switch((time < lengths)[:, None], arriving + emitted, total)

    start = full(sizes_of(states), Switch(eq(arange(sizes_of(states)[1]), 0), 0, _IMPOSSIBLE), scores.dtype)
    total, _ = reduce(advance, [arange(steps), scores[:, examples[:, None], states]], start)
    last = 2 * cast(rows > 0, "int64").sum(axis=1)
    chance = logaddexp(total[examples, last], _shifted(total, 1, _IMPOSSIBLE)[examples, last])
    return Switch(chance <= _IMPOSSIBLE / 2, math.inf, -chance)


def _shifted(x: Variable, by: int, fill: float) -> Variable:
    return pad(x, [(0, 0), (by, 0)], constant_values=fill)[:, : sizes_of(x)[1]]
