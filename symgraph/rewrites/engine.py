"""One pass from the leaves up that does common subexpression elimination, constant folding and rewriting."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum, auto

import numpy as np

from symgraph.graph.origin import inheriting
from symgraph.graph.sizes import RuleError
from symgraph.graph.variable import COMPLEX, Apply, Constant, Op, Variable
from symgraph.ops.base import convert

Rule = Callable[[Variable], Variable | None]

_MAX_REWRITES_OF_A_NODE = 32


class Phase(IntEnum):  # a plain Enum hashes in Python, and rules are looked up by phase for every node
    SIMPLIFY = auto()
    STABILIZE = auto()  # `grad` applies these too, so that gradients are as stable as values
    DIFFERENTIATE = auto()  # for `grad` alone: the derivatives are equal, the values need not be
    DROP_SHAPES = auto()  # these delete a shape requirement, so it must be decided before the program runs
    EXPAND = auto()


_RULES: dict[tuple[Phase, str], list[Rule]] = defaultdict(list)


def rewrite(*ops: Op | type[Op], phase: Phase = Phase.SIMPLIFY) -> Callable[[Rule], Rule]:
    """Register a rule for these ops. It takes a result, and returns an equal variable or None."""

    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES[phase, op.__name__ if isinstance(op, type) else op.name].append(rule)
        return rule

    return register


def has_rules(x: Variable, phases: Sequence[Phase]) -> bool:
    return x.op is not None and any((phase, x.op.name) in _RULES for phase in phases)


def apply_rules(node: Variable, phases: Sequence[Phase]) -> Variable | None:
    """The result of the first rule that matches `node`."""
    if node.op is None or node.dtype in COMPLEX:  # the rules are for real numbers
        return None
    name = node.op.name
    with inheriting(node.origin):
        for phase in phases:
            for rule in _RULES.get((phase, name), ()):
                if (result := rule(node)) is not None:
                    assert node.type.admits(result.type.shape), f"{rule.__name__} changed the shape of {node}"
                    return result if result.dtype == node.dtype else convert(result, node.dtype)
    return None


def run(
    outputs: Sequence[Variable], *phases: Phase, otherwise: Rule | None = None, is_simplified: bool = False
) -> list[Variable]:
    """`outputs` after CSE, constant folding and these phases' rules. A rule's result is rewritten too.

    `otherwise` is tried on each node that no rule matches. `is_simplified` says that the rules have already
    been run on `outputs`, so they need only see the nodes that change.
    """
    final: dict[Variable, Variable] = {}
    merged: dict[Hashable, Variable] = {}
    owners: dict[Hashable, Apply] = {}
    pending: dict[Variable, tuple[Hashable, Variable]] = {}  # these wait for a replacement to be rewritten
    stack = [(variable, 0) for variable in reversed(outputs)]
    while stack:
        variable, steps = stack[-1]
        if variable in final:
            stack.pop()
        elif variable in pending:
            key, replacement = pending.pop(variable)
            if replacement in final:
                final[variable] = merged[key] = final[replacement]
            else:  # it has led back here, as one that reads this node's length does, so the node stays
                final[variable] = merged[key] = variable.with_inputs(tuple(final[x] for x in variable.inputs))
        elif missing := [(x, steps) for x in reversed(variable.inputs) if x not in final]:
            stack += missing
        else:
            inputs = tuple([final[x] for x in variable.inputs])
            rebuilt = variable.with_inputs(inputs)
            if rebuilt.owner and len(rebuilt.owner.outputs) > 1:  # its results stay results of one node
                rebuilt = owners.setdefault((variable.op, inputs), rebuilt.owner).outputs[variable.index]
            key = _key(rebuilt)
            if key not in merged and steps < _MAX_REWRITES_OF_A_NODE:
                is_old = is_simplified and rebuilt is variable and not steps
                result = None if is_old else _fold_constants(rebuilt) or apply_rules(rebuilt, phases)
                if result is None and otherwise:
                    result = otherwise(rebuilt)
                if result is not None:
                    pending[variable] = key, result
                    stack.append((result, steps + 1))
                    continue
            final[variable] = merged.setdefault(key, rebuilt)
            final.setdefault(final[variable], final[variable])
    return [final[variable] for variable in outputs]


def _key(out: Variable) -> Hashable:
    if isinstance(out, Constant):
        # By its bytes, since Python equates 0.0 with -0.0, and 1 with 1.0.
        return out.type, out.data.tobytes(), out.exact
    return out if out.op is None else (out.op, out.inputs, out.index)


def _fold_constants(out: Variable) -> Variable | None:
    """`out` as a constant, if its inputs are. One larger than its inputs, like `zeros((9, 9))`, stays."""
    if out.op is None or not out.op.folds or None in out.type.shape:
        return None
    if len(constants := [x.data for x in out.inputs if isinstance(x, Constant)]) < len(out.inputs):
        return None
    if math.prod(out.operand.shape) > max((data.size for data in constants), default=0):
        return None
    try:
        with np.errstate(all="ignore"), inheriting(out.origin):
            return Constant(np.array(out.op.compute(*constants)[out.index], out.dtype, order="C"))
    except RuleError:
        return None  # the call will raise it, with the user's names and line
