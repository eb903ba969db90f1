"""Products with a matrix that is zero outside one block of its columns.

Such is the cotangent of `x @ w`, if the product is reshaped to (..., 3, heads, size), and one of the three
is taken.
"""

from symgraph.compile.sized.full_rows import counted_axis
from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes, with_rank
from symgraph.graph.variable import Op, Variable, constant
from symgraph.ops.indexing import Pad, Slice
from symgraph.ops.reductions import Dot
from symgraph.ops.scalar import Eq, Switch
from symgraph.ops.views import DimShuffle, Reshape, shuffle
from symgraph.rewrites.patterns import number
from symgraph_codegen.ir.sizes import volume


@sized(Dot)
def product_with_one_block(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """Only the block is multiplied."""
    x, y = out.inputs
    if found := _only_block(x, shapes):
        block, bounds = found
        return op(block, Slice(0)(y, *bounds))
    if found := _only_block(y, shapes):
        block, bounds = found
        return Pad(out.ndim - 1)(op(x, block), shapes.lengths(y)[1], *bounds)
    return None


def _only_block(matrix: Variable, shapes: Shapes) -> tuple[Variable, list[Variable]] | None:
    """The columns that may not be zero, and the start, stop and step of their slice."""
    if not (isinstance(matrix.op, Reshape) and matrix.ndim == 2 and matrix.origin.is_derivative):
        return None
    array = chosen = matrix.inputs[0]
    order: tuple[int | str, ...] = tuple(range(array.ndim))
    if isinstance(array.op, DimShuffle) and array.inputs[0].ndim == array.ndim and "x" not in array.op.order:
        order, chosen = array.op.order, array.inputs[0]
    if chosen.op is not Switch or chosen.inputs[0].op is not Eq or number(chosen.inputs[2]) != 0:
        return None
    (positions, place), item = chosen.inputs[0].inputs, chosen.inputs[1]
    axis, index, columns = counted_axis(positions), number(place), shapes[matrix][1]
    if axis is None or not isinstance(index, int) or not shapes.are_known(chosen):
        return None
    lengths, axis = shapes[chosen], axis + chosen.ndim
    count = lengths[axis]
    if not (isinstance(count, int) and isinstance(columns, int) and 0 <= index < count and columns):
        return None
    is_one_item = shapes.padded(item, chosen.ndim) == (*lengths[:axis], 1, *lengths[axis + 1 :])
    if not is_one_item or shapes.padded(positions, chosen.ndim)[axis] != count:
        return None
    if volume(shapes[array][order.index(axis) :]) != columns:
        return None
    width = columns // count
    block = Reshape()(
        shuffle(with_rank(item, chosen.ndim), order), shapes.lengths(matrix)[0], constant(width)
    )
    return block, [constant(size) for size in (index * width, (index + 1) * width, 1)]
