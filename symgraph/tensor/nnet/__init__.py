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
from symgraph.tensor.nnet.convolution import (
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
)
from symgraph.tensor.nnet.losses import (
    binary_crossentropy,
    categorical_crossentropy,
    sigmoid_binary_crossentropy,
)
from symgraph.tensor.nnet.normalization import (
    batch_normalization,
    batch_normalization_test,
    batch_normalization_train,
)

logsoftmax = log_softmax

__all__ = [
    "batch_normalization",
    "batch_normalization_test",
    "batch_normalization_train",
    "binary_crossentropy",
    "categorical_crossentropy",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "elu",
    "hard_sigmoid",
    "log_softmax",
    "logsoftmax",
    "relu",
    "selu",
    "sigmoid",
    "sigmoid_binary_crossentropy",
    "softmax",
    "softplus",
    "softsign",
]
