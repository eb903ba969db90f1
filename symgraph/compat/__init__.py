"""Running Theano programs: after `install()`, `import theano` gives symgraph under Theano's names.

The modules of this package are internal. Pickled models name their functions and classes, so those stay put.
"""

from symgraph.compat.errors import UnsupportedError
from symgraph.compat.importing import install, uninstall

__all__ = ["UnsupportedError", "install", "uninstall"]
