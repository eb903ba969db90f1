"""Who multiplies matrices: the generated tile, SciPy's OpenBLAS or MKL. `config.provider` chooses."""

from symgraph.compile.providers import ProviderError, choose, get

__all__ = ["ProviderError", "choose", "get"]
