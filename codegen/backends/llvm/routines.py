"""The routines that programs share, by the names under which they import them."""

from symgraph_codegen.backends.llvm.builder import Module
from symgraph_codegen.backends.llvm.callback import define_callbacks
from symgraph_codegen.backends.llvm.entry import define_entry
from symgraph_codegen.backends.llvm.gemm import define_gemm, define_thread_limit
from symgraph_codegen.backends.llvm.microkernel import define_routine
from symgraph_codegen.backends.llvm.sorting import define_sorter
from symgraph_codegen.backends.llvm.transposing import define_transpose
from symgraph_codegen.target import Target


def routines_module(names: tuple[str, ...], target: Target) -> Module:
    module = Module(target)
    if names[0].startswith("gemm."):
        define_gemm(module, names[0])
    elif names[0].startswith("blas."):
        define_thread_limit(module, names[0])
    elif names[0].startswith("sort."):
        define_sorter(module, names[0])
    elif names[0].startswith("transpose."):
        define_transpose(module, names[0])
    elif names[0].startswith("conv."):
        from symgraph_codegen.backends.llvm.convolution import define_convolution

        define_convolution(module, names[0])
    elif names[0].startswith("callback."):
        define_callbacks(module)
    elif "." in names[0]:
        define_routine(module, names[0])
    else:
        define_entry(module)
    return module
