"""Rules for the ops that hold graphs, choose between them or check a condition."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate
from symgraph.graph.sizes import RuleError, verbatim
from symgraph.graph.variable import Array, Constant, Variable
from symgraph.ops.custom import array_op
from symgraph.ops.host import Assert
from symgraph.ops.views import sizes_of
from symgraph.pymc.elementwise import with_equal_lengths
from symgraph.pymc.fallback import on_placeholders, pullback
from symgraph.pymc.translation import (
    Checks,
    current_context,
    rule_for,
    translate_body,
    translate_node,
    translates,
)
from symgraph.tensor.control import final_value


class PyTensorCheck(Assert):
    """An `Assert` that raises any kind of exception."""

    kind: type[Exception] = AssertionError

    def failure(self, shown: str = "?") -> RuleError:
        return RuleError(verbatim(self.msg), self.kind)


def _open(conditions: Sequence[Variable]) -> list[Variable]:
    """Those that are not known to hold."""
    return [x for x in conditions if not (isinstance(x, Constant) and x.data.all())]


@translates(CheckAndRaise)
def _check(node: Any, x: Variable, *conditions: Variable) -> Variable:
    unknown = _open(conditions)
    return PyTensorCheck(node.op.msg, kind=node.op.exc_type)(x, *unknown) if unknown else x


@translates(CheckParameterValue)
def _check_parameters(node: Any, x: Variable, *conditions: Variable) -> Variable:
    checks, unknown = current_context().checks, _open(conditions)
    if checks is Checks.NOTHING or not unknown:
        return x
    if checks is Checks.RAISE or not node.op.can_be_replaced_by_ninf:
        return _check(node, x, *unknown)
    return T.switch(functools.reduce(T.logical_and, unknown), x, -math.inf)


@translates(IfElse)
def _ifelse(node: Any, condition: Variable, *values: Variable) -> Any:
    return sg.ifelse(condition, values[: node.op.n_outs], values[node.op.n_outs :])


@translates(LazyIfElse)
def _lazy_ifelse(node: Any, condition: Variable, *inputs: Variable) -> Any:
    taken, other = (translate_body(x.fgraph, inputs) for x in (node.op.true_branch, node.op.false_branch))
    return sg.ifelse(condition, taken, other)


@translates(OpFromGraph)
def _inline(node: Any, *inputs: Any) -> Any:
    op = node.op
    if op.pullback_overrides is None and type(op).pullback is OpFromGraph.pullback:
        return translate_body(op.fgraph, inputs)
    cut = on_placeholders(node)

    def vjp(gs: list[Variable], arguments: list[Variable], outputs: list[Variable]) -> Any:
        return [pullback(cut, arguments, outputs, gs)]

    return sg.custom_gradient(functools.partial(translate_body, op.fgraph), vjp)(list(inputs))


@translates(Blockwise)
def _blockwise(node: Any, *inputs: Variable) -> Any:
    rank, core = node.op.batch_ndim(node), node.op._create_dummy_core_node(node.inputs)
    inputs = tuple(with_equal_lengths(node, inputs, rank))

    def over(axis: int) -> Callable[..., list[Variable]]:
        """The op on inputs that still have the batch axes from this one on."""
        if axis == rank:
            return lambda *xs: translate_node(core, xs)
        in_axes = tuple(None if x.type.shape[axis] == 1 else 0 for x in node.inputs)

        def mapped(*xs: Variable) -> list[Variable]:
            items = [T.squeeze(x, 0) if k is None else x for x, k in zip(xs, in_axes, strict=True)]
            if 0 not in in_axes:
                return [y[None] for y in over(axis + 1)(*items)]
            return list(sg.vmap(over(axis + 1), in_axes)(*items))

        return mapped

    return over(0)(*inputs)


def _take(items: Iterator[Variable], count: int) -> list[Variable]:
    return list(islice(items, count))


@translates(Scan)
def _scan(node: Any, *inputs: Any) -> list[Variable]:
    """PyTensor's loop has four kinds of output, in this order:

    - a *table* is read and written at several places in each step, as the gradient of a state is;
    - a *state* has a buffer that starts with its first values, and then gets one value from each step;
    - a *history* has one value from each step, which no later step reads;
    - a *carry* has only its last value.
    """
    op, info, steps = node.op, node.op.info, inputs[0]
    tables, carries = list(op.outer_mitmot(inputs)), list(op.outer_untraced_sit_sot(inputs))
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    depths = [-min(each) for each in taps]

    def step(number: Variable, *rest: Variable) -> Any:
        given = iter(rest)
        items, held = _take(given, info.n_seqs), _take(given, len(tables))
        reads = zip(held, info.normalized_mit_mot_in_slices, strict=True)
        rows = [table[number + offset] for table, offsets in reads for offset in offsets]
        results = iter(translate_body(op.fgraph, [*items, *rows, *given, *op.outer_non_seqs(inputs)]))
        for k, offsets in enumerate(info.normalized_mit_mot_out_slices):
            for offset in offsets:
                held[k] = T.set_subtensor(held[k][number + offset], next(results))
        outputs = held + _take(results, len(buffers) + info.n_nit_sot + len(carries))
        return (outputs, sg.until(next(results))) if info.as_while else outputs

    states = [
        buffer[0] if each == (-1,) else {"initial": buffer[:depth], "taps": list(each)}
        for buffer, each, depth in zip(buffers, taps, depths, strict=True)
    ]
    first = [*tables, *states, *[None] * info.n_nit_sot, *carries]
    sequences = [T.arange(steps), *op.outer_seqs(inputs)]
    found = iter(sg.scan(step, sequences, first, None, steps, op.truncate_gradient, return_list=True)[0])
    results = [final_value(x) for x in _take(found, len(tables))]
    for buffer, depth in zip(buffers, depths, strict=True):
        results.append(_stored(T.concatenate([buffer[:depth], next(found)]), sizes_of(buffer)[0], info))
    for position, length in enumerate(op.outer_nitsot(inputs), info.n_mit_mot_outs + len(buffers)):
        history = next(found)
        if history.ndim > 1 and _has_open_shape(op, position):
            history = _with_items_shaped(history, position, op, inputs)
        results.append(_stored(history, length, info))
    return results + [final_value(x) for x in found]


def _has_open_shape(op: Any, position: int) -> bool:
    """Whether the shape of this result of the step may be known only once a Python op has run."""
    nodes = toposort([op.fgraph.outputs[position]])
    return any(rule_for(node.op) is None and not hasattr(node.op, "infer_shape") for node in nodes)


def _with_items_shaped(history: Variable, position: int, op: Any, inputs: Sequence[Any]) -> Variable:
    """With no steps, the items have the shape that a step would give on zeros, unless that step fails."""
    stacks = [*op.outer_seqs(inputs)]
    buffers = [*op.outer_mitmot(inputs), *op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    stacks += [x for x, taps in zip(buffers, op.info.tap_array, strict=True) for _ in taps]
    given = [T.zeros(sizes_of(x)[1:], x.dtype) for x in stacks]
    given += [*op.outer_untraced_sit_sot(inputs), *op.outer_non_seqs(inputs)]
    leaves = {x: x.type() for x in given if isinstance(x, Variable)}
    item = translate_body(op.fgraph, [leaves[x] if isinstance(x, Variable) else x for x in given])[position]

    def item_shape(*values: Array) -> Array:
        try:
            return np.array(evaluate([item], dict(zip(leaves.values(), values, strict=True)))[0].shape)
        except Exception:
            return np.zeros(item.ndim, "int64")

    count, *seen = sizes_of(history)
    probed = array_op(item_shape, shape=(item.ndim,), dtype="int64")(*leaves)
    return T.reshape(history, [count, *sg.ifelse(T.eq(count, 0), probed, T.stack(seen))])


def _stored(values: Variable, room: Variable, info: Any) -> Variable:
    """The last values that fit a buffer. Zeros fill the rest, unless the loop may end early."""
    length = sizes_of(values)[0]
    if isinstance(room, Constant) and room.data == values.type.shape[0]:
        return values
    values = values[T.maximum(length - room, 0) :]
    if info.as_while:
        return values
    return T.concatenate(
        [values, T.zeros([T.maximum(room - length, 0), *sizes_of(values)[1:]], values.dtype)]
    )
