"""Random whole programs, compiled under random conditions, against the NumPy mode."""
