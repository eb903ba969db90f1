"""`f(x[mask]).sum()` as `switch(mask, f(x), 0).sum()`, which needs no count and no list of positions.

Here a *compact* variable is a vector with an element for each true element of a mask. Its *spread* form has
the mask's shape, and may hold anything where the mask is false. If only totals and scatters read a mask's
compact variables, and computing them everywhere is cheap, none of them has to exist.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from symgraph.compile.sized.shapes import Graph, Shapes, applied, number_like
from symgraph.graph.variable import FLOATS, Variable, constant
from symgraph.ops.base import Cast
from symgraph.ops.cumulative import TruePositions
from symgraph.ops.elemwise import ROWS, Elemwise
from symgraph.ops.host import Assert
from symgraph.ops.indexing import AddTotals, Gather, Scatter
from symgraph.ops.promotion import lowest
from symgraph.ops.reductions import Dot, Max, Min, Sum
from symgraph.ops.scalar import Add, FloorDiv, Mod, Mul, Switch
from symgraph.ops.views import Broadcast, Iota, Reshape, Shape, SumTo
from symgraph_codegen.ir.scalar_ops import SCALAR_OPS
from symgraph_codegen.ir.sizes import volume


def with_masks_as_selects(graph: Graph) -> list[Variable] | None:
    shapes = graph.shapes
    if not any(isinstance(x.op, TruePositions) for x in graph.order):
        return None
    compact = _compact_variables(graph)
    copies: dict[Variable, Variable] = {}
    spread: dict[Variable, Variable] = {}

    def change(old: Variable, new: Variable) -> Variable | None:
        positions = compact.get(old) or next((compact[y] for y in old.inputs if y in compact), None)
        if positions is None:
            return None
        if old is positions:
            copies[old] = new
        flat = copies[positions].inputs[0]
        # A scalar mask stays a vector, since the other operands of a compact variable may have one axis.
        mask = flat.inputs[0] if isinstance(flat.op, Reshape) and flat.inputs[0].ndim else flat
        if isinstance(old.op, Shape):
            return _count(mask)
        inputs = [spread.get(x, y) for x, y in zip(old.inputs, new.inputs, strict=True)]
        if old not in compact:
            return _reader(old, inputs, mask, shapes)
        spread[old] = shapes.broadcast(_spread(old, inputs, mask, shapes), mask)
        return None

    return graph.replaced(change) if compact else None


def _compact_variables(graph: Graph) -> dict[Variable, Variable]:
    """Each compact variable with its mask's TruePositions, for the masks that can do without them."""
    shapes, found = graph.shapes, dict[Variable, Variable]()
    costs, kept = Counter[Variable](), set[Variable]()
    for x in graph.order:
        if isinstance(x.op, TruePositions) and shapes.find(x.inputs[0]) is not None:
            found[x] = x
            if x.inputs[0] in found:  # it has a shape if the mask that selected it is a constant
                kept.add(found[x.inputs[0]])
            continue
        sources = [y.inputs[0] if isinstance(y.op, Shape) and _is_sized_by(x) else y for y in x.inputs]
        masks = {found[y] for y in sources if y in found}
        if not masks or isinstance(x.op, Shape):
            continue
        others = [y for y, source in zip(x.inputs, sources, strict=True) if source not in found]
        (positions, *more), is_known = masks, all(shapes.find(y) is not None for y in others)
        if more or not is_known:
            kept |= masks
        elif _is_compact(x, positions, others, shapes):
            found[x] = positions
            if isinstance(x.op, Elemwise) and x.dtype in FLOATS:
                costs[positions] += SCALAR_OPS[x.op.opcode].cost
        elif not _can_read_spread(x, positions, others, shapes):
            kept.add(positions)
    kept |= {found[x] for x in graph.results if x in found}
    kept |= {x for x, cost in costs.items() if cost > shapes.heuristics.max_unmasked_cost}
    return {x: positions for x, positions in found.items() if positions not in kept}


def _is_sized_by(x: Variable) -> bool:
    """Whether `x` is compact if its one size is the length of a compact variable, as in their gradients."""
    return isinstance(x.op, Broadcast | SumTo) and x.ndim == 1


def _are_single(others: list[Variable], shapes: Shapes) -> bool:
    return all(shapes[y] in ((), (1,)) for y in others)


