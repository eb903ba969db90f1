"""Rules that shorten chains of views."""

from dataclasses import replace

from symgraph.graph.variable import Variable, constant
from symgraph.ops.base import added
from symgraph.ops.gradients import DisconnectedGrad, GradClip, GradScale, ZeroGrad
from symgraph.ops.indexing import Subtensor
from symgraph.ops.reductions import Max, Min, Reduction, Sum
from symgraph.ops.softmax import LogSumExp
from symgraph.ops.views import Concatenate, DimShuffle, Reshape, Shape, shuffle
from symgraph.rewrites.engine import Phase, rewrite

_FEW_PIECES = 4


@rewrite(Subtensor, ZeroGrad, DisconnectedGrad, GradClip, GradScale)
def drop_marker(out: Variable) -> Variable | None:
    """A marker only matters while the graph is built and differentiated."""
    return out.inputs[0]


@rewrite(Shape)
def static_length(out: Variable) -> Variable | None:
    """A length that the type knows is a constant."""
    assert isinstance(out.op, Shape)
    length = out.inputs[0].type.shape[out.op.axis]
    return None if length is None else constant(length)


@rewrite(DimShuffle)
def shuffle_of_shuffle(out: Variable) -> Variable | None:
    """Two shuffles are one."""
    match out:
        case Variable(op=DimShuffle(order=outer), inputs=[Variable(op=DimShuffle(order=inner), inputs=[x])]):
            return shuffle(x, [inner[axis] if isinstance(axis, int) else axis for axis in outer])
    return None


@rewrite(Sum)
def total_of_joined_vectors(out: Variable) -> Variable | None:
    """sum(concatenate([x, y])) = sum(x) + sum(y), so no element is tested for the piece that it lies in."""
    (x,) = out.inputs
    is_joined = (
        isinstance(x.op, Concatenate) and len(x.inputs) <= _FEW_PIECES and (x.ndim, out.ndim) == (1, 0)
    )
    # A narrower sum has a wide accumulator, and is rounded only once.
    return added([out.with_inputs([y]) for y in x.inputs]) if is_joined and x.dtype == "float64" else None


@rewrite(Reshape, phase=Phase.DROP_SHAPES)
def reshape_of_reshape(out: Variable) -> Variable | None:
    """Only the last of two reshapes matters."""
    x, *sizes = out.inputs
    return Reshape()(x.inputs[0], *sizes) if isinstance(x.op, Reshape) else None


@rewrite(Sum, Max, Min, LogSumExp, phase=Phase.DROP_SHAPES)
def total_of_reshape(out: Variable) -> Variable | None:
    """sum(reshape(x)) = sum(x), and so for the other totals, which spares storing x."""
    (x,) = out.inputs
    if out.ndim == 0 and isinstance(x.op, Reshape):
        assert isinstance(out.op, Reduction)
        source = x.inputs[0]
        return replace(out.op, axes=tuple(range(source.ndim)))(source) if source.ndim else source
    return None
