"""A symbolic autodiff compiler in the Theano style."""

from symgraph import tensor
from symgraph.autodiff.checking import GradientError, verify_grad
from symgraph.autodiff.reverse import DisconnectedInputError, grad
from symgraph.compile.definition import MissingInputError, UnusedInputError
from symgraph.compile.function import Function, In, function
from symgraph.configuration import config
from symgraph.graph import serialize
from symgraph.graph.printing import dprint
from symgraph.graph.shared import SharedVariable, shared
from symgraph.graph.variable import Variable

__version__ = "0.1.0"
__all__ = [
    "DisconnectedInputError",
    "Function",
    "GradientError",
    "In",
    "MissingInputError",
    "SharedVariable",
    "UnusedInputError",
    "Variable",
    "config",
    "dprint",
    "function",
    "grad",
    "shared",
    "tensor",
    "verify_grad",
]

serialize.register_with_pickle()
