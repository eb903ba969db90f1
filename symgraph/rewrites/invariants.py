"""Partial evaluation: what depends only on data is computed once, outside the function that reads it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symgraph.graph.evaluation import evaluate
from symgraph.graph.sizes import PLAIN, Dims, Operand, Sizes
from symgraph.graph.traversal import rebuild, substitute, toposort
from symgraph.graph.variable import Array, Constant, Op, Variable
from symgraph.ops.bodies import dependents
from symgraph.ops.indexing import Gather, InBounds, Scatter, Slice, is_range
from symgraph.ops.inference import infer, size_nodes
from symgraph.ops.reductions import Dot
from symgraph.ops.scalar import Add, Digamma, Gammaln, Sub
from symgraph.ops.views import Broadcast, DimShuffle, Identity, Iota, Reshape, Shape, Vector, sizes_of

_FREE = Broadcast | DimShuffle | Identity | Iota | Reshape | Shape | Slice | Vector  # storing saves no work
_REPEATS = 4  # of the average value, from which a lookup is cheaper than a special function
_FEW_COLUMNS, _TALL = 64, 8  # with longer rows, or fewer rows for each column, a matrix stays as it is


class Distinct(Op):
    """The distinct values of an array, and each element's place among them. It is only ever evaluated."""

    may_be_weak = False

    @property
    def sets_sizes(self) -> bool:
        return True

    def dtypes(self, *inputs: Variable) -> Sequence[str]:
        return inputs[0].dtype, "int64"

    def shapes(self, sizes: Sizes, *inputs: Operand) -> Sequence[Dims]:
        return (sizes.set_by_op(),), inputs[0].shape

    def compute(self, *values: Array) -> Sequence[Any]:
        return np.unique(values[0], return_inverse=True)


class Columns(Op):
    """A transposed copy of a matrix. It is only ever evaluated."""

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return inputs[0].shape[::-1]

    def evaluate(self, *values: Array) -> Any:
        return values[0].T


def _eager(outputs: Sequence[Variable]) -> list[Variable]:
    """What every call computes. A term that only a branch needs might fail if it were computed early."""
    return toposort(outputs, inputs_of=lambda x: x.inputs[:1] if x.op and x.op.is_lazy else x.inputs)


def _lengths(order: Sequence[Variable], data: Mapping[Variable, Array]) -> dict[Variable, Array]:
    """The value of each `Shape` that follows from the leaves' shapes. Only the data's may be unknown."""
    found = infer(order, {x: Operand.of(value) for x, value in data.items()}, PLAIN)
    lengths = {x: found[x].value for x in order if isinstance(x.op, Shape)}
    return {x: np.asarray(length) for x, length in lengths.items() if isinstance(length, int)}


def _changing(order: Sequence[Variable], fixed: Mapping[Variable, Array]) -> set[Variable]:
    found: set[Variable] = set()
    for x in order:
        varies = x.op is None or not x.op.folds or not found.isdisjoint(x.inputs)
        if varies and x not in fixed and not isinstance(x, Constant):
            found.add(x)
    return found


def invariant_terms(outputs: Sequence[Variable], data: Mapping[Variable, Array]) -> list[Variable]:
    """The largest terms that read only constants, the leaves in `data`, and shapes.

    A size is no such term, since the compiler must see how sizes are related.
    """
    order = toposort(outputs)
    excluded = _changing(order, {**data, **_lengths(order, data)}).union(size_nodes(order))
    terms = {x for x in _eager(outputs) if x.op and x not in excluded and not isinstance(x.op, _FREE)}
    return [x for x in toposort(outputs, stop=terms) if x in terms]


def values_of(terms: Sequence[Variable], data: Mapping[Variable, Array]) -> list[Array]:
    """The invariant terms for these data, in arrays of their own."""
    return [np.array(x, order="C") for x in evaluate(terms, {**data, **_lengths(toposort(terms), data)})]


def with_constants_folded(outputs: Sequence[Variable]) -> list[Variable]:
    """Ordinary folding stops at a constant that is larger than its inputs. This does not."""
    terms = invariant_terms(outputs, {})
    return substitute(outputs, dict(zip(terms, map(Constant, values_of(terms, {})), strict=True)))


def with_early_bounds_checks(outputs: Sequence[Variable], data: Mapping[Variable, Array]) -> list[Variable]:
    """An index that depends only on data is looked up in `arange(length)`, which is an invariant term.

    That lookup checks it and wraps a negative one. The gather or scatter itself then does neither.
    """
    order = toposort(outputs)
    fixed, eager = dependents(order, list(data)) - _changing(order, data), set(_eager(outputs))

    def checked(old: Variable, new: Variable) -> Variable:
        if not isinstance(old.op, Gather | Scatter) or old not in eager:
            return new
        first = 1 if isinstance(old.op, Gather) else 2
        index, length = old.inputs[first], sizes_of(new.inputs[0])[old.op.axis]
        if len(old.inputs) > first + 1 or index not in fixed or not index.ndim or is_range(index):
            return new
        inside = InBounds()(Gather(0)(Iota()(length), new.inputs[first]), length)
        return new.with_inputs([*new.inputs[:first], inside])

    return rebuild(outputs, checked)


def with_tall_data_transposed(outputs: Sequence[Variable], data: Mapping[Variable, Array]) -> list[Variable]:
    """A tall matrix of data that multiplies a vector is kept by columns. Apply this before `grad`.

    The product and its gradient then both load vectors along the columns, from one copy.
    """
    order = toposort(outputs)
    changing, eager = _changing(order, data), set(_eager(outputs))
    replaceable = dependents(order, list(data))

    def transposed(old: Variable, new: Variable) -> Variable:
        if not isinstance(old.op, Dot) or old not in eager:
            return new
        (matrix, vector), is_data = new.inputs, old.inputs[0] not in changing and old in changing
        if not is_data or matrix.ndim != 2 or vector.type.shape[1:] not in ((), (1,)):
            return new
        (values,) = values_of([matrix], data)
        if values.shape[1] > min(_FEW_COLUMNS, len(values) / _TALL):
            return new
        # The gradient of a swapped product masks the rows that were left out, which only NaN and inf need.
        is_finite = old.inputs[0] not in replaceable and bool(np.isfinite(values).all())
        product = Dot(is_swapped=not is_finite)(vector.ravel(), Columns()(matrix))
        return product if old.ndim == 1 else product[:, None]

    return rebuild(outputs, transposed)


def with_lookup_tables(outputs: Sequence[Variable], data: Mapping[Variable, Array]) -> list[Variable]:
    """A costly f(counts + scalar) is computed once for each distinct count, if the counts often repeat."""
    order = toposort(outputs)
    changing, eager = _changing(order, data), set(_eager(outputs))

    def tabulated(old: Variable, new: Variable) -> Variable:
        if old.op not in (Gammaln, Digamma) or old.inputs[0].op not in (Add, Sub) or old not in eager:
            return new
        arrays = [x for x in old.inputs[0].inputs if x.ndim]
        if len(arrays) != 1 or arrays[0] in changing or old not in changing:
            return new
        (values,) = values_of(arrays, data)
        if _REPEATS * len(np.unique(values)) > values.size:
            return new
        distinct, places = Distinct().apply(arrays).outputs
        shift = Add if old.inputs[0].op is Add else Sub
        table = (Gammaln if old.op is Gammaln else Digamma)(
            shift(*(distinct if x.ndim else x for x in new.inputs[0].inputs))
        )
        return Gather(0)(table, InBounds()(places, *sizes_of(distinct)))

    return rebuild(outputs, tabulated)
