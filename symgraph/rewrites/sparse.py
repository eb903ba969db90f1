"""Adding a gradient that is zero outside a few rows costs those rows."""

from collections.abc import Callable

from symgraph.graph.variable import Variable
from symgraph.ops import scalar
from symgraph.ops.indexing import Scatter
from symgraph.ops.views import Broadcast, Shape
from symgraph.rewrites.engine import rewrite
from symgraph.rewrites.patterns import number

_MAX_NODES = 64

Scale = Callable[[Variable], Variable]


def _scatters(root: Variable) -> list[tuple[Variable, Scale]] | None:
    """The scatters that `root` is the sum of, each with the scalar factors applied to it, if it is one."""
    found: list[tuple[Variable, Scale]] = []
    pending: list[tuple[Variable, Scale]] = [(root, lambda x: x)]
    for _ in range(_MAX_NODES):
        if not pending:
            return found
        node, scale = pending.pop()
        match node:
            case Variable(
                op=Scatter(overwrite=False), inputs=[Variable(op=Broadcast(), inputs=[zero, *_]), *_]
            ):
                if number(zero) != 0:
                    return None
                found.append((node, scale))
            case Variable(op=scalar.Add, inputs=[x, y]):
                pending += [(x, scale), (y, scale)]
            case Variable(op=scalar.Neg, inputs=[x]):
                pending.append((x, _then(scale, scalar.Neg)))
            case Variable(op=scalar.Mul, inputs=[x, factor]) if 0 in (x.ndim, factor.ndim):
                x, factor = (x, factor) if x.ndim else (factor, x)
                pending.append((x, _then(scale, scalar.Mul, factor)))
            case Variable(op=scalar.Div, inputs=[x, divisor]) if divisor.ndim == 0:
                pending.append((x, _then(scale, scalar.Div, divisor)))
            case _:
                return None
    return None


def _then(outer: Scale, op: Callable[..., Variable], *others: Variable) -> Scale:
    return lambda x: outer(op(x, *others))


def plus_sparse(dense: Variable, sparse: Variable, like: Variable | None = None) -> Variable | None:
    """`dense + sparse` as scatters into `dense`. With `like`, only if `sparse` surely has its shape."""
    terms = _scatters(sparse) if sparse.ndim == dense.ndim > 0 else None
    if not terms or (like is not None and not all(_has_shape_of(node.inputs[0], like) for node, _ in terms)):
        return None
    for node, scale in terms:
        dense = node.with_inputs([dense, scale(node.inputs[1]), *node.inputs[2:]])
    return dense


def _has_shape_of(zeros: Variable, x: Variable) -> bool:
    return zeros.ndim == x.ndim and all(
        (size.op == Shape(axis) and size.inputs[0] is x) or (number(size) or -1) == x.type.shape[axis]
        for axis, size in enumerate(zeros.inputs[1:])
    )


@rewrite(scalar.Add, scalar.Sub)
def sparse_update(node: Variable) -> Variable | None:
    """W - rate * scatter(zeros, g, rows) = scatter(W, -rate * g, rows), for a finite rate."""
    x, y = node.inputs
    if x.op is not None and y.op is not None:
        return None
    if node.op is scalar.Sub:
        return plus_sparse(x, -y, x)
    return plus_sparse(x, y, x) or plus_sparse(y, x, y)
