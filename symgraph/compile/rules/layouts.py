"""What a lowering rule can tell of how a stage will lie in memory."""

from symgraph_codegen.ir.expr import Expr
from symgraph_codegen.ir.sizes import Size, flatten, free_in, indices
from symgraph_codegen.ir.stages import Stage, through_views

_MAX_CHAIN = 64  # stages that are followed


def viewed(stage: Stage) -> Stage | None:
    """The stage beneath any views, if it has the same elements first, and in the same order."""
    at = indices(stage.shape)
    element = through_views(stage.load(at))
    is_same = element.op == "load" and flatten(element.at, element.source.shape) == flatten(at, stage.shape)
    return element.source if is_same else None


def fastest_axis(stage: Stage) -> int | None:
    """The axis along which it is probably contiguous: a temporary keeps the order of its widest source."""
    chain: list[tuple[tuple[Size, ...], Expr]] = []
    while stage.loads and not _is_in_c_order(stage) and len(chain) < _MAX_CHAIN:
        chain.append((stage.at, max(stage.loads, key=lambda load: len(through_views(load).free))))
        stage = chain[-1][1].source
    axis = max((axis for axis, length in enumerate(stage.shape) if length != 1), default=None)
    for at, load in reversed(chain):
        moving = frozenset() if axis is None else free_in(load.at[axis])
        axis = max((axis for axis, position in enumerate(at) if moving & free_in(position)), default=None)
    return axis


def _is_in_c_order(stage: Stage) -> bool:
    is_matmul = stage.combine == "add" and stage.body is not None and stage.body.op == "mul"
    return stage.keeps_layout or stage.base is not None or is_matmul
