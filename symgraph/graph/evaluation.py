"""Running a graph on each op's NumPy reference."""

from collections.abc import Mapping, Sequence

import numpy as np

from symgraph.graph.shared import SharedVariable
from symgraph.graph.sizes import PLAIN, UNKNOWN, Operand, RuleError
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import Array, Constant, Variable, user_error


def evaluate(outputs: Sequence[Variable], given: Mapping[Variable, Array]) -> list[Array]:
    """The results may be views of the given arrays."""
    values = dict(given)
    order = [node for node in toposort(outputs, stop=given) if node not in given]
    last_user = {x: node for node in order for x in node.inputs if x not in outputs}
    with np.errstate(all="ignore"):
        for node in order:
            values[node] = _value(node, [values[x] for x in node.inputs])
            for x in node.inputs:
                if last_user.get(x) is node:
                    values.pop(x, None)
    return [values[node] for node in outputs]


def _value(node: Variable, inputs: list[Array]) -> Array:
    if node.op is None:
        assert isinstance(node, Constant | SharedVariable)
        return node.data if isinstance(node, Constant) else np.asarray(node.cell[0])
    operands = [Operand(x.shape, int(x) if x.ndim == 0 and x.dtype.kind in "iu" else UNKNOWN) for x in inputs]
    try:
        node.op.shape(PLAIN, *operands)
        return np.asarray(node.op.evaluate(*inputs), node.dtype)
    except RuleError as error:
        raise user_error(error, node.inputs, operands, node.origin) from None
