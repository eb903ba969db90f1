"""Loading LLVM's shared library on another core, while Python imports the code generator."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache


@cache
def preload_llvm() -> None:
    """`ctypes.CDLL` holds the GIL while it loads a library, but a call of the C function does not.

    llvmlite then finds the library loaded, or waits for it. If this fails, llvmlite loads it or says why not.
    """
    if sys.platform != "linux" or "llvmlite.binding" in sys.modules:
        return
    # There may be no `dlopen` outside libdl, and no more threads.
    with suppress(ImportError, AttributeError, RuntimeError):
        from llvmlite import utils

        path = os.path.join(os.path.dirname(utils.__file__), "binding", utils.get_library_name())
        arguments = os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL
        thread = threading.Thread(None, ctypes.CDLL(None).dlopen, "symgraph-loader", arguments, daemon=False)
        thread.start()
        os.register_at_fork(before=thread.join)  # or the child would have half a library
