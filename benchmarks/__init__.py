"""Training steps in symgraph and its peers, side by side. Run `make bench`."""
