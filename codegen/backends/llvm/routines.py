"""The routines that programs share, by the names under which they import them.

Each generator is imported when it is needed, so that LLVM starts on the wrapper as early as it can.
"""

from symgraph_codegen.backends.llvm.builder import Module
from symgraph_codegen.target import Target


def routines_module(names: tuple[str, ...], target: Target) -> Module:
    module = Module(target)
    if names[0].startswith("gemm."):
        from symgraph_codegen.backends.llvm.gemm import define_gemm

        define_gemm(module, names[0])
    elif names[0].startswith("blas."):
        from symgraph_codegen.backends.llvm.gemm import define_thread_limit

        define_thread_limit(module, names[0])
    elif names[0].startswith("sort."):
        from symgraph_codegen.backends.llvm.sorting import define_sorter

        define_sorter(module, names[0])
    elif names[0].startswith("transpose."):
        from symgraph_codegen.backends.llvm.transposing import define_transpose

        define_transpose(module, names[0])
    elif names[0].startswith("triangle."):
        from symgraph_codegen.backends.llvm.triangles import define_triangle_finder

        define_triangle_finder(module, names[0])
    elif names[0].startswith("conv."):
        from symgraph_codegen.backends.llvm.convolution import define_convolution

        define_convolution(module, names[0])
    elif names[0].startswith("callback."):
        from symgraph_codegen.backends.llvm.callback import define_callbacks

        define_callbacks(module)
    elif "." in names[0]:
        from symgraph_codegen.backends.llvm.microkernel import define_routine

        define_routine(module, names[0])
    else:
        from symgraph_codegen.backends.llvm.entry import define_entry

        define_entry(module)
    return module
