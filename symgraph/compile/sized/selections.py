"""Simplifying the masks that say which elements of a cotangent the cost reads."""

from dataclasses import replace

from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes
from symgraph.graph.variable import Op, Variable
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.reductions import Max
from symgraph.ops.scalar import Or
from symgraph.ops.views import Broadcast, DimShuffle, Reshape
from symgraph_codegen.ir.sizes import volume


@sized(Elemwise)
def mask_within_its_any(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """x | x.any(axes, keepdims=True) is the latter. Each mean of a normalisation leaves such a mask."""
    if op is not Or or out.dtype != "bool":
        return None
    covers = (whole for x, whole in (out.inputs, out.inputs[::-1]) if _is_any_of(x, whole))
    return next((shapes.broadcast(whole, out) for whole in covers), None)


@sized(Max)
def any_of_merged_axes(op: Max, out: Variable, shapes: Shapes) -> Variable | None:
    """Reduce a broadcast mask before a reshape merges its last axes, which would store it."""
    (x,) = out.inputs
    if x.dtype != "bool" or op.axes != (x.ndim - 1,) or not isinstance(x.op, Reshape):
        return None
    source = x.inputs[0]
    if not (isinstance(source.op, Broadcast) and shapes.are_known(source)):
        return None
    lengths, wanted = shapes[source], (volume(shapes[out]), shapes[x][-1])
    for first in range(source.ndim):
        if (volume(lengths[:first]), volume(lengths[first:])) == wanted:
            return shapes.reshaped(replace(op, axes=tuple(range(first, source.ndim)))(source), out)
    return None


def _is_any_of(x: Variable, whole: Variable) -> bool:
    if not isinstance(whole.op, DimShuffle):
        return False
    (total,) = whole.inputs
    if not isinstance(total.op, Max) or total.inputs[0] is not x:
        return False
    kept = iter(range(total.ndim))
    return whole.op.order == tuple("x" if axis in total.op.axes else next(kept) for axis in range(x.ndim))
