"""Variables, ops and types, and the ways to walk, print and store a graph. Internal."""
