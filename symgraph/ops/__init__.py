"""The primitives, a family a file: shape rule, NumPy reference and gradient. Internal."""
