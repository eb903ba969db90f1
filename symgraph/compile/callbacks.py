"""Compiled functions as the C function pointers that samplers call from their own threads."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from symgraph.compile.function import Function
from symgraph.graph.variable import Array
from symgraph_codegen.backends.llvm.backend import LlvmExecutable
from symgraph_codegen.runtime.lock import collector_paused

__all__ = ["Callback", "callback", "collector_paused"]


class Callback(Protocol):
    """A C function and its last argument, which are valid while this object lives."""

    address: int
    data: int

    def fall_back_on(self, fallback: Callable[[Array], Array]) -> None:
        """Wherever a transform fails, its result is `fallback(x)`."""


def callback(f: Function, kind: Literal["density", "transform"], arguments: Sequence[Array]) -> Callback:
    """`f` as a function of its first argument, a float64 vector. The others keep these values.

    A density gives a value and a gradient, and a transform gives one vector. `llvm/callback.py` has their
    C signatures. `f` runs here, so an error in the arguments is raised now.
    """
    f(*arguments)
    for executable in f._program.executables:
        if isinstance(executable, LlvmExecutable) and executable.entry(*arguments) is not None:
            return executable.callback(f"callback.{kind}", arguments)
    raise TypeError('a callback needs mode="llvm", and arguments that need no conversion')
