"""Functions for neural nets."""

from symgraph.tensor.nnet.activations import (
    elu,
    hard_sigmoid,
    log_softmax,
    relu,
    selu,
    sigmoid,
    softmax,
    softplus,
    softsign,
)

logsoftmax = log_softmax

__all__ = [
    "elu",
    "hard_sigmoid",
    "log_softmax",
    "logsoftmax",
    "relu",
    "selu",
    "sigmoid",
    "softmax",
    "softplus",
    "softsign",
]
