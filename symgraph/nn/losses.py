"""Losses. Each is a mean over the items; a mask weights those, and zero leaves one out whatever it holds."""

from typing import Any

import symgraph.tensor as T
from symgraph import Variable


def masked_mean(values: Any, mask: Any = None) -> Variable:
    """The mean of `values`, weighted by a `mask` that has their leading axes. It is 0 if the mask is."""
    if mask is None:
        return T.mean(values)
    weights = _aligned(T.cast(mask, values.dtype), values)
    total = T.sum(T.broadcast_to(weights, values.shape))
    return T.sum(T.switch(weights > 0, weights * values, 0)) / T.switch(total > 0, total, 1)


def mean_squared_error(output: Variable, target: Any, mask: Any = None) -> Variable:
    return masked_mean(T.sqr(output - _like(output, target)), mask)


def binary_cross_entropy(
    output: Variable, target: Any, mask: Any = None, *, from_logits: bool = False
) -> Variable:
    """`output` holds probabilities. It is stable where they come from a sigmoid."""
    loss = T.nnet.sigmoid_binary_crossentropy if from_logits else T.nnet.binary_crossentropy
    return masked_mean(loss(output, _like(output, target)), mask)


def cross_entropy(output: Variable, target: Any, mask: Any = None, *, from_logits: bool = False) -> Variable:
    """`output` holds distributions along its last axis, and `target` integer labels or distributions."""
    target = T.as_tensor_variable(target)
    if target.ndim == output.ndim:
        target = _like(output, target)
    if mask is not None:
        target = T.switch(_aligned(T.as_tensor_variable(mask), target) > 0, target, 0)
    distributions = T.nnet.softmax(output) if from_logits else output
    return masked_mean(T.nnet.categorical_crossentropy(distributions, target), mask)


def _like(output: Variable, target: Any) -> Variable:
    """A target of shape (n,) against outputs of (n, 1) would broadcast to (n, n), so none broadcasts."""
    target = T.cast(target, output.dtype)
    if target.ndim == output.ndim - 1:
        target = target[..., None]
    if target.ndim != output.ndim:
        raise ValueError(f"the output has {output.ndim} axes, but the target has {target.ndim}")
    return T.specify_shape(target, list(output.shape))


def _aligned(mask: Variable, values: Variable) -> Variable:
    if mask.ndim > values.ndim:
        raise ValueError(f"the mask has {mask.ndim} axes, but the losses that it weights have {values.ndim}")
    return T.shape_padright(T.specify_shape(mask, list(values.shape)[: mask.ndim]), values.ndim - mask.ndim)
