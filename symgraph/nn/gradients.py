"""The gradient of a table that is only looked up is zero but for a few rows. This finds those rows."""

from typing import Any, NamedTuple

import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn.nodes import behind_selections, constant_value, kind_of


class Gradient(NamedTuple):
    """A weight's gradient: all of it, or with `rows` only a row of `values` for each of those.

    `rows` is sorted. Where a row occurs several times, its first occurrence has the total, and the others
    have zeros. So the largest element and the norm of `values` are those of the whole gradient.
    """

    values: Variable
    rows: Variable | None = None
    is_of_table: bool = False  # whether the weight is only looked up

    def part_of(self, x: Variable) -> Variable:
        """The part of the weight, or of one of its slots, that the gradient covers."""
        return x if self.rows is None or x.ndim == 0 else x[self.rows]

    def written(self, x: Variable, part: Variable) -> Variable:
        """`x`, with a new value for that part."""
        return part if self.rows is None or x.ndim == 0 else T.set_subtensor(x[self.rows], part)

    def of_part(self) -> Variable:
        """The gradient in that part. Each occurrence of a row gets the total, so all write one value."""
        return self.values if self.rows is None else self.values[T.searchsorted(self.rows, self.rows)]


def _scatters(gradient: Variable) -> list[tuple[Variable, Variable]] | None:
    """The values and the rows of each term, if `gradient` is a sum of rows that are added to zeros."""
    found, pending = [], [gradient]
    while pending:
        node = pending.pop()
        op: Any = node.op
        if node.type.shape != gradient.type.shape:
            return None
        if kind_of(node) == "Add":
            pending += node.inputs
        elif kind_of(node) == "Scatter" and op.axis == 0 and not op.overwrite and len(node.inputs) == 3:
            start, values, rows = node.inputs
            found.append((values, rows))
            pending.append(start)
        elif (data := constant_value(behind_selections(node))) is None or data.any():
            return None
    return found or None


def is_of_lookups(gradient: Variable) -> bool:
    return _scatters(gradient) is not None


def by_rows(gradient: Variable) -> Gradient:
    """A table's `gradient` as the rows that were looked up; or as all its rows, if it is not of lookups."""
    count, *rest = (size or length for size, length in zip(gradient.type.shape, gradient.shape, strict=True))
    if (scatters := _scatters(gradient)) is None:
        return Gradient(gradient, T.arange(count), True)
    # A term of zeros changes nothing, and gives `values` a largest element even if no row is used.
    scatters.append((T.zeros([], gradient.dtype), T.zeros([1], "int64")))
    used = T.concatenate([T.cast(rows, "int64").reshape([-1]) for _, rows in scatters])
    terms = [T.broadcast_to(x, [*rows.shape, *rest]).reshape([rows.size, *rest]) for x, rows in scatters]
    return summed_rows(T.switch(used < 0, used + count, used), T.cast(T.concatenate(terms), gradient.dtype))


def summed_rows(used: Variable, terms: Variable) -> Gradient:
    """The gradient to whose row `used[n]` is added `terms[n]`."""
    rows = T.sort(used)
    return Gradient(T.inc_subtensor(T.zeros_like(terms)[T.searchsorted(rows, used)], terms), rows, True)