def _is_compact(x: Variable, positions: Variable, others: list[Variable], shapes: Shapes) -> bool:
    if isinstance(x.op, Gather):
        return len(others) == 1 and _indexes_all(x.inputs[0], x.inputs[1:], positions, shapes)
    if isinstance(x.op, Broadcast | SumTo):
        is_sized = _is_sized_by(x) and not any(y is x.inputs[1] for y in others)
        return is_sized and (_are_single(others, shapes) if isinstance(x.op, Broadcast) else not others)
    if isinstance(x.op, Elemwise | Cast) and x.owner:
        return not x.op.may_fail(x.owner) and _are_single(others, shapes)
    return False


def _can_read_spread(x: Variable, positions: Variable, others: list[Variable], shapes: Shapes) -> bool:
    if isinstance(x.op, Scatter | AddTotals):
        base, terms = x.inputs[0], x.op.split(x.inputs)[1] if isinstance(x.op, AddTotals) else [x.inputs[1:]]
        is_whole = len(terms) == 1 and others and others[0] is base and _are_single(others[1:], shapes)
        return bool(is_whole) and _indexes_all(base, tuple(terms[0][1:]), positions, shapes)
    if isinstance(x.op, SumTo):
        return x.dtype != "bool" and [shapes.value(y) for y in x.inputs[1:]] == [1] * x.ndim
    if isinstance(x.op, Dot) and x.dtype == "float16":  # whose products would each be rounded
        return False
    return isinstance(x.op, Sum | Max | Min | Dot) and x.ndim == 0 and not others


def _indexes_all(x: Variable, indices: tuple[Variable, ...], positions: Variable, shapes: Shapes) -> bool:
    """Whether `x[indices]` is the elements at these flat positions, as `nonzero` spells that."""
    shape, (length,), flat = shapes.find(x), shapes[positions.inputs[0]], indices[0]
    if shape is None or len(shape) != len(indices) or volume(shape) != length:
        return False
    for index, size in zip(indices[1:], shape[1:], strict=True):
        is_split = flat.op is FloorDiv and index.op is Mod and flat.inputs[0] is index.inputs[0]
        if not (is_split and shapes.value(flat.inputs[1]) == shapes.value(index.inputs[1]) == size):
            return False
        flat = flat.inputs[0]
    return flat is positions


def _spread(x: Variable, inputs: list[Variable], mask: Variable, shapes: Shapes) -> Variable:
    assert x.op is not None
    if isinstance(x.op, TruePositions):
        return shapes.reshaped(Iota()(*shapes.lengths(inputs[0])), mask)
    if isinstance(x.op, Gather):
        return shapes.reshaped(inputs[0], mask)
    return inputs[0] if isinstance(x.op, Broadcast | SumTo) else applied(x.op, *inputs)


def _count(mask: Variable) -> Variable:
    return Sum(tuple(range(mask.ndim)))(Cast("int64")(mask))


def _reader(x: Variable, inputs: list[Variable], mask: Variable, shapes: Shapes) -> Variable:
    """`x`, which reads compact variables, from their spread forms."""
    op, axes = x.op, tuple(range(mask.ndim))
    if isinstance(op, Scatter | AddTotals):
        base = shapes.reshaped(inputs[0], mask)
        return shapes.reshaped(applied(Switch, mask, _written(op, base, inputs), base), inputs[0])
    if isinstance(op, Max | Min):
        fill = lowest(x.dtype) if isinstance(op, Max) else _highest(x.dtype)
        masked = applied(Switch, mask, inputs[0], constant(fill, dtype=x.dtype))
        if isinstance(op, Max) and op.allow_empty:
            return replace(op, axes=axes)(masked)
        problem = f"cannot take the {op.name.lower()} of what this mask selects: axis 0 is empty"
        return Assert(problem, "ValueError")(replace(op, axes=axes)(masked), _count(mask) > 0)
    terms = applied(Mul, *inputs) if isinstance(op, Dot) else inputs[0]
    total = Sum(axes)(applied(Switch, mask, terms, number_like(0, x)))
    return Broadcast()(total, *inputs[1:]) if isinstance(op, SumTo) else total


def _written(op: Scatter | AddTotals, base: Variable, inputs: list[Variable]) -> Variable:
    """What a scatter leaves in the elements that it writes."""
    if isinstance(op, Scatter):
        return inputs[1] if op.overwrite else applied(Add, base, inputs[1])
    scalars, [(values, *_)] = op.split(inputs)
    rest = iter(scalars)
    for name in op.scalings:
        values = applied(ROWS[name], values, *([] if name == "Neg" else [next(rest)]))
    return applied(Add, base, values)


def _highest(dtype: str) -> float:
    return np.inf if dtype in FLOATS else True if dtype == "bool" else np.iinfo(dtype).max
