"""Simplifying the masks that say which elements of a cotangent the cost reads."""

from symgraph.compile.sized.local import sized
from symgraph.compile.sized.shapes import Shapes
from symgraph.graph.variable import Op, Variable
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.reductions import Max
from symgraph.ops.scalar import Or
from symgraph.ops.views import DimShuffle


@sized(Elemwise)
def mask_within_its_any(op: Op, out: Variable, shapes: Shapes) -> Variable | None:
    """x | x.any(axes, keepdims=True) is the latter. Each mean of a normalisation leaves such a mask."""
    if op is not Or or out.dtype != "bool":
        return None
    covers = (whole for x, whole in (out.inputs, out.inputs[::-1]) if _is_any_of(x, whole))
    return next((shapes.broadcast(whole, out) for whole in covers), None)


def _is_any_of(x: Variable, whole: Variable) -> bool:
    if not isinstance(whole.op, DimShuffle):
        return False
    (total,) = whole.inputs
    if not isinstance(total.op, Max) or total.inputs[0] is not x:
        return False
    kept = iter(range(total.ndim))
    return whole.op.order == tuple("x" if axis in total.op.axes else next(kept) for axis in range(x.ndim))
