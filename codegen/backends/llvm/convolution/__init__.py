"""The shared routines that the procedures for convolutions call. Their names start with "conv."."""

from collections.abc import Sequence

from symgraph_codegen.backends.llvm.builder import VOID, Builder, Module, Value
from symgraph_codegen.backends.llvm.convolution.planar import define_planar
from symgraph_codegen.backends.llvm.convolution.winograd import (
    call_winograd,
    define_winograd,
    winograd_routines,
)
from symgraph_codegen.target import Target


def routines_of(name: str, target: Target) -> list[str]:
    """The routines that a call by this name imports."""
    return winograd_routines(name, target) if name.startswith("conv.winograd.") else [name]


def call_convolution(b: Builder, name: str, arguments: Sequence[Value]) -> None:
    if name.startswith("conv.winograd."):
        call_winograd(b, name, arguments)
    else:
        b.call(name, VOID, *arguments)


def define_convolution(module: Module, name: str) -> None:
    (define_winograd if name.startswith("conv.winograd.") else define_planar)(module, name)
