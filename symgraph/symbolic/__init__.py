"""Converting between graphs and sympy's expressions. sympy is imported only when one is converted."""

from symgraph.symbolic.reading import from_sympy
from symgraph.symbolic.writing import to_sympy

__all__ = ["from_sympy", "to_sympy"]
