"""A symbolic autodiff compiler in the Theano style."""

from symgraph import gradient, tensor
from symgraph.autodiff.checking import GradientError, verify_grad
from symgraph.autodiff.derived import Lop, Rop
from symgraph.autodiff.reverse import DisconnectedInputError, grad
from symgraph.compile.cloning import clone
from symgraph.compile.definition import MissingInputError, UnusedInputError
from symgraph.compile.function import Function, In, function
from symgraph.configuration import config
from symgraph.graph import serialize
from symgraph.graph.printing import dprint
from symgraph.graph.shared import SharedVariable, shared
from symgraph.graph.variable import Variable
from symgraph.ops.host import Assert, Print
from symgraph.tensor.control import foldl, foldr, ifelse, map, reduce, scan, until

__version__ = "0.1.0"
__all__ = [
    "Assert",
    "DisconnectedInputError",
    "Function",
    "GradientError",
    "In",
    "Lop",
    "MissingInputError",
    "Print",
    "Rop",
    "SharedVariable",
    "UnusedInputError",
    "Variable",
    "clone",
    "config",
    "dprint",
    "foldl",
    "foldr",
    "function",
    "grad",
    "gradient",
    "ifelse",
    "map",
    "reduce",
    "scan",
    "shared",
    "tensor",
    "until",
    "verify_grad",
]

serialize.register_with_pickle()
